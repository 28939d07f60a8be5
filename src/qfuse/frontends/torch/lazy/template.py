"""From one tape to a graph that serves every tape like it, whatever its sizes."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import nn

from qfuse.frontends.torch.errors import NotExportable
from qfuse.frontends.torch.export.exporting import FlatModel, export
from qfuse.frontends.torch.export.unspecializing import RECURRENT
from qfuse.frontends.torch.isolation import isolated
from qfuse.frontends.torch.lazy.effects import Number, number_kinds
from qfuse.frontends.torch.lazy.tape import CallSite, Operand, Result, Tape, TapeOp
from qfuse.frontends.torch.tensors import to_array
from qfuse.ir import Array, Dim, Graph, Guard, Size, Source, symbol
from qfuse.ir.sizes import Call, count, symbols_in
from qfuse.torch_internals import check

Written: TypeAlias = Callable[[CallSite], Collection[Any]]

_RESHAPES = frozenset({"broadcast_to", "expand", "reshape", "unflatten", "view"})
_SIZED = _RESHAPES | {
    "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_max_pool1d", "adaptive_max_pool2d",
    "avg_pool1d", "avg_pool2d", "fold", "getitem", "interpolate", "narrow", "new_empty", "new_full",
    "new_ones", "new_zeros", "pad", "repeat", "split", "split_with_sizes", "tile", "topk",
}  # fmt: skip
_ARITHMETIC = frozenset({
    "add", "div", "ge", "gt", "iadd", "idiv", "imul", "isub", "itruediv", "le", "lt", "mul", "radd",
    "rdiv", "rmul", "rsub", "rtruediv", "sub", "true_divide", "truediv",
})  # fmt: skip


@dataclass(frozen=True)
class Template:
    """The tapes that one graph serves, and how they become its inputs.

    The Python that runs around a segment hands it plain numbers: the batch size in
    `x.view(len(x), -1)`, or the divisor in `x / x.max().item()`. Those at the positions `sizes`
    and `scalars` are inputs of the graph. All others must be as in `numbers`.
    """

    key: str
    place: str
    numbers: tuple[Number, ...]
    sizes: tuple[int, ...]
    scalars: tuple[int, ...]
    inputs: tuple[int, ...]
    outputs: tuple[Result, ...]

    @classmethod
    def of(
        cls, tape: Tape, outputs: Collection[Result], written: Written, free: Collection[int] = ()
    ) -> Template:
        """Frees the numbers that were computed and not written down, and those at `free`."""
        needed = tape.needed_for(outputs)
        roles = {
            position: _role(tape, op, kind, number)
            for position, (op, kind, number) in enumerate(_numbers(tape))
            if position in free or _is_computed(tape, op, number, written)
        }
        operands = {operand for index in needed for operand in tape.ops[index].operands}
        return cls(
            tape.key,
            tape.place,
            tuple(tape.numbers),
            tuple(position for position, role in roles.items() if role == "size"),
            tuple(position for position, role in roles.items() if role == "scalar"),
            tuple(sorted(operand for operand in operands if isinstance(operand, int))),
            tuple(sorted(outputs)),
        )

    @classmethod
    def fixed(cls, tape: Tape) -> Template:
        """For this one tape, and what was read of it."""
        inputs, outputs = tuple(range(len(tape.inputs))), tuple(sorted(tape.read))
        return cls(tape.key, tape.place, tuple(tape.numbers), (), (), inputs, outputs)

    @property
    def free(self) -> set[int]:
        return {*self.sizes, *self.scalars}

    def differences(self, tape: Tape) -> set[int]:
        """The positions at which a tape has other numbers than the graph holds."""
        pairs = enumerate(zip(self.numbers, tape.numbers, strict=True))
        differing = {position for position, (ours, theirs) in pairs if not _same(ours, theirs)}
        return (differing - self.free) | {p for p in self.sizes if tape.numbers[p] < 1}

    def tensors(self, tape: Tape) -> list[torch.Tensor]:
        """A size travels as the length of a tensor, which is how a graph learns any size."""
        return [
            *(tape.inputs[index] for index in self.inputs),
            *(torch.zeros(int(tape.numbers[p]), dtype=torch.bool) for p in self.sizes),
            *(torch.tensor(tape.numbers[p], dtype=torch.float32) for p in self.scalars),
        ]

    def arrays(self, tape: Tape) -> list[Array]:
        return [to_array(tensor) for tensor in self.tensors(tape)]

    def results(self, tape: Tape, arrays: Sequence[Array]) -> dict[Result, torch.Tensor] | None:
        """A graph's outputs as the tape's results, unless PyTorch's would have other shapes."""
        results = {}
        for result, array in zip(self.outputs, arrays, strict=True):
            layout = tape.layout(result)
            if array.shape != layout.shape:
                return None
            results[result] = torch.from_numpy(np.require(array, requirements=["C", "W"])).to(
                layout.dtype
            )
        return results


def _same(first: Number, second: Number) -> bool:
    return first == second or (first != first and second != second)


