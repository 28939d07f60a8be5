"""Exports one call of a model as a pure function from its inputs and state to its results."""

import contextlib
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from qfuse.errors import QfuseError
from qfuse.frontends.torch.errors import NotExportable
from qfuse.frontends.torch.export.exporting import Axis, FlatModel, export
from qfuse.frontends.torch.isolation import own_random_numbers
from qfuse.frontends.torch.snapshots import Attribute, Snapshot
from qfuse.frontends.torch.state.merging import merge
from qfuse.frontends.torch.state.probing import History, Tensors
from qfuse.frontends.torch.state.slots import Slots
from qfuse.frontends.torch.tensors import copied, same, to_array
from qfuse.ir import Graph, Guard, Slot, Value
from qfuse.ir.sizes import evaluate, symbols_in
from qfuse.ops.interpreter import Symbols, bind_sizes
from qfuse.runtime.executor import Executor
from qfuse.runtime.stream import Stream
from qfuse.torch_internals import check

_DATA = torch.Tensor.data
# The sizes at which the guards on state that grows are tried.
_GROWTH = (*range(2, 1025), *(2**n for n in range(11, 31)))


class _MoreState(NotExportable):
    """Tracing has shown that calls may change or read these attributes, unlike the history."""

    def __init__(self, attributes: set[Attribute]) -> None:
        name = min(attribute.name for attribute in attributes)
        super().__init__(f"It keeps {name!r} between calls, in a form that varies.")
        self.attributes = attributes


def export_with_state(flat: FlatModel, tensors: Tensors, free: Collection[Axis]) -> Graph:
    """Like `export`, with a slot for each tensor or number that one call leaves to the next."""
    forced: set[Attribute] = set()
    while True:
        try:
            return _export(History(flat, tensors), free, forced)
        except _MoreState as more:
            if more.attributes <= forced:
                raise
            forced |= more.attributes
        finally:
            flat.snapshot.restore()


def _export(history: History, free: Collection[Axis], forced: set[Attribute]) -> Graph:
    tensors = history.batches[0]
    if not history.changed and not forced:
        return _Call(history).export(tensors, free)
    history.extend()
    history.changed += sorted(forced - set(history.changed), key=lambda attribute: attribute.name)
    unread, caches = history.unread() - forced, history.caches() - forced
    # A cache stays as the first call left it, but a number in one may follow a dynamic size.
    held = [a for a in history.changed if a not in unread]
    held = [a for a in held if a not in caches or isinstance(a.get(), int)]
    slots = Slots(history, held, forced, free)
    start = slots.equivalent_start()
    if start is not None and not slots.kept:
        graph = _Call(history).export(tensors, free)
    elif start is not None:
        graph = _later_call(slots, start, free)
    else:
        later = _later_call(slots, [kept.repeated() for kept in slots.kept], free)
        graph = merge(_Call(history, slots).export(tensors, free), later)
    if unread and any(node.blocks for node in graph.walk()):
        # A branch that the history did not take may read them.
        raise _MoreState(unread)
    _drop_unread_slots(graph)
    _check_stream(graph, history)
    return graph


def _later_call(slots: Slots, start: Tensors, free: Collection[Axis]) -> Graph:
    """The graph of any call but the first, with slots that begin at `start`."""
    tensors = slots.history.batches[0]
    following, growing = slots.free_axes(start)
    state = [_at_least_two(kept.example, index, growing) for index, kept in enumerate(slots.kept)]
    state_axes = {(len(tensors) + index, axis) for index, axis in following | growing}
    graph = _Call(slots.history, slots, growing).export([*tensors, *state], {*free, *state_axes})
    inputs, params = graph.body.params[: len(tensors)], graph.body.params[len(tensors) :]
    decided = symbols_in(tuple(param.shape for param in inputs))
    for kept, value, param in zip(slots.kept, start, params, strict=True):
        cuts = [slice(1 if symbols_in(size) & decided else None) for size in param.shape]
        graph.state += (Slot(kept.name, to_array(value[tuple(cuts)], copy=True)),)
    _free_growth(graph, tensors)
    return graph


def _at_least_two(tensor: torch.Tensor, index: int, growing: Collection[Axis]) -> torch.Tensor:
    """Tracing takes a dynamic size for more than 1."""
    shape = [max(n, 2) if (index, a) in growing else n for a, n in enumerate(tensor.shape)]
    return tensor if list(tensor.shape) == shape else tensor.new_zeros(shape)


