"""Runs a model's Python while its tensor work waits, until the Python needs a value.

Each call of a PyTorch function gives a `Lazy` that has a shape but no elements yet. A test such
as `if h.sum() > 0`, or an operator whose result's size depends on data, ends the segment: what
waits becomes tapes, and a `Runner` computes them.
"""

from __future__ import annotations

import dis
import itertools
import os
import sys
import weakref
from collections.abc import Iterable, Mapping, Sequence
from types import FrameType
from typing import Any, Protocol

import torch
from torch.overrides import TorchFunctionMode

from qfuse import torch_internals
from qfuse.frontends.torch.lazy import effects, pending
from qfuse.frontends.torch.lazy.effects import Effect, Function, Layout, Number
from qfuse.frontends.torch.lazy.pending import PendingOp, Slot
from qfuse.frontends.torch.lazy.tape import CallSite, Result, Tape
from qfuse.torch_internals import make_wrapper_subclass, version_of, without_torch_function

_METADATA = frozenset({
    "device", "dim", "dtype", "element_size", "get_device", "grad_fn", "is_complex",
    "is_contiguous", "is_cpu", "is_cuda", "is_floating_point", "is_leaf", "is_meta", "is_nested",
    "is_quantized", "is_sparse", "layout", "len", "ndim", "ndimension", "nelement", "numel",
    "shape", "size", "stride", "hash",
})  # fmt: skip
_READERS = frozenset({"__bool__", "__float__", "__index__", "__int__", "item", "tolist"})
_JOINS = frozenset({"cat", "concat", "concatenate", "stack", "vstack"})
_CACHE = dis.opmap["CACHE"]
# Frames that are not the model's. The last wrap each module's call while another thread traces.
_LIBRARIES = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(__file__) + os.sep,
    torch_internals.__file__,
)


class Runner(Protocol):
    def run(self, tape: Tape, wanted: set[Result]) -> Mapping[Result, torch.Tensor]:
        """Computes those of the `wanted` results that the model is expected to read."""

    def miss(self, tape: Tape) -> None:
        """Learns that the model read another, which PyTorch now computes."""


class Handle:
    """The slot that a `Lazy` stands for, which an in-place operator replaces."""

    def __init__(self, recorder: Recorder, slot: Slot) -> None:
        self.recorder = recorder
        self.tensor: torch.Tensor | None = None
        self.move_to(slot)

    def move_to(self, slot: Slot) -> None:
        self.slot = slot
        slot.owner.handles.append(weakref.ref(self))

    @property
    def is_real(self) -> bool:
        return self.slot.owner.memory is not None

    @property
    def is_alone(self) -> bool:
        """Whether nothing else can see a change to this tensor."""
        owner = self.slot.owner
        return not owner.weight and all(other() in (None, self) for other in owner.handles)

    def real(self) -> torch.Tensor:
        """An ordinary tensor, which shares memory with exactly those that it should."""
        if self.tensor is None:
            self.tensor = self.recorder.memory_of(self.slot)
        return self.tensor


