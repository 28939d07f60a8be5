"""Runs a graph on many inputs side by side, stopping before any node, which may then change."""

from collections.abc import Sequence

import numpy as np

from qfuse.ir import Array, Block, Graph, Node, Value
from qfuse.ops.interpreter import Symbols
from qfuse.runtime.executor import Executor
from qfuse.spill import Spill, forget_spilled

LAYERS = 4


class Lockstep:
    """`known` has, for each set of inputs, the values that are made and will still be read.

    If it `spills`, the large ones among them are in a temporary file, and it packs the weights of
    only so many `LAYERS` at once.
    """

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[Sequence[Array]],
        threads: int | None,
        spills: bool = False,
    ) -> None:
        self._params, self._body, self._threads = graph.body.params, graph.body, threads
        self._keep = Spill().keep if spills else np.asarray
        self._done, self._spills = 0, spills
        self.known = [dict(zip(self._params, arrays, strict=True)) for arrays in inputs]
        # Some sizes come from the data, and later nodes may name them.
        self._symbols: list[Symbols] = [{} for _ in inputs]

    def run_up_to(self, node: Node, *, inclusive: bool = False) -> None:
        every = self._body.nodes
        stop = every.index(node) + inclusive
        layers = [index for index in range(self._done, stop) if every[index].operator.is_layer]
        for pause in layers[LAYERS::LAYERS] if self._spills else ():
            self._run(every[pause], pause)
        self._run(node, stop)

    def _run(self, node: Node, stop: int) -> None:
        every = self._body.nodes
        nodes, self._done = every[self._done : stop], stop
        if not nodes:
            return
        later = {value for other in every[stop:] for value in other.operands}
        later.update((*node.operands, *node.outputs, *self._body.results))
        # The graph's own parameters come along, since they bind its sizes.
        read = [value for other in nodes for value in other.operands if value in self.known[0]]
        params = list(dict.fromkeys([*self._params, *read]))
        results = [value for other in nodes for value in other.outputs if value in later]
        executor = Executor(_subgraph(params, nodes, results), threads=self._threads)
        for known, symbols in zip(self.known, self._symbols, strict=True):
            arrays = map(self._keep, executor.run_with([known[v] for v in params], symbols))
            known.update(zip(results, arrays, strict=True))
            forget_spilled()
            for value in known.keys() - later - set(self._params):
                del known[value]


def _subgraph(params: Sequence[Value], nodes: Sequence[Node], results: Sequence[Value]) -> Graph:
    borrowed = Block(params, nodes, results)
    copy = borrowed.copy()
    borrowed.end.detach()
    return Graph.of(copy)
