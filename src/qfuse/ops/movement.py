"""Operators that rearrange, join or pick elements of any dtype. Axes are never negative."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from qfuse.errors import QfuseError
from qfuse.ir import Array, Axes, ChannelQuantParams, Kind, Node, Shape
from qfuse.ir.sizes import count
from qfuse.ops.attributes import (
    DIM,
    INT64_OR_SIZE,
    INTEGER,
    NUMBER,
    each,
    one_of,
    pair,
)
from qfuse.ops.codes import real, store
from qfuse.ops.dtypes import real_dtype, require_alike
from qfuse.ops.registry import (
    Attrs,
    Scales,
    agree,
    at_least,
    broadcast,
    operator,
    require,
    require_axis,
    require_shape,
)

_MOVES: dict[str, Any] = {"scales": Scales.SHARED, "exact": True}
_X = "x:any|codes"


def _given_shape(attrs: Attrs) -> Shape:
    require(all(at_least(size, 0) for size in attrs["shape"]), "a size is negative")
    return tuple(attrs["shape"])


def _reshape_shape(attrs: Attrs, x: Shape) -> Shape:
    shape = _given_shape(attrs)
    require(agree(count(x), count(shape)), f"cannot reshape {list(x)} to {list(shape)}")
    return shape


@operator(
    "reshape",
    _X,
    _reshape_shape,
    attrs={"shape": each(DIM)},
    kind=Kind.VIEW,
    axes=Axes.OTHER,
    **_MOVES,
)
def reshape(node: Node, attrs: Attrs, x: Array) -> Array:
    """The same elements in another shape: also flatten, squeeze and unsqueeze."""
    return x.reshape(attrs["shape"])


def _permute_shape(attrs: Attrs, x: Shape) -> Shape:
    require(sorted(attrs["axes"]) == list(range(len(x))), "the axes are not a permutation")
    return tuple(x[axis] for axis in attrs["axes"])


@operator(
    "permute",
    _X,
    _permute_shape,
    attrs={"axes": each(INTEGER)},
    kind=Kind.VIEW,
    axes=Axes.OTHER,
    **_MOVES,
)
def permute(node: Node, attrs: Attrs, x: Array) -> Array:
    """Reorders the axes."""
    return x.transpose(attrs["axes"])


def _expand_shape(attrs: Attrs, x: Shape) -> Shape:
    shape = _given_shape(attrs)
    require_shape(broadcast(shape, x), shape, "the expanded operand")
    return shape


@operator(
    "expand",
    _X,
    _expand_shape,
    attrs={"shape": each(DIM)},
    kind=Kind.VIEW,
    axes=Axes.KEPT,
    **_MOVES,
)
def expand(node: Node, attrs: Attrs, x: Array) -> Array:
    """Broadcasts to a shape."""
    return np.broadcast_to(x, attrs["shape"])


def _slice_shape(attrs: Attrs, x: Shape) -> Shape:
    axis, start, length, step = (attrs[key] for key in ("axis", "start", "length", "step"))
    require_axis(axis, x)
    ends = (start, start + (length - 1) * step)
    inside = all(at_least(end, 0) and at_least(x[axis], end + 1) for end in ends)
    valid = step != 0 and at_least(length, 0) and (length == 0 or inside)
    require(valid, f"the slice reaches past an axis of size {x[axis]}")
    return (*x[:axis], length, *x[axis + 1 :])


@operator(
    "slice",
    _X,
    _slice_shape,
    attrs={"axis": INTEGER, "start": DIM, "length": DIM, "step": INTEGER(1)},
    kind=Kind.VIEW,
    axes=Axes.KEPT,
    **_MOVES,
)
def slice_(node: Node, attrs: Attrs, x: Array) -> Array:
    """`length` elements along `axis` from `start`: also split, select and, backwards, flip."""
    positions = attrs["start"] + attrs["step"] * np.arange(attrs["length"])
    return np.asarray(x.take(positions, attrs["axis"]))


def _cat_shape(attrs: Attrs, *parts: Shape) -> Shape:
    axis, first = attrs["axis"], parts[0]
    for part in parts:
        require_axis(axis, part)
        require_shape(part, (*first[:axis], part[axis], *first[axis + 1 :]), "a part")
    return (*first[:axis], sum(part[axis] for part in parts), *first[axis + 1 :])


@operator(
    "cat",
    "parts*:any|codes",
    _cat_shape,
    attrs={"axis": INTEGER},
    kind=Kind.COPY,
    axes=Axes.KEPT,
    scales=Scales.OBSERVED,
    exact=True,
    check=lambda node: require_alike(node.operands),
)
def cat(node: Node, attrs: Attrs, *parts: Array) -> Array:
    """Joins tensors along `axis`. A part with another scale than the output's is requantized."""
    converted = [
        part if value.quant == node.output.quant else store(node.output, real(value, part))
        for value, part in zip(node.operands, parts, strict=True)
    ]
    return np.concatenate(converted, attrs["axis"])


PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def _pad_shape(attrs: Attrs, x: Shape) -> Shape:
    mode, padding = attrs["mode"], attrs["padding"]
    require(len(padding) == len(x) and mode in PAD_MODES, "the padding is not valid")
    for size, sides in zip(x, padding, strict=True):
        for side in sides:
            require(at_least(side, 0), "padding must not be negative")
            needed = {"constant": 0, "reflect": side + 1, "replicate": 1, "circular": side}[mode]
            require(side == 0 or at_least(size, needed), "the input is smaller than its padding")
    return tuple(size + before + after for size, (before, after) in zip(x, padding, strict=True))


def _check_pad(node: Node) -> None:
    if (dtype := real_dtype(node.output)) not in ("float32", "bool"):
        limits = np.iinfo(dtype)
        require(limits.min <= node.attrs["value"] <= limits.max, f"its value is no {dtype}")


@operator(
    "pad",
    _X,
    _pad_shape,
    attrs={
        "padding": each(pair(DIM, DIM)),
        "mode": one_of(PAD_MODES)("constant"),
        "value": NUMBER(0),
    },
    kind=Kind.COPY,
    axes=Axes.KEPT,
    check=_check_pad,
    **_MOVES,
)
def pad(node: Node, attrs: Attrs, x: Array) -> Array:
    """Pads each axis by a pair (before, after): constant, reflect, replicate or circular."""
    if attrs["mode"] == "constant":
        return np.pad(x, attrs["padding"], constant_values=store(node.output, attrs["value"]))
    mode: Any = PAD_MODES[attrs["mode"]]
    return np.asarray(np.pad(x, attrs["padding"], mode))


def index_error(name: str) -> QfuseError:
    return QfuseError(
        f"An index is out of range in {name}. If it is a token id, use the model's own tokenizer."
    )


def _positions(node: Node, index: Array, size: int, wrap: bool) -> Array:
    if index.size and not (-size if wrap else 0) <= index.min() <= index.max() < size:
        raise index_error(node.name)
    return index


def checked_indices(node: Node, axis: int, x: Array, indices: Sequence[Array]) -> Any:
    """NumPy's key for indices on neighbouring axes from `axis`."""
    checked = [_positions(node, i, n, True) for i, n in zip(indices, x.shape[axis:], strict=False)]
    return (*[slice(None)] * axis, *checked)


def index_shape(attrs: Attrs, x: Shape, *indices: Shape) -> Shape:
    axis = attrs["axis"]
    require(indices and 0 <= axis <= len(x) - len(indices), "the indices do not fit the axes")
    return (*x[:axis], *broadcast(*indices), *x[axis + len(indices) :])


@operator(
    "index",
    f"{_X} indices*:int64",
    index_shape,
    attrs={"axis": INTEGER(0)},
    kind=Kind.COPY,
    axes=Axes.OTHER,
    **_MOVES,
)
def index(node: Node, attrs: Attrs, x: Array, *indices: Array) -> Array:
    """`x[..., i, j, ...]` with int64 tensors on neighbouring axes from `axis`. Negatives wrap."""
    return np.asarray(x[checked_indices(node, attrs["axis"], x, indices)])


def _embedding_shape(attrs: Attrs, table: Shape, ids: Shape) -> Shape:
    require(len(table) == 2, "an embedding table is a matrix")
    return (*ids, table[1])


@operator(
    "embedding",
    "weight:weight ids:int64",
    _embedding_shape,
    kind=Kind.EMBEDDING,
    axes=Axes.OTHER,
    scales=Scales.NONE,
    exact=True,
    dtypes=("float32",),
)
def embedding(node: Node, attrs: Attrs, table: Array, ids: Array) -> Array:
    """Rows of a table, float32 or int8 with a scale per row, picked by int64 ids."""
    rows = table[_positions(node, ids, len(table), False)].astype(np.float32)
    quant = node["weight"].quant
    return rows * quant.scales[ids][..., None] if isinstance(quant, ChannelQuantParams) else rows


_FROM_SIZES: dict[str, Any] = {
    "kind": Kind.OTHER,
    "axes": Axes.OTHER,
    "scales": Scales.NONE,
    "exact": True,
    "dtypes": ("int64",),
}


def _arange_shape(attrs: Attrs) -> Shape:
    require(at_least(attrs["length"], 0), "the length is negative")
    return (attrs["length"],)


@operator("arange", "", _arange_shape, attrs={"length": DIM}, **_FROM_SIZES)
def arange(node: Node, attrs: Attrs) -> Array:
    """The integers from 0 up to `length`. Plans hold them, and what follows, as constants."""
    return np.arange(attrs["length"], dtype=np.int64)


@operator("size", "", lambda attrs: (), attrs={"value": INT64_OR_SIZE}, **_FROM_SIZES)
def size(node: Node, attrs: Attrs) -> Array:
    """A symbolic size as a scalar tensor."""
    return np.asarray(attrs["value"], np.int64)
