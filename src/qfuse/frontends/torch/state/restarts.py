"""Finds the ways in which the float model starts a new stream, so that the graph can as well."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from qfuse.frontends.torch.export.comparing import resized
from qfuse.frontends.torch.export.exporting import FlatModel
from qfuse.frontends.torch.state.probing import History, Tensors
from qfuse.frontends.torch.tensors import same
from qfuse.ir import Graph
from qfuse.ir.sizes import resolve, symbols_in
from qfuse.ops.interpreter import Symbols, bind_sizes


def record_restarts(graph: Graph, flat: FlatModel) -> None:
    """Notes whether another batch size starts it afresh, and which of its methods do."""
    history = History(flat, flat.examples)
    history.extend()
    sizes = Symbols()
    bind_sizes(graph.inputs, flat.examples, sizes)
    others = [
        [resolve(param.shape, sizes | {name: sizes[name] + 1}) for param in graph.inputs]
        for name in symbols_in(tuple(param.shape for param, _ in graph.carried)) & sizes.keys()
    ]
    batches = [list(map(resized, history.batches[1], shapes)) for shapes in others]
    if batches and all(_starts_afresh(history, batch, lambda: None) for batch in batches):
        graph.metadata["qfuse.restarts"] = True
    # Calling any other method on trial might have effects outside the model.
    names = [name for name in dir(flat.model) if "reset" in name and "param" not in name]
    if resets := [
        name
        for name in names
        if _starts_afresh(history, history.batches[1], functools.partial(_call, flat.model, name))
    ]:
        graph.metadata["qfuse.resets"] = resets
    flat.snapshot.restore()


def _call(model: Any, method: str) -> None:
    getattr(model, method)()


def _starts_afresh(history: History, batch: Tensors, interrupt: Callable[[], None]) -> bool:
    """Whether, after earlier calls and `interrupt`, a stream of such batches is like a first."""
    flat = history.flat
    # A method may need arguments, and a model refuses a size with every kind of exception.
    with contextlib.suppress(Exception):
        flat.snapshot.restore()
        expected = [flat.step(batch) for _ in history.batches]
        history.snapshots[-1].restore()
        interrupt()
        return all(same(flat.step(batch), results) for results in expected)
    return False
