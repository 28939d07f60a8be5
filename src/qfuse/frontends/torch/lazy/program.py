"""A quantized model whose Python still runs, with each calibrated segment on int8 kernels."""

from __future__ import annotations

import copy
import dataclasses
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from torch import nn

from qfuse.errors import QfuseError, warn
from qfuse.frontends.torch.lazy.caller import Caller
from qfuse.frontends.torch.lazy.dispatch import Entry, Library, Visit
from qfuse.frontends.torch.lazy.host import Host
from qfuse.frontends.torch.lazy.saved import Saved
from qfuse.frontends.torch.lazy.tape import Tape
from qfuse.frontends.torch.tensors import check_weights
from qfuse.ir import Graph, Node
from qfuse.ops import Interpreter
from qfuse.passes import journal
from qfuse.quantization.lint import Finding, lint
from qfuse.runtime import Model
from qfuse.runtime.executor import run_fallback
from qfuse.torch_internals import tree_leaves

_WARNING = threading.Lock()


class Graphs(tuple[Graph, ...]):
    """One graph for each segment, and the metadata of the model as a whole."""

    metadata: dict[str, Any]

    def __new__(cls, graphs: Iterable[Graph], metadata: dict[str, Any] | None = None) -> Self:
        self = super().__new__(cls, graphs)
        self.metadata = {} if metadata is None else metadata
        return self

    def walk(self) -> Iterator[Node]:
        return (node for graph in self for node in graph.walk())

    def __str__(self) -> str:
        return "\n\n".join(f"# graph {number}\n{graph}" for number, graph in enumerate(self, 1))


class LazyProgram:
    """`code` is the digest of the code that was calibrated, if that may differ from the host's."""

    def __init__(
        self,
        host: Host,
        entries: Sequence[Entry],
        metadata: dict[str, Any],
        threads: int | None = None,
        code: str | None = None,
    ) -> None:
        self.host, self.threads = host, threads
        self.graphs = Graphs((e.graph for e in entries if e.graph is not None), metadata)
        self.models = {g: Model(g, threads=threads, beside_torch=True) for g in self.graphs}
        self._caller, self._entries = Caller(host), list(entries)
        self._start = host.clone(share_buffers=False)
        self._code = code or host.code_digest()
        self._by_place = self._code == host.code_digest()
        self._native = Library(entries, lambda g: self.models[g].executor.run, self._by_place)
        self._strays: set[str] = set()

    @classmethod
    def restore(cls, saved: Saved, host: Host, threads: int | None) -> LazyProgram:
        """The program that was saved, around a host with the same weights."""
        check_weights(host.weight_digests(), saved.weights)
        host.compiles |= saved.compiles
        return cls(host, saved.entries, saved.metadata, threads, saved.code)

    def saved(self) -> Saved:
        host, metadata = self._start, self.graphs.metadata
        return Saved(
            self._entries, host.weight_digests(), host.state, self._code, host.compiles, metadata
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> LazyProgram:
        metadata = copy.deepcopy(self.graphs.metadata, memo)
        twin = LazyProgram(self.host.clone(), self._entries, metadata, self.threads, self._code)
        twin._start = self._start
        return twin

    def reset(self) -> None:
        """Goes on with a fresh copy of the model as it was handed in."""
        self.host = self._start.clone(share_buffers=False)
        self._caller = Caller(self.host)

    def session(self) -> LazyProgram:
        """A program that shares these weights and graphs, and starts a stream of its own."""
        session = copy.copy(self)
        session.reset()
        return session

    def check_model(self, model: nn.Module) -> None:
        """Raises unless the float model has the weights that were quantized."""
        check_weights(Host(model, self.host.state).weight_digests(), self._start.weight_digests())

    def run(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return self._call(Visit(self._native), args, kwargs)

    def reference(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        library = Library(self._entries, lambda g: Interpreter(g, run_fallback).run, self._by_place)
        # On a copy, since this is no call of the stream.
        aside = copy.copy(self)
        aside._caller = Caller(self.host.clone(share_buffers=False))
        return aside._call(Visit(library), args, kwargs)

    def served(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[tuple[Entry, Tape]]:
        """Runs the model, and gives each tape that a graph computed."""
        served: list[tuple[Entry, Tape]] = []
        self._call(Visit(self._native, served=served), args, kwargs)
        return served

    def _call(self, visit: Visit, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        args, kwargs = self._caller.arguments(args, kwargs)
        for leaf in tree_leaves((args, kwargs)):
            if isinstance(leaf, torch.Tensor) and leaf.isnan().any():
                raise QfuseError("An input holds NaN. Replace or remove it.")
        result = self._caller.call(args, kwargs, visit).result
        if visit.strays:
            with _WARNING:
                fresh = [name for name in visit.strays if name not in self._strays]
                self._strays.update(fresh)
            if fresh:
                warn(
                    f"The segment at {', '.join(fresh)} runs in float. {visit.strays[fresh[0]]}. "
                    "To quantize it, calibrate on batches like this one too."
                )
        return result

    def lint(self) -> list[Finding]:
        """The graphs' findings, and one for each path that calls have met since calibration."""
        findings = [finding for graph in self.graphs for finding in lint(graph)]
        for graph in self.graphs[:1]:
            since = dataclasses.replace(graph, metadata={})
            for name in sorted(self._strays):
                journal.record_uncalibrated(since, name)
            findings += lint(since)
        return list(dict.fromkeys(findings))
