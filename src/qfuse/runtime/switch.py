"""A model that is one `if` on a setting among its inputs, such as a sample rate.

Each branch then runs as a whole graph of its own, which spares a call the interpreter.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from qfuse.ir import Array, Block, Graph, Signature
from qfuse.ir.sizes import count, symbols_in
from qfuse.ops import Interpreter, bind_inputs, compute

_KEPT_SETTINGS = 64


def is_switch(graph: Graph) -> bool:
    """Whether the `if` reads every input but the settings, and gives every result."""
    body = graph.body
    if graph.state or not body.nodes or body.nodes[-1].op != "if":
        return False
    *tests, branch = body.nodes
    operands = branch.operands[1:]
    settings = [param for param in body.params if param not in operands]
    known = {*settings, *(node.output for node in tests if node.outputs)}
    bare = [size for value in operands for size in value.shape]
    return (
        body.results == list(branch.outputs)
        and all(value in body.params for value in operands)
        and branch.operands[0] in known
        and all(count(value.shape) == 1 and not value.is_float for value in known)
        and all(node.operator.exact and not symbols_in((*node.attrs.values(),)) for node in tests)
        and all(v in known or v.data is not None for node in tests for v in node.operands)
        and [size for param in branch.blocks[0].params for size in param.shape] == bare
    )


class Switch:
    def __init__(self, graph: Graph, executor: Callable[[Graph], Interpreter]) -> None:
        self._graph = graph
        *self._tests, self._if = graph.body.nodes
        params, operands = graph.body.params, self._if.operands[1:]
        self._reads = [params.index(value) for value in operands]
        self._settings = [index for index, param in enumerate(params) if param not in operands]
        self._branches = [executor(self._alone(block)) for block in self._if.blocks]
        self._taken: dict[Hashable, Interpreter] = {}

    def _alone(self, block: Block) -> Graph:
        signature = Signature.plain([param.name for param in block.params], len(block.results))
        return replace(self._graph, body=block, signature=signature)

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        key = tuple([(x.dtype, x.shape, x.tobytes()) for x in (arrays[i] for i in self._settings)])
        if (branch := self._taken.get(key)) is None:
            branch = self._choose(arrays)
            if len(self._taken) < _KEPT_SETTINGS:
                self._taken[key] = branch
        return branch.run([arrays[index] for index in self._reads])

    def _choose(self, arrays: Sequence[Array]) -> Interpreter:
        bind_inputs(self._graph, arrays)
        known = dict(zip(self._graph.body.params, arrays, strict=True))
        for node in self._tests:
            given = [value and known.get(value, value.data) for value in node.inputs]
            known.update(zip(node.outputs, compute(node, given), strict=True))
        return self._branches[0 if known[self._if.operands[0]].item() else 1]
