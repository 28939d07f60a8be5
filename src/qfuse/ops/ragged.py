"""Operators on lists of different lengths that lie one after the other."""

from typing import Any

import numpy as np

from qfuse.ir import Array, Axes, ChannelQuantParams, Kind, Node, Shape
from qfuse.ops.attributes import FLAG, INTEGER, one_of, optional
from qfuse.ops.movement import index_error
from qfuse.ops.registry import Attrs, Scales, at_least, operator, require, require_shape


def _bag_shape(attrs: Attrs, table: Shape, ids: Shape, offsets: Shape, factors: Any) -> Shape:
    require(len(table) == 2, "an embedding table is a matrix")
    require(len(ids) == len(offsets) == 1, "the ids and the offsets are vectors")
    require(factors is None or attrs["mode"] == "sum", "only a sum has factors")
    require_shape(factors, ids, "the factors")
    bags = offsets[0] - int(attrs["last_offset"])
    require(at_least(bags, 0), "the last offset is missing")
    return (bags, table[1])


def ignores_spare_ids(attrs: Attrs) -> bool:
    """PyTorch leaves out the ids past the last offset only in a plain sum. Others refuse them."""
    return attrs["mode"] == "sum" and attrs["padding_id"] is None


@operator(
    "embedding_bag",
    "weight:weight ids:int64 offsets:int64 factors?",
    _bag_shape,
    attrs={
        "mode": one_of(("sum", "mean", "max")),
        "last_offset": FLAG(False),
        "padding_id": optional(INTEGER),
    },
    kind=Kind.EMBEDDING,
    axes=Axes.OTHER,
    scales=Scales.NONE,
    exact=True,
    dtypes=("float32",),
)
def embedding_bag(node: Node, attrs: Attrs, table: Array, ids: Array, *rest: Any) -> Array:
    """The sum, mean or maximum of a table's rows for each bag of ids. An empty bag gives zeros."""
    offsets, factors = rest
    bounds = offsets if attrs["last_offset"] else np.append(offsets, len(ids))
    if (len(offsets) and offsets[0] != 0) or (np.diff(bounds) < 0).any() or bounds[-1] > len(ids):
        raise index_error(node.name)
    if len(bounds) > 1 and bounds[-1] < len(ids) and not ignores_spare_ids(attrs):
        raise index_error(node.name)
    quant = node["weight"].quant
    y = np.zeros((len(bounds) - 1, table.shape[1]), np.float32)
    for bag in range(len(y)):
        members = np.arange(bounds[bag], bounds[bag + 1])
        picked = ids[members]
        if ((picked < 0) | (picked >= len(table))).any():
            raise index_error(node.name)
        members = members[picked != attrs["padding_id"]]
        if not len(members):
            continue
        scales = np.ones(len(members), np.float32) if factors is None else factors[members]
        if isinstance(quant, ChannelQuantParams):
            scales = scales * quant.scales[ids[members]]
        rows = table[ids[members]].astype(np.float32) * scales[:, None]
        # A running sum has the kernel's order of additions.
        y[bag] = rows.max(0) if attrs["mode"] == "max" else np.cumsum(rows, 0)[-1]
        if attrs["mode"] == "mean":
            y[bag] /= np.float32(len(members))
    return y


def _search_shape(attrs: Attrs, boundaries: Shape, x: Shape) -> Shape:
    require(len(boundaries) == 1, "the boundaries are a vector")
    return x


def _check_search(node: Node) -> None:
    require(node["boundaries"].dtype == node["x"].dtype, "it mixes floats and integers")


@operator(
    "search_sorted",
    "boundaries:float32|int64 x:float32|int64",
    _search_shape,
    attrs={"right": FLAG(False)},
    kind=Kind.DECISION,
    axes=Axes.OTHER,
    scales=Scales.NONE,
    exact=True,
    dtypes=("int64",),
    check=_check_search,
)
def search_sorted(node: Node, attrs: Attrs, boundaries: Array, x: Array) -> Array:
    """How many ascending boundaries lie below each element, or with `right` not above it."""
    low, high = np.zeros(x.shape, np.int64), np.full(x.shape, len(boundaries))
    while (searching := low < high).any():
        middle = (low + high) // 2
        boundary = boundaries.take(middle, mode="clip")
        past = boundary > x if attrs["right"] else boundary >= x
        low, high = np.where(searching & ~past, middle + 1, low), np.where(past, middle, high)
    return low
