"""Calibration of a model whose Python runs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import nn

from qfuse.compiler import EARLY_STAGES, NO_CALIBRATION, Compilation, in_batch
from qfuse.errors import QfuseError, warn
from qfuse.frontends.torch.copying import warn_of_training
from qfuse.frontends.torch.isolation import isolated, one_tracer
from qfuse.frontends.torch.lazy.caller import Caller
from qfuse.frontends.torch.lazy.dispatch import Entry
from qfuse.frontends.torch.lazy.host import Host, Run
from qfuse.frontends.torch.lazy.program import Graphs, LazyProgram
from qfuse.frontends.torch.lazy.segments import Catalogue
from qfuse.frontends.torch.lazy.tape import Tape
from qfuse.frontends.torch.lazy.template import Template, capture_tape
from qfuse.ir import Graph, Node, Source
from qfuse.passes import journal
from qfuse.quantization.diagnosis import warn_of_shortcomings
from qfuse.recipe import Recipe
from qfuse.spill import spill
from qfuse.torch_internals import tree_leaves, tree_map

Arguments: TypeAlias = tuple[Sequence[Any], Mapping[str, Any]]


class LazyCompilation:
    """Runs the model in float, and observes each segment on the way.

    `notes` are sentences for the report, and `calls` counts the batches.
    """

    def __init__(
        self, model: nn.Module, example: Arguments, recipe: Recipe, threads: int | None = None
    ) -> None:
        host = Host(model)
        self.recipe = recipe
        self.notes: list[str] = []
        self.calls = 0
        self.caller = Caller(host)
        self._catalogue = Catalogue(host, recipe, threads)
        self._used_weights: set[str] = set()
        self._left_to_torch: dict[tuple[str, str], None] = {}
        names = [*recipe.keep_float, *(rule.name for rule in recipe.rules if rule.name)]
        Recipe(keep_float=names).check_matches(_stand_ins(host))
        if any(module.training for module in model.modules()):
            warn_of_training()
        with one_tracer():
            self._catalogue_all(host.rehearse(*example), example)
        # The quantized model starts from the state that the user's has, not from calibration's.
        self._pristine = host.clone(share_buffers=False)

    @property
    def compilations(self) -> list[Compilation]:
        """One for each segment that holds layers."""
        return [s.compilation for s in self._catalogue.segments if s.compilation is not None]

    @property
    def graph(self) -> Graphs:
        """The fused graphs with their `observe` nodes."""
        return Graphs(compilation.calibrator.graph for compilation in self.compilations)

    def observe(self, call: Arguments) -> Any:
        """The float result."""
        with one_tracer():
            batch, self.calls = self.calls, self.calls + 1
            with in_batch(batch):
                run = self.caller.call(*call)
                self._catalogue_all(run, call, observe=True)
        return run.result

    def reset(self) -> None:
        """Goes on with a fresh copy of the model as it was handed in."""
        used, host = self.caller.host, self._pristine.clone(share_buffers=False)
        host.learn_state(used.state)
        host.compiles = used.compiles
        self.caller.host = self._catalogue.host = host

    def _catalogue_all(self, run: Run, call: Arguments, *, observe: bool = False) -> None:
        wider = _wider_tapes(self.caller.host, call, run)
        for tape in run.tapes:
            if self.caller.host.state.isdisjoint(tape.weights):
                segment = self._catalogue.find(tape, wider)
                if segment is not None and observe:
                    segment.observe(tape)
                    self._used_weights.update(tape.weights)
        if observe:
            self._left_to_torch.update(dict.fromkeys(run.left_to_torch))

    def convert(self, threads: int | None = None) -> tuple[LazyProgram, dict[str, Graphs]]:
        """The quantized model, and its graphs at the stages before lowering."""
        if not self.calls:
            raise QfuseError(NO_CALIBRATION)
        host = self.caller.host
        seen = [segment for segment in self._catalogue.segments if segment.seen]
        nodes = [node for segment in seen if segment.captured for node in segment.captured.walk()]
        self.recipe.check_matches([*nodes, *_stand_ins(host)])
        stages = [segment.convert(self.calls) if segment.captured else {} for segment in seen]
        entries = [Entry(s.template, g.get("lowered")) for s, g in zip(seen, stages, strict=True)]
        graphs = [entry.graph for entry in entries if entry.graph is not None]
        problems = [
            f"The segment at {s.example.name} runs in PyTorch, in float: {s.problem}"
            for s in seen
            if s.problem and s.example.has_layers
        ]
        for problem in dict.fromkeys(problems):
            warn(problem)
        warn_of_shortcomings(graphs)
        for layer in self._unreached() if graphs else ():
            journal.record_uncalibrated(graphs[0], layer)
        metadata = {
            "qfuse.recipe": self.recipe.to_dict(),
            "qfuse.notes": [*self._notes(len(graphs)), *problems, *self.notes],
        }
        kept = spill(graph[stage] for graph in stages if graph for stage in EARLY_STAGES)
        earlier = {
            stage: Graphs(kept[graph[stage]] for graph in stages if graph) for stage in EARLY_STAGES
        }
        self._pristine.learn_state(host.state)
        fresh = self._pristine.clone()
        fresh.compiles = host.compiles
        return LazyProgram(fresh, entries, metadata, threads), earlier

    def _unreached(self) -> Iterator[str]:
        """The layers whose weights no segment has read."""
        host = self.caller.host
        used = {id(host.tensors[name]) for name in self._used_weights}
        ran = {module for _, module in self._left_to_torch}
        for name, module in host.modules.items():
            weights = {id(weight) for weight in module.parameters(False) if weight.dim() > 1}
            scripted = isinstance(module, torch.jit.ScriptModule)
            if weights and used.isdisjoint(weights) and name not in ran and not scripted:
                yield name or "the model"

    def _notes(self, graphs: int) -> Iterator[str]:
        yield (
            f"The model's Python runs, around {graphs} graphs. The multiply-adds count each graph "
            "once, however often a call runs it."
        )
        modules = self.caller.host.modules
        calls = [f"{op} in {where}" if where else op for op, where in self._left_to_torch]
        calls += [
            f"the TorchScript module {name}"
            for name, module in modules.items()
            if isinstance(module, torch.jit.ScriptModule)
            and not isinstance(modules[name.rpartition(".")[0]], torch.jit.ScriptModule)
        ]
        if calls:
            yield f"Between the graphs, PyTorch runs these in float: {', '.join(calls)}."


def traced_graphs(model: nn.Module, call: Arguments) -> Iterator[Graph]:
    """The layers that this one call runs, whatever its Python decides on the way."""
    seen = set()
    for tape in Caller(Host(model)).call(*call).tapes:
        if tape.has_layers and tape.read and tape.key not in seen:
            seen.add(tape.key)
            yield capture_tape(tape, Template.fixed(tape), free=False)


def _stand_ins(host: Host) -> list[Node]:
    """A node for each module, since a rule may name one on a branch that has not run yet."""
    return [Node("", (), (), sources=[Source("", name)]) for name in host.modules]


def _wider_tapes(host: Host, call: Arguments, run: Run) -> Callable[[Tape], Tape | None]:
    """Finds a tape's like in a call on twice the batch: steered down the same path, or not."""

    @functools.cache
    def tapes(steered: bool) -> Sequence[Tape]:
        try:
            with isolated():
                return host.rehearse(*_doubled(call), run.answers if steered else ()).tapes
        except Exception:
            # The model takes no such batch.
            return ()

    def wider(tape: Tape) -> Tape | None:
        candidates = (other for steered in (True, False) for other in tapes(steered))
        return next((t for t in candidates if (t.key, t.place) == (tape.key, tape.place)), None)

    return wider


def _doubled(call: Arguments) -> Arguments:
    args, kwargs = call
    arguments = [*args, *kwargs.values()]
    if isinstance(arguments[0], list) and len(arguments[0]) == 1:
        # A batch as a list of images.
        arguments[0] = arguments[0] * 2
    else:
        tensors = [leaf for leaf in tree_leaves(arguments) if torch.is_tensor(leaf) and leaf.dim()]
        arguments = tree_map(functools.partial(_twice, tensors[0].shape[:1]), arguments)
    named = dict(zip(kwargs, arguments[len(args) :], strict=True))
    return arguments[: len(args)], named


def _twice(batch: torch.Size, item: Any) -> Any:
    is_batched = isinstance(item, torch.Tensor) and item.shape[:1] == batch
    return torch.cat([item, item]) if is_batched else item