class Lazy(torch.Tensor):
    """A tensor that is computed when someone looks at its elements."""

    handle: Handle

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*_real(args), **_real(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        # TorchScript and C++ extensions arrive here, with the recorder still listening.
        with without_torch_function():
            return func(*_real(args), **_real(kwargs or {}))


def _real(item: Any) -> Any:
    if isinstance(item, Lazy):
        return item.handle.real()
    if type(item) in (tuple, list):
        return type(item)([_real(part) for part in item])
    if type(item) is dict:
        return {key: _real(part) for key, part in item.items()}
    if isinstance(item, slice):
        return slice(*_real([item.start, item.stop, item.step]))
    return item


class Recorder(TorchFunctionMode):
    """Records one call of a model, on one thread.

    `weights` names the model's constant tensors by their `id`. `answers` collects what the Python
    read out of tensors; `script` replaces those reads, to steer a call down a known path. If it
    `is_watchful`, `met_dynamo` tells whether the model went through `torch.compile`.
    """

    def __init__(
        self,
        runner: Runner,
        weights: Mapping[int, str],
        script: Iterable[tuple[str, Any]] = (),
        *,
        is_watchful: bool = False,
    ) -> None:
        super().__init__()
        self.runner = runner
        self.weights = weights
        self.is_watchful = is_watchful
        self.script = iter(script)
        self.modules = [""]
        self.answers: list[tuple[str, Any]] = []
        self.left_to_torch: dict[tuple[str, str], None] = {}
        self.changed_weights: set[str] = set()
        self.met_dynamo = False
        self._entry: FrameType | None = None
        self._order = itertools.count()
        self._waiting: list[weakref.ref[PendingOp]] = []
        self._lazies: list[weakref.ref[Lazy]] = []
        self._weight_slots: dict[str, Slot] = {}
        self._snapshots: dict[int, Slot] = {}
        self._decision: bool | None = None
        self._after_floats = False

    def call(self, module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The module's result. No `Lazy` outlives the call, wherever the model has put it."""
        self._entry = sys._getframe()
        try:
            with self:
                result = module(*args, **kwargs)
        finally:
            self._entry = None
        alive = [lazy for reference in self._lazies if (lazy := reference()) is not None]
        self._lazies.clear()
        for lazy in alive:
            _become(lazy, lazy.handle.real())
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = effects.name_of(func), kwargs or {}
        if name in _METADATA:
            with without_torch_function():
                if args and isinstance(args[0], Lazy) and name != "hash":
                    known = args[0].handle.tensor
                    args = args if known is None else (known, *args[1:])
                return func(*args, **kwargs)
        if func is torch.ops.higher_order.cond or func is torch.ops.higher_order.while_loop:
            with self:
                return _run_blocks(name, *args)
        if getattr(func, "__name__", "") in _READERS:
            return self._answer(func, args[0])
        try:
            form, tensors, numbers = effects.take_call_apart(name, args, kwargs)
            if not tensors:
                return func(*args, **kwargs)
            if not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu")):
                return self._record(func, form, tensors, numbers)
        except effects.Opaque:
            pass
        except _IsView:
            return func(*_real(args), **_real(kwargs))
        return self._run_now(func, name, args, kwargs)

    def _record(
        self, func: Function, form: effects.Form, given: list[Any], numbers: tuple[Number, ...]
    ) -> Any:
        tensors = [
            t.handle.real() if isinstance(t, Lazy) and t.handle.is_real else t for t in given
        ]
        layouts = [t.handle.slot.layout if isinstance(t, Lazy) else Layout.of(t) for t in tensors]
        effect = effects.effect_of(func, form, tuple(layouts), numbers)
        if effect is None or not pending.can_wait(effect) or _joins_segments(effect, given):
            raise effects.Opaque
        if effect.changes is not None:
            target = tensors[effect.changes]
            if not (isinstance(target, Lazy) and target.handle.is_alone):
                raise effects.Opaque
        elif effect.aliases[0] is not None and not (
            isinstance(tensors[0], Lazy) or self._weight_name(tensors[0])
        ):
            raise _IsView
        operands = [self._slot(t, layout) for t, layout in zip(tensors, layouts, strict=True)]
        site = self._site(pending.is_layer(effect, operands))
        call = PendingOp(next(self._order), effect, operands, numbers, site)
        slots = call.make_results()
        if not (call.only_moves or call.is_constant):
            self._waiting.append(weakref.ref(call))
        if effect.changes is not None:
            given[effect.changes].handle.move_to(slots[0])
            return given[effect.changes]
        return effect.pack([self._lazy(slot) for slot in slots])

    def _weight_name(self, tensor: torch.Tensor) -> str:
        name = self.weights.get(id(tensor), "")
        return "" if name in self.changed_weights else name

    def _slot(self, tensor: torch.Tensor, layout: Layout) -> Slot:
        if isinstance(tensor, Lazy):
            return tensor.handle.slot
        if name := self._weight_name(tensor):
            if name not in self._weight_slots:
                self._weight_slots[name] = Slot(layout, tensor, name)
            return self._weight_slots[name]
        # Anything may write to an ordinary tensor before the segment runs, NumPy included.
        slot = self._snapshots.get(id(tensor))
        if slot is None or slot.layout != layout or not torch.equal(self.value_of(slot), tensor):
            slot = self._snapshots[id(tensor)] = Slot(layout, tensor.detach().clone())
            slot.memory = tensor  # Kept alive, so that no other tensor takes its id.
        return slot

    def _lazy(self, slot: Slot) -> Lazy:
        shape, strides, dtype = slot.layout
        lazy: Lazy = make_wrapper_subclass(
            Lazy, shape, strides, dtype=dtype, device=torch.device("cpu")
        )
        lazy.handle = Handle(self, slot)
        self._lazies.append(weakref.ref(lazy))
        return lazy

    def _site(self, with_place: bool) -> CallSite:
        frame: FrameType | None = sys._getframe(1)
        frames: list[FrameType] = []
        whole = with_place or self.is_watchful
        while frame is not None and frame is not self._entry and (whole or not frames):
            if not frame.f_code.co_filename.startswith(_LIBRARIES):
                frames.append(frame)
            elif frame.f_code.co_name == "compile_wrapper":
                self.met_dynamo = True
            frame = frame.f_back
        placed = frames if with_place else ()
        place, offsets = tuple(map(_instruction, placed)), tuple([f.f_lasti for f in placed])
        return CallSite(self.modules[-1], frames[0].f_code if frames else None, place, offsets)

    def _answer(self, func: Function, tensor: torch.Tensor) -> Any:
        if isinstance(tensor, Lazy):
            handle = tensor.handle
            tensor = handle.real() if handle.is_real else self.value_of(handle.slot)
        name, answer = next(self.script, ("", None))
        if name != func.__name__ or name == "tolist":
            answer = func(tensor)
        self.answers.append((func.__name__, answer))
        self._decision = answer if isinstance(answer, bool) else self._decision
        self._after_floats |= tensor.is_floating_point() and not isinstance(answer, bool)
        return answer

    def _run_now(self, func: Function, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        real_args, real_kwargs = _real(args), _real(kwargs)
        given, real = (*args, *kwargs.values()), (*real_args, *real_kwargs.values())
        if tensors := [item for item in real if isinstance(item, torch.Tensor)]:
            self.left_to_torch[name, self.modules[-1]] = None
        watched = {name: t for t in tensors if (name := self._weight_sharing(t))}
        before = {name: (version_of(t), self._keep_weight(name)) for name, t in watched.items()}
        result = func(*real_args, **real_kwargs)
        for weight, (version, copy) in before.items():
            if version_of(watched[weight]) != version or func.__name__ == "__set__":
                self.changed_weights.add(weight)
                if copy is not None:
                    self._weight_slots[weight].value = copy
        # An in-place operator returns the very object that it was given.
        return next((a for a, b in zip(given, real, strict=True) if b is result), result)

    def _weight_sharing(self, tensor: torch.Tensor) -> str:
        """The weight that the tensor is, or is a view of."""
        if name := self._weight_name(tensor):
            return name
        owners = [slot for slot in self._weight_slots.values() if slot.memory is not None]
        shared = (s.weight for s in owners if effects.share_memory(tensor, s.memory))
        return next(shared, "")

    def _keep_weight(self, name: str) -> torch.Tensor | None:
        """A copy of a weight that a waiting call may still read as it is now."""
        slot = self._weight_slots.get(name)
        return None if slot is None else self.value_of(slot).clone()

    def value_of(self, slot: Slot) -> torch.Tensor:
        """The slot's elements, which nobody may change."""
        if slot.value is None and slot.is_pending and not slot.is_constant:
            self._flush()
        if slot.origin is not None:
            tape, result = slot.origin
            tape.read.add(result)
            if slot.value is None:
                self.runner.miss(tape)
                slot.value = tape.replay([result])[result]
        elif slot.value is None:
            assert slot.call is not None
            slot.value = slot.call.run(slot.call.tensors(self.value_of))[slot.index]
        return slot.value

    def memory_of(self, slot: Slot) -> torch.Tensor:
        """The slot as a tensor that may be changed. Its views will see the changes."""
        if slot.base is not None:
            assert slot.call is not None
            return slot.call.view(slot.call.tensors(self.memory_of))[slot.index]
        if slot.memory is None:
            value = self.value_of(slot)
            slot.memory = value if slot.weight else slot.layout.empty().copy_(value)
        return slot.memory

    def _flush(self) -> None:
        calls = [call for reference in self._waiting if (call := reference()) is not None]
        self._waiting.clear()
        self._snapshots.clear()
        layers, rest = pending.split(calls)
        del calls
        self._run(layers, has_layers=True)
        self._run(rest, has_layers=False)
        self._decision = None

    def _run(self, calls: list[PendingOp], *, has_layers: bool) -> None:
        if not calls:
            return
        cut = pending.cut(pending.with_ancestors(calls), self.value_of)
        decision = self._decision if has_layers else None
        tape = Tape(cut.ops, cut.inputs, cut.weights, has_layers, decision, self._after_floats)
        for result, slot in list(cut.waiting.items()):
            slot.call, slot.origin = None, (tape, result)
        # With the calls gone, the only slots left are those that the model can still reach.
        calls.clear()
        for result, value in self.runner.run(tape, set(cut.waiting)).items():
            if result in cut.waiting:
                cut.waiting[result].value = value


class _IsView(Exception):
    """The call makes a view of an ordinary tensor, which costs nothing."""


def _run_blocks(name: str, *args: Any) -> Any:
    """Here `torch.cond` and `torch.while_loop` are branches and loops like any other."""
    if name == "cond":
        condition, if_true, if_false, operands = args
        return (if_true if condition else if_false)(*operands)
    test, body, carried, operands = args
    while test(*carried, *operands):
        carried = body(*carried, *operands)
    return carried


def _joins_segments(effect: Effect, tensors: list[Any]) -> bool:
    """Whether the call gathers what a loop made, whose length must not be part of a tape."""
    lazies = [tensor.handle.slot for tensor in tensors if isinstance(tensor, Lazy)]
    return effect.name in _JOINS and (
        len(tensors) == 1 or any(slot.source.origin is not None for slot in lazies)
    )


def _become(lazy: Lazy, tensor: torch.Tensor) -> None:
    """Turns the object itself into an ordinary tensor."""
    with without_torch_function():
        try:
            torch.utils.swap_tensors(lazy, tensor.detach())
        except RuntimeError:
            # Something holds it weakly or from C++. It forwards every call to `tensor`.
            return


def _instruction(frame: FrameType) -> int:
    """Where the frame's present instruction starts.

    During a call, Python points past that, into the instruction's cache, unless some thread is
    running code under `torch.compile`.
    """
    code, offset = frame.f_code.co_code, frame.f_lasti
    while code[offset] == _CACHE:
        offset -= 2
    return offset
