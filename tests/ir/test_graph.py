import copy

import numpy as np
import pytest
from support import specimens

from qfuse import ops
from qfuse.ir import (
    Block,
    Graph,
    Guard,
    InvalidGraph,
    Node,
    QuantParams,
    Source,
    Value,
    constant,
    symbol,
)
from qfuse.ir.sizes import call


def chain():
    """`tanh(x) + tanh(x)`, with one `tanh`."""
    x = Value("float32", (symbol("n"), 3), name="x")
    tanh = ops.build("tanh", x, sources=[Source("tanh", "act")])
    add = ops.build("add", tanh.output, tanh.output)
    return Graph.of(Block([x], [tanh, add], [add.output])), x, tanh, add


def test_values_know_each_use():
    graph, x, tanh, add = chain()
    assert tanh.output.users == [add, add]
    add.inputs = [x, tanh.output]
    assert (x.users, tanh.output.users) == ([tanh, add], [add])
    assert add.output.users == [graph.body.end]
    ops.verify(graph)


def test_a_node_slips_in_after_a_value():
    graph, _, tanh, add = chain()
    exp = ops.build("exp", tanh.output)
    graph.body.insert_after(tanh.output, exp)
    tanh.output.replace_with(exp.output)
    assert graph.body.nodes == [tanh, exp, add]
    assert (exp.inputs, add.inputs) == ((tanh.output,), (exp.output, exp.output))
    ops.verify(graph)


def test_pruning_removes_dead_chains_and_keeps_effects():
    graph, x, _, _ = chain()
    effect = Node("bind", [constant(np.int64(1))], [], {"symbol": "u"})
    graph.body.insert_before(graph.body.end, effect)
    graph.body.results = [x]
    graph.body.prune()
    assert graph.body.nodes == [effect]
    assert x.users == [graph.body.end]


def test_a_copy_shares_arrays_and_nothing_else():
    graph, value_map = specimens.build("branch_int8"), {}
    before, twin = str(graph), graph.copy(value_map)
    assert str(twin) == before
    assert all(new is not old and new.data is old.data for old, new in value_map.items())
    twin.body.results = twin.body.params
    twin.body.prune()
    ops.verify(graph)
    assert str(graph) == before


def test_a_long_graph_can_be_deep_copied():
    nodes = [ops.build("abs", x := Value("float32", (1,)))]
    for _ in range(3000):
        nodes.append(ops.build("abs", nodes[-1].output))
    assert len(copy.deepcopy(Graph.of(Block([x], nodes, [nodes[-1].output]))).body.nodes) == 3001


def test_walking_reaches_nested_nodes_in_order():
    order = [node.op for node in specimens.build("loop_float").walk()]
    assert order == ["while", "lt", "linear", "add"]


def test_the_text_form():
    graph, _, _, add = chain()
    add.output.dtype, add.output.quant = "uint8", QuantParams(0.5, 3)
    graph.guards = (Guard(call("le", symbol("n"), 8), "n <= 8"),)
    assert str(graph).splitlines() == [
        "graph(%0: float32[n, 3]):",
        "  %1: float32[n, 3] = tanh(%0, parameter=1.0)  # act tanh",
        "  %2: uint8[n, 3]{0.5, 3} = add(%1, %1, weights=(1, 1), parameter=1.0)",
        "  return %2",
        "guard n <= 8",
    ]


FAULTS = {
    "before its block defines": lambda graph, x, tanh, add: graph.body.nodes.reverse(),
    "exactly once": lambda graph, x, tanh, add: graph.body.params.append(x),
    "does not list its user": lambda graph, x, tanh, add: x.users.clear(),
    "lists a user": lambda graph, x, tanh, add: ops.build("exp", x),
    "cannot have QuantParams": lambda graph, x, tanh, add: setattr(x, "quant", QuantParams(1, 0)),
    "unknown": lambda graph, x, tanh, add: setattr(tanh, "op", "cotangent"),
    "other attributes": lambda graph, x, tanh, add: tanh.attrs.clear(),
    "number of operands": lambda graph, x, tanh, add: setattr(tanh, "inputs", [x, x]),
    "b is missing": lambda graph, x, tanh, add: setattr(add, "inputs", [x, None]),
    "output has shape": lambda graph, x, tanh, add: setattr(add.output, "shape", (1, 4)),
    "output is int64": lambda graph, x, tanh, add: setattr(add.output, "dtype", "int64"),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_the_verifier_names_each_fault(cause):
    parts = chain()
    FAULTS[cause](*parts)
    with pytest.raises(InvalidGraph, match=cause):
        ops.verify(parts[0])


def test_a_block_cannot_read_a_value_outside_it():
    graph = specimens.build("loop_float")
    linear = graph.body.nodes[0].blocks[1].nodes[0]
    linear.inputs = [graph.body.params[0], *linear.inputs[1:]]
    with pytest.raises(InvalidGraph, match="in its block"):
        ops.verify(graph)
