"""Captures the other sides of the branches that a model's Python takes on its inputs' sizes.

One trace follows one side, and guards against the rest. So the model is traced again at sizes
that break those guards, and the graphs are merged. A guard is given up only where the merged
graph has been seen to agree with the float model.
"""

import contextlib
import dataclasses
import functools
import itertools
import random
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from qfuse.errors import QfuseError
from qfuse.frontends.torch.errors import NotExportable
from qfuse.frontends.torch.export.comparing import Prober, Sizes, Tensors
from qfuse.frontends.torch.export.exporting import FlatModel
from qfuse.frontends.torch.symbols import Symbols, Unbound
from qfuse.ir import Dim, Graph, Guard
from qfuse.ir.sizes import call, count, holds, symbols_in
from qfuse.ops.merging import Choice, merge

_MOST_TRACES = 5
# How many sizes are tried at which several branches go the other way at once.
_MIXED_PROBES = 6
# A probe may have this many times the example's elements, or at least the second number.
_GROWTH, _ELEMENTS = 16, 2**20


@dataclass(frozen=True)
class Trace:
    """`branches` are the conditions on sizes that the model's own Python tested, all true here."""

    graph: Graph
    branches: tuple[Dim, ...]
    tensors: Tensors


@contextlib.contextmanager
def recording_branches(flat: FlatModel) -> Iterator[list[Dim]]:
    """Collects the branches of the trace inside."""
    found: list[Dim] = []
    with contextlib.ExitStack() as hooks, contextlib.ExitStack() as watch:

        def enter(module: Any, tensors: Tensors) -> None:
            if torch.compiler.is_exporting():
                watch.enter_context(_watching(list(zip(flat.names, tensors, strict=False)), found))

        hooks.enter_context(flat.register_forward_pre_hook(enter))
        hooks.enter_context(flat.register_forward_hook(lambda *_: watch.close(), always_call=True))
        yield found


@contextlib.contextmanager
def _watching(inputs: Sequence[tuple[str, torch.Tensor]], found: list[Dim]) -> Iterator[None]:
    free: list[Any] = [
        n for _, tensor in inputs for n in tensor.shape if isinstance(n, torch.SymInt)
    ]
    if not free:
        yield
        return
    environment = free[0].node.shape_env
    with _OperatorGuards(environment.guards) as mode:
        yield
    own = [g.expr for index, g in enumerate(environment.guards) if index not in mode.positions]
    symbols = Symbols()
    with contextlib.suppress(Unbound, QfuseError):
        symbols.declare(inputs)
        for condition in map(environment.replace, own):
            if condition.free_symbols:
                found.append(symbols.dim(environment.create_symboolnode(condition)))


class _OperatorGuards(TorchFunctionMode):
    """Notes which guards are older, or come from inside an operator."""

    def __init__(self, guards: list[Any]) -> None:
        self.guards, self.positions = guards, set(range(len(guards)))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        before = len(self.guards)
        result = func(*args, **(kwargs or {}))
        self.positions.update(range(before, len(self.guards)))
        return result


def with_other_branches(first: Trace, flat: FlatModel, trace: Callable[[Tensors], Trace]) -> Graph:
    """The first trace's graph, extended to the other sizes that the float model takes."""
    if not first.branches or first.graph.state:
        return first.graph
    return _Explorer(first, Prober(flat, first.graph, first.tensors), trace).explore()


