"""Runs a float graph, and gathers what the accuracy methods need to know of its values."""

import contextlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from qfuse.ir import Array, Graph, Node, Value
from qfuse.ops import bind_inputs
from qfuse.ops.interpreter import resolved
from qfuse.quantization import insert_observers
from qfuse.quantization.calibration.moments import Moments
from qfuse.quantization.calibration.observers import Observer
from qfuse.quantization.calibration.rows import Rows
from qfuse.quantization.calibration.sample import Piece
from qfuse.runtime.executor import Executor

# A value, or a layer that stands for its result before the residual is added.
Key: TypeAlias = Value | Node

# Each layer's moments come from about so many rows of its input.
ROWS = 4096


class Statistics:
    """`axes` names what to observe, each with the axis of its channels if they matter."""

    def __init__(
        self,
        graph: Graph,
        axes: Mapping[Key, int | None],
        threads: int | None,
        moments: Mapping[Node, Moments] | None = None,
    ) -> None:
        self.observers = {key: Observer(axis) for key, axis in axes.items()}
        self.moments = dict(moments or {})
        self._readers: dict[Key, list[Node]] = defaultdict(list)
        for node in self.moments:
            self._readers[node.operands[0]].append(node)
        self._keys = list(dict.fromkeys([*axes, *self._readers]))
        self.graph = insert_observers(graph, {key: site for site, key in enumerate(self._keys)})
        self._executor = Executor(self.graph, threads=threads, observer=self._see)
        self._watching = True
        self._symbols: dict[str, int] = {}
        self._rows = ROWS
        self._random = np.random.default_rng(0)

    def observe(self, arrays: Sequence[Array]) -> list[Array]:
        return self._executor.run(arrays)

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        """The float result, which leaves the statistics as they are."""
        self._watching = False
        try:
            return self._executor.run(arrays)
        finally:
            self._watching = True

    def gather(self, pieces: Sequence[Piece]) -> None:
        """Observes the pieces, and completes the moments."""
        samples = sum(piece.size for piece in pieces)
        for piece in pieces:
            self._symbols = bind_inputs(self.graph, piece.arrays)
            self._rows = -(-ROWS * piece.size // samples)
            self.observe(piece.arrays)
        self.moments = {node: m for node, m in self.moments.items() if m.finish()}

    def _see(self, site: Node, array: Array) -> None:
        if not self._watching:
            return
        key = self._keys[site.attrs["site"]]
        if key in self.observers:
            self.observers[key].update(array)
        for node in self._readers.get(key, ()):
            # A padding that depends on a size known only as the graph runs cannot be resolved.
            with contextlib.suppress(KeyError):
                rows = Rows(node, resolved(node, self._symbols), array.shape)
                if array.size and rows.count:
                    self.moments[node].update(rows.take(array, rows.some(self._rows, self._random)))
