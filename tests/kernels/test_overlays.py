"""Linear layers that write only the rows that a `where` takes of them."""

import pytest
from support.random_cases import cases

from qfuse.runtime.executor import Executor


def experts(c, rows, depth, columns, kind):
    """Each result of a chain of three. The second has no row."""
    x, scales = c.tensor((rows, depth), kind="eighths"), ()
    if kind != "eighths":
        x, *scales = c("quantize_rows", x) if c.chance() else [c("quantize", x, quant=c.q())]
    results = [c.given(c.elements(c.pick((), (rows, columns)), "float32"))]
    for share in (0.5, 0, 0.3):
        chosen = c.given(c.rng.random((rows, 1)) < share)
        y = c("linear", x, c.weights((columns, depth), kind), None, None, None, *scales)
        results.append(c("where", y, results[-1], chosen))
    return results[1:]


@pytest.mark.parametrize("kind", ["bell", "full", "eighths"])
def test_a_chain_of_experts(check, kind):
    for c in cases(6):
        shape = c.pick((c.between(1, 11), 260, 512 + c.edge()), (c.edge(), c.edge(), c.edge()))
        first, _, last = experts(c, *shape, kind)
        # A result that is read again must not be written over.
        check(c, *c.pick([last], [first, last]))


def test_experts_share_one_buffer_and_need_no_other_step():
    (c,) = cases(1)
    graph = c.graph(experts(c, 9, 8, 8, "eighths")[-1:])
    steps = [step.kernel for step in Executor(graph).profile(c.arrays) if step.op != "expand"]
    assert steps[-4:] == ["copy", *["gemm f32"] * 3]
