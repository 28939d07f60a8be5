"""Has the portable kernels cut their steps into tasks now, so that the exported C need not."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from qfuse import _native
from qfuse.ir import Node
from qfuse.runtime.planning.steps import LAYOUTS, Fields, Step


class PreparedStep(NamedTuple):
    """`scratch` is the bytes that its tasks need. A `fixed` step runs on `fixed_<kernel>.h`."""

    node: Node
    kernel: str
    fields: Fields
    tasks: int
    rounds: int
    scratch: int
    fixed: bool = False


def prepare(steps: Sequence[Step]) -> Iterator[PreparedStep]:
    for step in steps:
        layout = LAYOUTS[step.kernel]
        values, pointers = layout.flatten(step.fields)
        for index, _ in pointers:
            values[index] = 1  # Preparing only asks whether a pointer is there.
        packed = layout.struct.pack(*values)
        arguments, tasks, rounds, scratch = _native.prepare("portable", layout.number, packed)
        completed: list[Any] = list(layout.struct.unpack(arguments))
        for index, view in pointers:
            completed[index] = view
        fields = _nested(step.kernel, iter(completed))
        yield PreparedStep(step.node, step.kernel, fields, tasks, max(rounds, 1), scratch)


def _nested(struct: str, values: Iterator[Any]) -> Fields:
    """A struct's fields from its flat values."""
    fields: dict[str, Any] = {}
    for name, kind, _, count in _native.STRUCTS[struct][1]:
        if kind in _native.STRUCTS:
            fields[name] = _nested(kind, values)
        else:
            fields[name] = next(values) if count == 1 else [next(values) for _ in range(count)]
    return fields
