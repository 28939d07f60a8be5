"""The operators that the runtime puts into a step of generation. No file holds them.

Each gives the bits of the operators that it replaces, so those are its reference. `cosines` and
`sines` are rotary positions, by which the first elements of each head are turned.
"""

from dataclasses import replace
from typing import Any

from qfuse.ir import Axes, Dim, Kind, Shape
from qfuse.ir.operator import OPERATORS, RUNTIME_OPERATORS, Operator
from qfuse.ir.sizes import ceil_div
from qfuse.ops.attributes import DIM, FLAG, INTEGER, NUMBER, POSITIVE
from qfuse.ops.quantization import row_shapes
from qfuse.ops.registry import (
    Attrs,
    Scales,
    at_least,
    broadcast,
    parse_operands,
    require,
    require_shape,
)

# A cache is a list of blocks of so many tokens: see csrc/operators/cache.h.
BLOCK = 64
_WIDEST_PANEL = 32


def value_pitch(size: Dim) -> Dim:
    return ceil_div(size, _WIDEST_PANEL) * _WIDEST_PANEL


def token_floats(heads: Dim, key_size: Dim, value_size: Dim, compact: bool) -> Dim:
    """The room that one token of one attention takes in a cache. A float holds two float16."""
    return ceil_div(heads * (key_size + value_pitch(value_size)), 2 if compact else 1)


def _check_rotary(x: Shape, cosines: Shape | None, sines: Shape | None) -> None:
    if cosines is not None:
        turned = (x[0], 1, x[2], cosines[-1])
        require(sines == cosines and at_least(x[3], cosines[-1]), "its angles do not fit")
        require_shape(broadcast(turned, cosines), turned, "the angles")


def _cache_shape(attrs: Attrs, key: Shape, value: Shape, past: Any, *rotary: Any) -> Shape:
    require_shape(value, (*key[:3], value[3]), "the value")
    _check_rotary(key, *rotary)
    blocks = ceil_div(attrs["length"], BLOCK)
    floats = token_floats(key[1], key[3], value[3], attrs["compact"])
    require(at_least(attrs["length"], key[2]), "it has too many new tokens")
    if past is not None:
        require_shape(past[:1], key[:1], "the cache's batch")
        fits = at_least(past[1], blocks * BLOCK) and at_least(past[2], attrs["offset"] + floats)
        require(fits, "the cache is too small")
    return key[0], blocks, BLOCK * floats


def _attention_shape(attrs: Attrs, query: Shape, cache: Shape, mask: Any, *rotary: Any) -> Shape:
    heads, keys, size = attrs["heads"], attrs["keys"], attrs["value_size"]
    floats = token_floats(heads, query[3], size, attrs["compact"])
    require_shape(cache, (query[0], ceil_div(keys, BLOCK), BLOCK * floats), "the cache")
    require(query[1] % heads == 0, "its heads cannot share their keys evenly")
    require(not attrs["causal"] or at_least(keys, query[2]), "it has more queries than keys")
    _check_rotary(query, *rotary)
    if mask is not None:
        require_shape(broadcast((*query[:3], keys), mask), (*query[:3], keys), "the masked score")
    return (*query[:3], size)


def _gated_shapes(attrs: Attrs, x: Shape, factor: Shape, *rest: Any) -> list[Shape]:
    require_shape(factor, x, "the factor")
    return row_shapes(attrs, x, *rest)


_IN_FLOAT: dict[str, Any] = {
    "kind": Kind.OTHER,
    "axes": Axes.OTHER,
    "scales": Scales.FLOAT,
    "exact": False,
}
_DEFINITIONS = (
    Operator(
        name="cache",
        summary="Keys and values in blocks. They are the last of `length` tokens, and are written "
        "into `past` in place, after `offset` floats for each token that other attentions use.",
        operands=parse_operands("key:codes value:codes past? cosines? sines?"),
        shape=_cache_shape,
        attributes={"length": DIM, "offset": INTEGER(0), "compact": FLAG(False)},
        **_IN_FLOAT,
    ),
    Operator(
        name="cached_attention",
        summary="Attention to so many `keys` of a cache, whose `heads` the queries' heads share.",
        operands=parse_operands("query:codes cache mask? cosines? sines?"),
        shape=_attention_shape,
        attributes={
            "scale": NUMBER,
            "causal": FLAG(False),
            "heads": POSITIVE,
            "keys": DIM,
            "value_size": POSITIVE,
            "compact": FLAG(False),
        },
        **_IN_FLOAT,
    ),
    replace(
        OPERATORS["quantize_rows"],
        name="gated_rows",
        summary="`quantize_rows` of `x * factor`.",
        operands=parse_operands("x factor gain? shift?"),
        shape=_gated_shapes,
        reference=None,
        exact=False,
    ),
)
RUNTIME_OPERATORS.update({definition.name: definition for definition in _DEFINITIONS})
