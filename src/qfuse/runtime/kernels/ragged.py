"""Bags of embeddings, and searches in sorted lists."""

from qfuse.ops.ragged import ignores_spare_ids
from qfuse.runtime.kernels.movement import table_fields
from qfuse.runtime.planning.planner import Planner, plans, tensor
from qfuse.runtime.planning.steps import code
from qfuse.runtime.planning.views import View


@plans("embedding_bag", takes_empty=True)
def embedding_bag(p: Planner, table: View, ids: View, offsets: View, factors: View | None) -> View:
    y, mode, padding_id = p.output(), p.attrs["mode"], p.attrs["padding_id"]
    fields = {
        "offsets": p.dense(offsets),
        "factors": p.floats(factors),
        "y": y,
        "bags": y.shape[0],
        "operation": code("amax" if mode == "max" else "sum"),
        "averages": mode == "mean",
        "last_offset": p.attrs["last_offset"],
        "ignores_spare_ids": ignores_spare_ids(p.attrs),
        "padding_id": -1 if padding_id is None else padding_id,
    }
    p.emit("embedding_bag", table_fields(p, table, ids) | fields)
    return y


@plans("search_sorted", takes_empty=True)
def search_sorted(p: Planner, boundaries: View, x: View) -> View:
    y = p.output()
    tensors = {"boundaries": tensor(p.dense(boundaries)), "x": tensor(p.dense(x)), "y": y}
    sizes = {"length": boundaries.elements, "count": x.elements}
    p.emit("search", {**tensors, **sizes, "right": p.attrs["right"]})
    return y