def _numbers(tape: Tape) -> Iterator[tuple[TapeOp, str, Number]]:
    for op in tape.ops:
        for kind, number in zip(number_kinds(op.effect.form), op.numbers, strict=True):
            yield op, kind, number


def _is_computed(tape: Tape, op: TapeOp, number: Number, written: Written) -> bool:
    name = op.effect.name
    if name in _RESHAPES and number in tape.layout(op.operands[0]).shape:
        return True
    if name in _ARITHMETIC and isinstance(number, float) and not tape.after_floats:
        return False
    return name in _SIZED | _ARITHMETIC and number not in written(op.site)


def _role(tape: Tape, op: TapeOp, kind: str, number: Number) -> str:
    """How a number can be an input. An index cannot: it may pick a weight."""
    on_floats = tape.layout(op.operands[0]).dtype.is_floating_point
    if op.effect.name in _ARITHMETIC and on_floats and len(op.operands) == 1:
        return "scalar" if len(op.numbers) == 1 else "fixed"
    return "size" if kind == "int" and number > 1 else "fixed"


def capture_tape(tape: Tape, template: Template, *, free: bool = True) -> Graph:
    """The float graph, with `free` sizes. Raises `NotExportable` if tracing the ops fails."""
    flat = FlatModel(_Replay(tape, template), template.tensors(tape), {})
    with isolated():
        graph = _export_free(flat) if free else export(flat, flat.examples, ())
    modules = {f"ops.{i}": tape.ops[i].site.module for i in tape.needed_for(template.outputs)}
    for node in graph.walk():
        node.sources = tuple(Source(op, modules.get(path, "")) for op, path in node.sources)
    guards = tuple(guard for guard in graph.guards if not _only_forbids_one(guard))
    return dataclasses.replace(Graph.of(graph.body), guards=guards)


def _export_free(flat: FlatModel) -> Graph:
    """No other sizes are tried out: some operators trust the model's Python to check theirs."""
    tensors = flat.examples
    every = {(i, axis) for i, t in enumerate(tensors) for axis, n in enumerate(t.shape) if n > 1}
    for free in (every, {(index, axis) for index, axis in every if axis == 0}):
        with contextlib.suppress(NotExportable):
            return export(flat, tensors, free)
    return export(flat, tensors, ())


def _only_forbids_one(guard: Guard) -> bool:
    """Tracing assumes that a dynamic size is not 1, but each call of a segment is checked anyway.

    A tape holds the rank of every result, so a `squeeze` that does more makes another segment.
    The planner checks each operator's sizes, and `Template.results` those of the outputs.
    """
    match guard.condition:
        case Size(terms=(((Call("ne", left, right),), 1),)):
            return 0 not in (left, right) and any(map(_is_product, (left // right, right // left)))
        case Size(terms=(((Call("lt", 1, size) | Call("le", 2, size),), 1),)):
            return _is_product(size)
    return False


def _is_product(size: Dim) -> bool:
    return isinstance(size, Size) and size == count(map(symbol, sorted(symbols_in(size))))


class _Replay(nn.Module):
    """A tape as a module. Each op is a submodule, so that export tells which made a node."""

    def __init__(self, tape: Tape, template: Template) -> None:
        super().__init__()
        self.template = template
        self.names = tuple(tape.weights)
        for index, weight in enumerate(tape.weights.values()):
            self.register_buffer(f"weight{index}", weight.detach())
        starts = np.cumsum([0, *(len(op.numbers) for op in tape.ops)])
        self.ops = nn.ModuleDict(
            {str(i): _OpModule(tape.ops[i], starts[i]) for i in tape.needed_for(template.outputs)}
        )

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        template, given = self.template, iter(tensors)
        values: dict[Operand, torch.Tensor] = {index: next(given) for index in template.inputs}
        values.update({name: getattr(self, f"weight{i}") for i, name in enumerate(self.names)})
        numbers: list[Any] = list(template.numbers)
        for position in template.sizes:
            numbers[position] = next(given).shape[0]
        for position in template.scalars:
            numbers[position] = next(given)
        for index, op in self.ops.items():
            values.update({(int(index), i): r for i, r in enumerate(op(values, numbers))})
        return tuple(values[result] for result in template.outputs)


class _OpModule(nn.Module):
    def __init__(self, op: TapeOp, start: int) -> None:
        super().__init__()
        self.run, self.operands, self.effect = op.run, op.operands, op.effect
        self.numbers = slice(int(start), int(start) + len(op.numbers))

    def forward(self, values: dict[Operand, torch.Tensor], numbers: list[Any]) -> Any:
        tensors = [values[operand] for operand in self.operands]
        if self.effect.name in RECURRENT and tensors[0].dim() == 3:
            # The operator does not check this itself, and would write past its state.
            batch = tensors[0].shape[0 if self.effect.form[0][-1] == ("fixed", True) else 1]
            for state in tensors[1 : 3 if self.effect.name == "lstm" else 2]:
                check(state.shape[1] == batch)
        return self.run(tensors, numbers[self.numbers])
