"""Sequences and optionals. They exist only during translation, as lists and as `None`."""

from typing import Any

from qfuse.frontends.onnx.builder import Builder, axis_in, translates
from qfuse.frontends.onnx.operators.indexing import select
from qfuse.frontends.onnx.operators.movement import cut
from qfuse.ir import Value


@translates("SequenceConstruct SequenceEmpty")
def construct(b: Builder, *items: Value, dtype: int = 1) -> list[Value]:
    return list(items)


@translates("SequenceAt")
def at(b: Builder, items: list[Value], position: Value) -> Value:
    return items[b.integer(position, "position")]


@translates("SequenceInsert")
def insert(
    b: Builder, items: list[Value], item: Value, position: Value | None = None
) -> list[Value]:
    place = len(items) if position is None else b.integer(position, "position")
    return [*items[:place], item, *items[place:]]


@translates("SequenceErase")
def erase(b: Builder, items: list[Value], position: Any = -1) -> list[Value]:
    rest = list(items)
    del rest[b.integer(position, "position")]
    return rest


@translates("SequenceLength")
def length(b: Builder, items: list[Value]) -> Value:
    return b.cast(len(items), "int64")


@translates("SplitToSequence")
def split(
    b: Builder, x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[Value]:
    axis = axis_in(axis, x.rank)
    if split is not None and split.rank:
        return cut(b, x, axis, b.sizes(split))
    size = b.fixed(x.shape[axis], "number of parts")
    if split is None and not keepdims:
        return [select(b, x, axis, position) for position in range(size)]
    each = b.integer(split or 1, "number of parts")
    return cut(b, x, axis, [min(each, size - start) for start in range(0, size, each)])


@translates("ConcatFromSequence")
def concat(b: Builder, items: list[Value], *, axis: int, new_axis: int = 0) -> Value:
    axis = axis_in(axis, items[0].rank + new_axis)
    return b.cat([b.unsqueeze(item, axis) if new_axis else item for item in items], axis)


@translates("Optional OptionalGetElement")
def optional(b: Builder, item: Any = None, *, type: Any = None) -> Any:
    return item


@translates("OptionalHasElement")
def has_element(b: Builder, item: Any = None) -> Value:
    return b.cast(item is not None, "bool")
