"""Finds the graph for each tape of a call, and runs it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import torch

from qfuse.errors import QfuseError
from qfuse.frontends.torch.lazy.tape import Result, Tape
from qfuse.frontends.torch.lazy.template import Template
from qfuse.ir import Array, Graph

Compute: TypeAlias = Callable[[Sequence[Array]], list[Array]]


class Entry(NamedTuple):
    """A calibrated segment. Without a graph, it is known to run in PyTorch."""

    template: Template
    graph: Graph | None


class Library:
    """`by_place` is off if the model's code differs from that which was calibrated."""

    def __init__(
        self, entries: Sequence[Entry], engine: Callable[[Graph], Compute], by_place: bool
    ) -> None:
        self.computes = {entry.graph: engine(entry.graph) for entry in entries if entry.graph}
        self.by_place = by_place
        self.by_key: dict[str, list[Entry]] = defaultdict(list)
        for entry in entries:
            self.by_key[entry.template.key].append(entry)

    def candidates(self, tape: Tape) -> list[Entry]:
        entries = self.by_key.get(tape.key, [])
        if not self.by_place and len({entry.template.place for entry in entries}) == 1:
            return entries
        found = [entry for entry in entries if entry.template.place == tape.place]
        return found or [entry for entry in entries if entry.template.place == tape.older_place()]


@dataclass
class Visit:
    """Runs the tapes of one call. `strays` tells why some that hold layers ran in float."""

    library: Library
    strays: dict[str, str] = field(default_factory=dict)
    served: list[tuple[Entry, Tape]] | None = None

    def run(self, tape: Tape, wanted: set[Result]) -> Mapping[Result, torch.Tensor]:
        if not tape.is_worth_a_graph:
            return tape.replay(wanted)
        problem = "Calibration never took this path"
        for entry in self.library.candidates(tape):
            template, graph = entry
            if graph is None:
                return tape.replay(wanted)
            problem = "Calibration never took this path with such sizes or numbers"
            if template.differences(tape):
                continue
            try:
                outputs = self.library.computes[graph](template.arrays(tape))
            except QfuseError as error:
                # PyTorch then gives the float model's result, or its error.
                problem = f"Its graph refuses this call ({str(error).rstrip('.')})"
                continue
            if (results := template.results(tape, outputs)) is not None:
                if self.served is not None:
                    self.served.append((entry, tape))
                return results
        if tape.has_layers and wanted:
            self.strays[tape.name] = problem
        return tape.replay(wanted)

    def miss(self, tape: Tape) -> None:
        if tape.has_layers:
            self.strays[tape.name] = "Calibration never took a path that reads this value"
