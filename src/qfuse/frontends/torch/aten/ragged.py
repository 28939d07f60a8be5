"""Bags of embeddings, and searches in sorted lists."""

from typing import Any

from qfuse.frontends.torch.builder import Builder, translates
from qfuse.ir import Value
from qfuse.ops.graph_builder import data, floats, need, number


@translates("embedding_bag _embedding_bag _embedding_bag_forward_only")
def embedding_bag(b: Builder, table: Value, ids: Value, offsets: Value, *options: Any) -> Value:
    _, mode, _, factors, last_offset, padding_id = (*options, None)[:6]
    floats(table, factors)
    rows = len(data(table, "table"))
    if padding_id is not None and padding_id < 0:
        # The private operators say -1 for none, while the public one counts from the end.
        padding_id = None if b.name.startswith("_") else padding_id + rows
    b.name = "embedding_bag"
    return b.op(
        "embedding_bag",
        table,
        b.cast(ids, "int64"),
        b.cast(offsets, "int64"),
        factors,
        mode=("sum", "mean", "max")[number(mode, "mode")],
        last_offset=bool(last_offset),
        padding_id=padding_id,
    )


@translates("searchsorted")
def searchsorted(b: Builder, boundaries: Value, x: Any, **options: Any) -> Value:
    need(boundaries.rank == 1, "it is native only for one list of boundaries")
    if options.get("sorter") is not None:
        boundaries = b.op("index", boundaries, options["sorter"])
    real = boundaries.is_float or isinstance(x, float) or (isinstance(x, Value) and x.is_float)
    operands = [b.cast(item, "float32" if real else "int64") for item in (boundaries, x)]
    right = bool(options.get("right")) or options.get("side") == "right"
    return b.cast(b.op("search_sorted", *operands, right=right), b.dtype)


@translates("bucketize")
def bucketize(b: Builder, x: Any, boundaries: Value, **options: Any) -> Value:
    return searchsorted(b, boundaries, x, **options)
