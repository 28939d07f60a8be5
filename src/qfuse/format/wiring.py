"""Checks that a graph's symbols and signature refer to things that exist."""

from collections.abc import Iterable

from qfuse.format.rules import Damaged, brief, check
from qfuse.ir import Block, Graph, Size, Value
from qfuse.ir.signature import leaves_in
from qfuse.ir.sizes import symbols_in


def check_symbols(graph: Graph) -> None:
    """Every symbol has a value by the time that a size needs it."""
    known = _bound_by(graph.body.params)
    _require(tuple(param.shape for param in graph.body.params), known)
    _require(tuple(guard.condition for guard in graph.guards), known)
    _check_block(graph.body, set())


def _check_block(block: Block, known: set[str]) -> None:
    own = _bound_by(block.params) - known
    known |= own
    for node in block.nodes:
        _require(tuple(node.attrs.values()), known)
        for inner in node.blocks:
            _check_block(inner, known)
        if node.operator.is_control:
            fresh = {node.attrs["symbol"]} if node.op == "bind" else _bound_by(node.outputs)
            own |= fresh - known
            known |= fresh
    known -= own


def _bound_by(values: Iterable[Value]) -> set[str]:
    return {n.symbol for value in values for n in value.shape if isinstance(n, Size) and n.symbol}


def _require(sizes: tuple[object, ...], known: set[str]) -> None:
    if missing := symbols_in(sizes) - known:
        raise Damaged(f"nothing gives the size {brief(min(missing))} a value")


def check_state(graph: Graph) -> None:
    """Each slot has a parameter that its initial value and its result both fit."""
    fewest = min(len(graph.body.params), len(graph.body.results))
    check(len(graph.state) <= fewest, "there are more state slots than inputs or outputs")
    decided = _bound_by(graph.inputs)
    for slot, (param, result) in zip(graph.state, graph.carried, strict=True):
        types = {(item.dtype, item.rank, item.quant) for item in (param, result)}
        fits = types == {(slot.initial.dtype.name, slot.initial.ndim, None)} and all(
            given in (1, size) or not symbols_in(size) <= decided
            for size, given in zip(param.shape, slot.initial.shape, strict=True)
        )
        check(fits, f"the state {brief(slot.name)} does not fit its parameter and result")


def check_signature(graph: Graph) -> None:
    parameters, results = graph.signature.parameters, graph.outputs
    check(len({p.name for p in parameters}) == len(parameters), "two parameters have one name")
    given = {leaf.index for parameter in parameters for leaf in leaves_in(parameter.tree)}
    check(given == set(range(len(graph.inputs))), "the parameters do not fit the inputs")
    for leaf in leaves_in(graph.signature.result):
        check(0 <= leaf.index < len(results), "the result names an output that does not exist")
        check(not leaf.scalar or set(results[leaf.index].shape) <= {1}, "a scalar is a tensor")
