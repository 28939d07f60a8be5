import numpy as np
import pytest
from support import specimens

from qfuse import ops
from qfuse.ir import Const, Graph, Op, Rule, matches, rewrite

SILU = Rule("silu", Op("mul", "x", Op("sigmoid", "x")), lambda m: ops.build("silu", m["x"]).output)


def graph_of(draw):
    sketch = specimens.Sketch(np.random.default_rng(0), codes=False)
    return Graph.of(sketch.block(draw(sketch, sketch.input(4), sketch.input(4))))


def rewritten(graph, *rules):
    """The operators that are left, and the refusals. The result must not have changed."""
    inputs = specimens.example(graph)
    expected = ops.Interpreter(graph).run(inputs)
    refusals = rewrite(graph.body, rules)
    ops.verify(graph)
    np.testing.assert_allclose(ops.Interpreter(graph).run(inputs), expected, rtol=1e-6)
    return [node.op for node in graph.walk()], [refusal.reason for refusal in refusals]


@pytest.mark.parametrize("order", [1, -1])
def test_a_commutative_operator_matches_either_way_round(order):
    graph = graph_of(lambda s, x, y: [s("mul", *[x, s("sigmoid", x)][::order])])
    assert rewritten(graph, SILU) == (["silu"], [])
    assert [source.op for source in graph.body.nodes[0].sources] == ["sigmoid", "mul"]


def test_a_repeated_name_needs_the_same_value():
    graph = graph_of(lambda s, x, y: [s("mul", y, s("sigmoid", x))])
    assert rewritten(graph, SILU) == (["sigmoid", "mul"], [])


@pytest.mark.parametrize(
    ("use", "reason"),
    [(lambda s, gate: gate, "also returned"), (lambda s, gate: s("exp", gate), "also read by")],
)
def test_an_inner_value_with_another_user_refuses_the_match(use, reason):
    graph = graph_of(lambda s, x, y: [s("mul", x, gate := s("sigmoid", x)), use(s, gate)])
    left, (refusal,) = rewritten(graph, SILU)
    assert left[:2] == ["sigmoid", "mul"]
    assert reason in refusal


def test_a_shared_rule_leaves_the_inner_node_to_its_other_users():
    graph = graph_of(lambda s, x, y: [s("mul", x, gate := s("sigmoid", x)), gate])
    shared = Rule("silu", SILU.pattern, SILU.replace, shared=True)
    assert rewritten(graph, shared) == (["sigmoid", "silu"], [])


def test_a_condition_gives_its_reason():
    graph = graph_of(lambda s, x, y: [s("mul", x, s("sigmoid", x))])
    fussy = Rule("silu", SILU.pattern, SILU.replace, lambda match: "too small")
    assert rewritten(graph, fussy) == (["sigmoid", "mul"], ["too small"])


def test_the_longer_pattern_wins():
    graph = graph_of(lambda s, x, y: [s("mul", x, s("sigmoid", x))])
    wrong = Rule("short", Op("mul", "a", "b"), lambda match: match["a"])
    assert rewritten(graph, wrong, SILU) == (["silu"], [])


def test_rules_apply_until_none_fits():
    graph = graph_of(lambda s, x, y: [s("abs", s("abs", s("abs", s("abs", x))))])
    twice = Rule("twice", Op("abs", Op("abs", "x")), lambda m: ops.build("abs", m["x"]).output)
    assert rewritten(graph, twice) == (["abs"], [])


def test_rules_reach_into_blocks():
    graph = specimens.build("branch_float")
    never = Rule("never", Op("conv"), None, lambda match: "seen")
    assert len(rewrite(graph.body, [never])) == 3


def test_a_match_tells_which_side_the_constant_was_on():
    graph = graph_of(lambda s, x, y: [s("add", s.floats(4), x), s("add", x, y)])
    pattern, (first, second) = Op("add", "x", Const("c"), name="add"), graph.body.nodes
    (match,) = matches(pattern, graph.body, first)
    assert match.swapped("add")
    assert match["c"] is first.inputs[0]
    assert not list(matches(pattern, graph.body, second))
