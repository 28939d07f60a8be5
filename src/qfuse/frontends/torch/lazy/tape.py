"""A segment of tensor work as one call of the model ran it."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple, TypeAlias

import torch

from qfuse.frontends.torch.lazy.effects import Effect, Layout, Number, call

# An op's result is (op, which result), a segment's input an index, and a weight its name.
Result: TypeAlias = tuple[int, int]
Operand: TypeAlias = Result | int | str


class CallSite(NamedTuple):
    """Where a call was made: in which module and function, and by way of which instructions."""

    module: str
    code: CodeType | None
    place: tuple[int, ...]
    offsets: tuple[int, ...] = ()


class TapeOp(NamedTuple):
    effect: Effect
    operands: tuple[Operand, ...]
    numbers: tuple[Number, ...]
    site: CallSite

    def run(self, tensors: list[torch.Tensor], numbers: Sequence[Any]) -> Sequence[torch.Tensor]:
        """The results. No operand is changed, and none needs particular strides."""
        effect, function = self.effect, self.effect.function
        if effect.changes is not None:
            tensors[effect.changes] = tensors[effect.changes].clone()
        if function is torch.Tensor.view and numbers:
            function = torch.Tensor.reshape
        elif function is torch.Tensor.view_as:
            function = torch.Tensor.reshape_as
        return effect.unpack(call(function, effect.form, tensors, numbers))


@dataclass(eq=False)
class Tape:
    """Operators in order, with the tensors that they start from.

    `has_layers` tells a segment that is worth quantizing from the arithmetic between such.
    `decision` is the outcome of the test that led here, and `after_floats` whether the model's
    Python had read a float out of a tensor by then. `read` collects the results that the model
    goes on to use.
    """

    ops: list[TapeOp]
    inputs: list[torch.Tensor]
    weights: dict[str, torch.Tensor]
    has_layers: bool
    decision: bool | None
    after_floats: bool
    read: set[Result] = field(default_factory=set)

    def __post_init__(self) -> None:
        ops = [(op.effect.text, op.operands, op.site.module) for op in self.ops]
        self.key = digest((ops, self.decision))
        # Two branches may run the same modules in the same way.
        self.place = digest([op.site.place for op in self.ops if op.site.place])
        self.numbers = [number for op in self.ops for number in op.numbers]

    def older_place(self) -> str:
        """`place` as the files of the first release have it."""
        return digest([op.site.offsets for op in self.ops if op.site.place])

    @property
    def name(self) -> str:
        """What messages call the segment: its first module with a sum of products."""
        op = next((op for op in self.ops if op.effect.sums_products), self.ops[0])
        return op.site.module or op.effect.name

    @property
    def is_worth_a_graph(self) -> bool:
        """Not if it computes on nothing, or outside the layers in floats that graphs lack."""
        items: list[Any] = [*self.inputs, *(r for op in self.ops for r in op.effect.results)]
        if not self.inputs or any(0 in item.shape for item in items):
            return False
        dtypes = {item.dtype for item in items}
        return self.has_layers or not dtypes & {torch.float64, torch.float16, torch.bfloat16}

    def layout(self, operand: Operand) -> Layout:
        if isinstance(operand, tuple):
            return self.ops[operand[0]].effect.results[operand[1]]
        return Layout.of(
            self.inputs[operand] if isinstance(operand, int) else self.weights[operand]
        )

    def needed_for(self, wanted: Iterable[Result]) -> list[int]:
        """The ops that these results depend on, in order."""
        needed = {op for op, _ in wanted}
        for index in reversed(range(len(self.ops))):
            if index in needed:
                needed.update(o[0] for o in self.ops[index].operands if isinstance(o, tuple))
        return sorted(needed)

    def replay(self, wanted: Iterable[Result]) -> dict[Result, torch.Tensor]:
        """Computes results in PyTorch, exactly as the model would have."""
        kept = set(wanted)
        needed = self.needed_for(kept)
        last_use = {operand: index for index in needed for operand in self.ops[index].operands}
        values = starting_values(self.inputs, self.weights)
        for index in needed:
            op = self.ops[index]
            results = op.run([values[operand] for operand in op.operands], op.numbers)
            values.update({(index, i): result for i, result in enumerate(results)})
            for operand in set(op.operands) - kept:
                if last_use[operand] == index:
                    del values[operand]
        return {result: values[result] for result in kept}


def starting_values(
    inputs: Sequence[torch.Tensor], weights: Mapping[str, torch.Tensor]
) -> dict[Operand, torch.Tensor]:
    return dict([*enumerate(inputs), *weights.items()])


def digest(item: object) -> str:
    """A short name for plain data, the same in every process."""
    return hashlib.blake2b(repr(item).encode(), digest_size=12).hexdigest()