class _Explorer:
    def __init__(self, first: Trace, prober: Prober, trace: Callable[[Tensors], Trace]) -> None:
        self.prober, self.trace = prober, trace
        self.graph = dataclasses.replace(first.graph, guards=())
        # For each trace, the sizes that it was made at, and its guards.
        self.regions: list[tuple[Sizes, tuple[Guard, ...]]] = [(prober.sizes, first.graph.guards)]
        self.branches = dict.fromkeys(first.branches)
        self.most_elements = max(_GROWTH * prober.elements(prober.sizes), _ELEMENTS)

    def explore(self) -> Graph:
        for _ in range(_MOST_TRACES - 1):
            wrong = self._wrong_sizes()
            if not any(map(self._add_trace, itertools.islice(wrong, 2))):
                break
        return dataclasses.replace(self.graph, guards=self._final_guards())

    def _wrong_sizes(self) -> Iterator[Sizes]:
        """Where the float model runs and the graph fails it, or may: with one trace, anywhere."""
        for sizes in self._probes():
            if self.prober.float_takes(sizes) and (
                len(self.regions) == 1 or not self.prober.agrees(self.graph, sizes)
            ):
                yield sizes

    def _add_trace(self, sizes: Sizes) -> bool:
        try:
            other = self.trace(self.prober.tensors(sizes))
            fixed = self._fixed_sizes(other.graph)
            guards = (*other.graph.guards, *fixed)
            tested = [*other.branches, *(guard.condition for guard in fixed)]
            ours = [sample for region in self.regions for sample in _samples(*region)]
            deciding = [c for c in tested if not all(holds(c, sample) for sample in ours)]
            choice = Choice(count(dict.fromkeys(deciding)), (ours, _samples(sizes, guards)))
            merged = merge(self.graph, other.graph, choice) if deciding else None
        except (NotExportable, QfuseError):
            return False
        origins = [*(origin for origin, _ in self.regions), sizes]
        if merged is None or not all(self.prober.agrees(merged, origin) for origin in origins):
            return False
        self.graph = merged
        self.regions.append((sizes, guards))
        self.branches |= dict.fromkeys(tested)
        return True

    def _fixed_sizes(self, other: Graph) -> list[Guard]:
        """Guards for the sizes that are free in the first trace, but not in the other."""
        pairs = zip(self.graph.body.params, other.body.params, strict=True)
        return [
            Guard(call("eq", ours, theirs), f"{ours} == {theirs}")
            for a, b in pairs
            for ours, theirs in zip(a.shape, b.shape, strict=True)
            if isinstance(theirs, int) and ours != theirs
        ]

    def _guards(self) -> list[Guard]:
        return list({g.condition: g for _, guards in self.regions for g in guards}.values())

    def _probes(self) -> list[Sizes]:
        """Sizes that no trace is for. Those come first at which most branches go another way.

        Near each trace, one breaks each branch, and each guard that not all the traces have.
        """
        known = [guard.condition for guard in self._guards()]
        common = set(known).intersection(*({g.condition for g in r[1]} for r in self.regions))
        doubtful = [*self.branches, *(condition for condition in known if condition not in common)]
        # What the operators of several traces demand does not come from a branch.
        settled = common - set(doubtful) if len(self.regions) > 1 else ()
        names, found = sorted(symbols_in(tuple(self.branches))), []
        for origin in (_shrunk(sizes, [*known, *self.branches]) for sizes, _ in self.regions):
            found += [sizes for c in doubtful for sizes in _breaking(c, origin)]
            spatial = [name for name in names if origin[name] > 2]
            offsets = random.Random(0)
            found.append({**origin, **{name: origin[name] - 1 for name in spatial}})
            found += [
                {**origin, **{name: origin[name] + offsets.randrange(32) for name in spatial}}
                for _ in range(_MIXED_PROBES)
            ]
        distinct = {
            tuple(holds(condition, sizes) for condition in doubtful): sizes
            for sizes in reversed(found)
            if self.prober.elements(sizes) <= self.most_elements
            and not any(_all_hold(guards, sizes) for _, guards in self.regions)
            and all(holds(condition, sizes) for condition in settled)
        }
        return sorted(
            distinct.values(),
            key=lambda s: (
                1 in s.values(),
                sum(holds(c, s) for c in self.branches),
                self.prober.elements(s),
            ),
        )

    def _final_guards(self) -> tuple[Guard, ...]:
        """Those that hold wherever the graph is right, if they also refuse where it is wrong."""
        if len(self.regions) == 1:
            return self.regions[0][1]
        right = [origin for origin, _ in self.regions]
        wrong: list[Sizes] = []
        for sizes in filter(self.prober.float_takes, self._probes()):
            (right if self.prober.agrees(self.graph, sizes) else wrong).append(sizes)
        kept = tuple(g for g in self._guards() if all(holds(g.condition, s) for s in right))
        if not any(_all_hold(kept, sizes) for sizes in wrong):
            return kept
        sides = [[g for g in guards if g not in kept] for _, guards in self.regions]
        condition = sum(count(guard.condition for guard in side) for side in sides)
        text = " or ".join(f"({' and '.join(guard.text for guard in side)})" for side in sides)
        return (*kept, Guard(condition, text))


def _all_hold(guards: Sequence[Guard], sizes: Sizes) -> bool:
    return all(holds(guard.condition, sizes) for guard in guards)


@functools.cache
def _around(size: int, marks: tuple[int, ...] = ()) -> list[int]:
    """Other sizes, the nearest first: all that are close, and some that are far or near a mark."""
    far = (size * 2**power for power in range(1, 13))
    others = {*range(size - 64, size + 65), *far, *(m + d for m in marks for d in range(-1, 3))}
    return sorted((n for n in others if 0 < n != size), key=lambda n: (n < 2, abs(n - size), -n))


def _breaking(condition: Dim, origin: Sizes) -> Iterator[Sizes]:
    """For each of its symbols, the nearest sizes at which a true condition is false."""
    marks = tuple(map(int, re.findall(r"\b\d+", str(condition))))
    for name in sorted(symbols_in(condition)) if holds(condition, origin) else ():
        changed = ({**origin, name: size} for size in _around(origin[name], marks))
        yield from itertools.islice((s for s in changed if not holds(condition, s)), 1)


def _samples(origin: Sizes, guards: Sequence[Guard]) -> list[Sizes]:
    """Some sizes that the guards allow, each differing from the origin in one symbol."""
    samples = [origin]
    for name, size in origin.items():
        own = [guard for guard in guards if name in symbols_in(guard.condition)]
        changed = ({**origin, name: other} for other in _around(size))
        allowed = [sizes for sizes in changed if _all_hold(own, sizes)]
        samples += allowed[:8] + allowed[8:][-4:]
    return samples


def _shrunk(sizes: Sizes, conditions: Sequence[Dim]) -> Sizes:
    """Smaller sizes for which each condition comes out the same, to make the probes cheap."""
    outcome = [holds(condition, sizes) for condition in conditions]
    for name, size in sizes.items():
        smaller = range(2, min(size, 4)) if name == "batch" else range(64 + size % 64, size, 64)
        tried = ({**sizes, name: other} for other in smaller)
        sizes = next((s for s in tried if [holds(c, s) for c in conditions] == outcome), sizes)
    return sizes
