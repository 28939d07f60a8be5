"""Linear layers of which only some rows are taken, as those of a mixture's experts are.

In `where(linear(x), base, rows)`, the layer computes only the chosen rows, and writes them over the
base. A chain of those shares one buffer, so an expert that no token chose costs next to nothing.
"""

from typing import NamedTuple

from qfuse.ir import Value
from qfuse.runtime.planning.planner import Planner
from qfuse.runtime.planning.views import View, constant_view


class Overlay(NamedTuple):
    """`y` holds the base, and `rows` has a byte for each row."""

    y: View
    rows: View


def overlay(p: Planner) -> Overlay | None:
    """For the planner's layer, if it has only such a use. Its `where` then has nothing to do."""
    result, shape = p.node.output, p.shapes[0]
    where, *others = result.users or [p.node]
    if others or where.op != "where" or where["a"] is not result or not result.is_float:
        return None
    base, rows = _planned(p, where["b"]), _planned(p, where["condition"])
    if base is None or rows is None or (rows.dtype, rows.shape) != ("bool", (*shape[:-1], 1)):
        return None
    if base.dtype != "float32" or base.shape not in (shape, ()):
        return None
    y = base
    if not (where["b"].producer in p.overlaid and where["b"].users == [where]):
        p.copy(base, y := p.output())
    p.overlaid.add(where)
    return Overlay(y, p.dense(rows))


def _planned(p: Planner, value: Value) -> View | None:
    return p.views.get(value) if value.data is None else constant_view(value.data)
