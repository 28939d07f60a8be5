"""Calls that have been recorded but not computed, and how they are cut into tapes."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch

from qfuse.frontends.torch.lazy.effects import Effect, Layout, Number, call
from qfuse.frontends.torch.lazy.tape import CallSite, Operand, Result, Tape, TapeOp

# Whether these copy or alias depends on strides, and so on sizes, which must not change a tape.
_MOVES = frozenset({"contiguous", "flatten", "ravel", "reshape", "reshape_as"})
_PICKS = frozenset({"chunk", "getitem", "narrow", "select", "split", "unbind"})
_SUMS = frozenset({"add", "iadd", "radd", "sub", "isub", "rsub", "subtract"})
_RELUS = frozenset({"hardtanh", "relu", "relu6"})
_FOLLOWERS = _RELUS | {
    "add", "iadd", "radd", "clamp", "clamp_min", "clip", "elu", "gelu", "hardsigmoid", "hardswish",
    "leaky_relu", "mish", "sigmoid", "silu", "tanh",
}  # fmt: skip


class Slot:
    """One tensor value, which never changes.

    It is known (`value`), or a result of a `call` that waits, or of a tape that has run
    (`origin`). A view has the slot that owns its memory as `base`. Once PyTorch may change that
    memory, the owner has a copy of its own, `memory`.
    """

    __slots__ = (
        "__weakref__", "base", "call", "handles", "index", "layout", "memory", "origin", "value",
        "weight",
    )  # fmt: skip

    def __init__(self, layout: Layout, value: torch.Tensor | None = None, weight: str = "") -> None:
        self.layout = layout
        self.value = value
        self.weight = weight
        self.call: PendingOp | None = None
        self.index = 0
        self.origin: tuple[Tape, Result] | None = None
        self.base: Slot | None = None
        self.memory: torch.Tensor | None = None
        self.handles: list[weakref.ref[object]] = []

    @property
    def owner(self) -> Slot:
        return self.base or self

    @property
    def is_constant(self) -> bool:
        """Whether it depends on weights alone."""
        return bool(self.weight) or (self.call is not None and self.call.is_constant)

    @property
    def source(self) -> Slot:
        """The slot whose elements this one only rearranges, or itself."""
        slot = self
        while slot.call is not None and slot.call.only_moves:
            slot = slot.call.operands[0]
        return slot

    @property
    def is_pending(self) -> bool:
        return self.source.call is not None


class PendingOp:
    """A recorded call. Only its results keep it alive, so work that nobody wants is dropped."""

    def __init__(
        self,
        order: int,
        effect: Effect,
        operands: Sequence[Slot],
        numbers: tuple[Number, ...],
        site: CallSite,
    ) -> None:
        self.order = order
        self.effect = effect
        self.operands = operands
        self.numbers = numbers
        self.site = site
        self.results: list[weakref.ref[Slot]] = []
        self.is_constant = all(operand.is_constant for operand in operands)
        aliases = effect.changes is None and effect.aliases[0] is not None
        self.only_moves = aliases or effect.name in _MOVES

    def make_results(self) -> list[Slot]:
        slots = [Slot(layout) for layout in self.effect.results]
        for index, (slot, alias) in enumerate(zip(slots, self.effect.aliases, strict=True)):
            slot.call, slot.index = self, index
            if alias is not None and self.effect.changes is None:
                slot.base = self.operands[alias].owner
        self.results = [weakref.ref(slot) for slot in slots]
        return slots

    def tensors(self, tensor_of: Callable[[Slot], torch.Tensor]) -> list[torch.Tensor]:
        """Of a view's further operands, as in `view_as`, only the layout matters."""
        first, *others = self.operands
        rest = [other.layout.empty() if self.only_moves else tensor_of(other) for other in others]
        return [tensor_of(first), *rest]

    def run(self, tensors: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        return TapeOp(self.effect, (), self.numbers, self.site).run(tensors, self.numbers)

    def view(self, tensors: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        """The very call that the model made, so that the results alias as they would have."""
        effect = self.effect
        return effect.unpack(call(effect.function, effect.form, tensors, self.numbers))


def can_wait(effect: Effect) -> bool:
    """Results that alias must all alias the first operand, as those of every view do."""
    return effect.changes is not None or set(effect.aliases) in ({None}, {0})


def is_layer(effect: Effect, operands: Sequence[Slot]) -> bool:
    """Whether a segment is worth quantizing for this call's sake."""
    if not effect.results[0].dtype.is_floating_point:
        return False
    if effect.sums_products or effect.name == "batch_norm":
        return True
    before = operands[0].call
    return effect.name in _RELUS and before is not None and before.effect.name in _SUMS


def split(calls: Sequence[PendingOp]) -> tuple[list[PendingOp], list[PendingOp]]:
    """The layers with all that they need, and the arithmetic that comes after the last of them.

    That arithmetic is the test of a branch, or post-processing. Apart from the layers it stays
    in float, and may differ from call to call without making them a new segment.
    """
    layers: set[PendingOp] = set()
    for item in calls:
        follows = item.effect.name in _FOLLOWERS or "pool" in item.effect.name
        if is_layer(item.effect, item.operands) or (
            follows and any(_whole_of(slot).call in layers for slot in item.operands)
        ):
            layers.add(item)
    first = with_ancestors(layers)
    taken = set(first)
    return first, [item for item in calls if item not in taken]


def _whole_of(slot: Slot) -> Slot:
    while slot.call and slot.call.only_moves and slot.call.effect.name not in _PICKS:
        slot = slot.call.operands[0]
    return slot


def with_ancestors(calls: Iterable[PendingOp]) -> list[PendingOp]:
    """In order. A view of a known tensor is left out: it is an input of the segment."""
    found, stack = set(calls), list(calls)
    while stack:
        for slot in stack.pop().operands:
            if slot.call and slot.call not in found and (slot.is_pending or slot.is_constant):
                found.add(slot.call)
                stack.append(slot.call)
    return sorted(found, key=lambda item: item.order)


@dataclass
class Cut:
    """A tape's parts, and the slots that wait for its results."""

    ops: list[TapeOp]
    inputs: list[torch.Tensor]
    weights: dict[str, torch.Tensor]
    waiting: weakref.WeakValueDictionary[Result, Slot]


def cut(calls: Sequence[PendingOp], value_of: Callable[[Slot], torch.Tensor]) -> Cut:
    """Turns calls into ops. Views and constants stay calls, for whoever needs them next."""
    positions = {item: index for index, item in enumerate(calls)}
    inputs: dict[Slot, int] = {}
    weights: dict[str, torch.Tensor] = {}

    def operand(slot: Slot) -> Operand:
        if slot.call in positions:
            return positions[slot.call], slot.index
        if slot.weight:
            weights[slot.weight] = value_of(slot)
            return slot.weight
        return inputs.setdefault(slot, len(inputs))

    ops = [TapeOp(c.effect, tuple(map(operand, c.operands)), c.numbers, c.site) for c in calls]
    waiting: weakref.WeakValueDictionary[Result, Slot] = weakref.WeakValueDictionary()
    for position, item in enumerate(calls):
        if not (item.only_moves or item.is_constant):
            for index, reference in enumerate(item.results):
                if (slot := reference()) is not None:
                    waiting[position, index] = slot
    return Cut(ops, [value_of(slot) for slot in inputs], weights, waiting)