class _Call(FlatModel):
    """The model's first call, which also gives the values that it leaves in the `slots`.

    With `growing`, the slots' axes that may change size, it is a later call and takes them too.
    """

    def __init__(
        self, history: History, slots: Slots | None = None, growing: Collection[Axis] | None = None
    ) -> None:
        vars(self).update(vars(history.flat))
        self.history, self.slots, self.growing = history, slots, growing
        if slots is not None and growing is not None:
            self.snapshot = history.snapshots[-1]
            self.names = [*self.names, *(kept.name for kept in slots.kept)]

    def export(self, tensors: Tensors, free: Collection[Axis]) -> Graph:
        self.snapshot.restore()
        return export(self, tensors, free)

    def forward(self, *tensors: torch.Tensor) -> tuple[Any, ...]:
        inputs, state = tensors[: len(self.examples)], tensors[len(self.examples) :]
        before, slots = Snapshot(self.model, elements=False), self.slots
        try:
            # Export must see no write to a tensor that the model holds.
            for attribute in self.history.changed:
                attribute.fill(copied(attribute.get()))
            if slots is not None and self.growing is not None:
                slots.install(state)
            with _TracedData() if self.history.changed else contextlib.nullcontext():
                outputs = super().forward(*inputs)
            if missed := set(before.changed()) - set(self.history.changed):
                raise _MoreState(missed)
            return outputs if slots is None else (*outputs, *self._next(slots, state))
        finally:
            before.restore()

    def _next(self, slots: Slots, state: Tensors) -> Tensors:
        values, strays = slots.collect()
        if strays:
            raise _MoreState(strays)
        for index, (old, new) in enumerate(zip(state, values, strict=False)):
            for axis, (before, after) in enumerate(zip(old.shape, new.shape, strict=True)):
                if (index, axis) not in (self.growing or ()):
                    check(before == after)
        return values


class _TracedData(TorchFunctionMode):
    """Older models update their state through `.data`, which export does not follow."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling() or getattr(func, "__self__", 0) is not _DATA:
            return func(*args, **(kwargs or {}))
        if func.__name__ == "__get__":
            return args[0].detach()
        args[0].copy_(args[1])
        return None


def _own_symbols(graph: Graph) -> frozenset[str]:
    """The sizes of the state that the inputs do not decide."""
    every, decided = (
        symbols_in(tuple(value.shape for value in values))
        for values in (graph.body.params, graph.inputs)
    )
    return frozenset(every - decided)


def _free_growth(graph: Graph, tensors: Tensors) -> None:
    """Drops the guards that tracing puts on sizes 0 and 1, at which `_check_stream` runs it."""
    own, symbols = _own_symbols(graph), Symbols()
    bind_sizes(graph.inputs, tensors, symbols)

    def always_holds(guard: Guard) -> bool:
        return all(evaluate(guard.condition, symbols | dict.fromkeys(own, n)) for n in _GROWTH)

    for guard in graph.guards:
        if symbols_in(guard.condition) & own and not always_holds(guard):
            raise NotExportable(f"Its Python depends on the size of its state ({guard.text}).")
    graph.guards = tuple(g for g in graph.guards if not symbols_in(g.condition) <= own or not own)


def _drop_unread_slots(graph: Graph) -> None:
    """A count of calls, say, on which no output ever depends."""
    updates, own = dict(graph.carried), _own_symbols(graph)
    needed = {param for param in updates if symbols_in(param.shape) & own}
    pending = [*graph.outputs, *(updates[param] for param in needed)]
    pending += [value for node in graph.body.nodes if not node.outputs for value in node.operands]
    while pending:
        if (value := pending.pop()) not in needed:
            needed.add(value)
            pending += value.producer.operands if value.producer else []
            pending += [updates[value]] if value in updates else []
    params: Sequence[Value] = [param for param in updates if param in needed]
    inputs, outputs = graph.inputs, graph.outputs
    graph.state = tuple(s for s, param in zip(graph.state, updates, strict=True) if param in needed)
    graph.body.params = [*inputs, *params]
    graph.body.results = [*outputs, *(updates[param] for param in params)]
    graph.body.prune()


def _check_stream(graph: Graph, history: History) -> None:
    """Whatever the slots have missed, such as two attributes that share memory, shows here."""
    stream = Stream(graph, Executor(graph).run)
    for batch, results in zip(history.batches, history.results, strict=True):
        inputs = [to_array(tensor) for tensor in batch]
        expected = [to_array(torch.as_tensor(result)) for result in results]
        if any(array.dtype.kind == "f" and np.isnan(array).any() for array in (*inputs, *expected)):
            return
        try:
            with own_random_numbers():
                outputs = stream.run(inputs)
        except QfuseError as error:
            raise NotExportable(f"Its graph refuses a stream of calls: {error}") from None
        if not same(outputs, expected, history.flat.tolerance()):
            names = ", ".join(repr(attribute.name) for attribute in history.changed[:4])
            raise NotExportable(f"It keeps {names} between calls in a way that no graph follows.")
