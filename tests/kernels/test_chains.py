"""Chains give the bits of their steps run one by one, however they are cut."""

from unittest import mock

import numpy as np
import pytest
from support.random_cases import Case, cases
from support.specimens import RELU, H, N, W
from support.strict_plans import strict_executor

from qfuse.ir import symbol
from qfuse.ops import Interpreter
from qfuse.ops.registry import ShapeError
from qfuse.runtime import isas
from qfuse.runtime.executor import Executor
from qfuse.runtime.machine import Isa
from qfuse.runtime.planning import chains
from qfuse.runtime.planning.chain_costs import Chain
from qfuse.runtime.planning.steps import code


def forced(choose):
    """Replaces the cost model. `choose` picks a stop among those possible, and the band's lines."""

    def cut(stages, target, sizes):
        found, start = [], 0
        while start < len(stages):
            stops = []
            for stop, stage in enumerate(stages[start:][: code("chain_stages")], start + 1):
                if not stage or start in stage.barred or stage.images != stages[start].images:
                    break
                stops.append(stop)
            if stops:
                found.append(Chain(start, *choose(stops)))
            start = found[-1].stop if stops else start + 1
        return found

    return mock.patch.object(chains, "cheapest_chains", cut)


def unchained(graph, arrays):
    with mock.patch.object(chains, "cheapest_chains", return_value=[]):
        return Executor(graph, threads=1).run(arrays)


def convolution(c, x, quant, channels=None, same=False, residual=None):
    inputs = x.shape[1]
    groups = c.pick(1, 1, inputs) if channels in (None, inputs) else 1
    channels = inputs if groups > 1 else channels or c.pick(3, 8, 17, 32, 40)
    kernel = c.pick((1, 1), (3, 3), (3, 3), (5, 1)) if same or c.chance() else c.between(1, 4, 2)
    stride, dilation = (1, 1), c.pick((1, 1), (1, 1), (2, 1))
    padding = tuple((k // 2 * d,) * 2 for k, d in zip(kernel, dilation, strict=True))
    if not same and c.chance():
        stride, padding = c.between(1, 3, 2), (c.between(0, 5, 2), c.between(0, 2, 2))
    weight = c.weights((channels, inputs // groups, *kernel), "bell" if x.quant else "float32")
    window = {"stride": stride, "dilation": dilation, "padding": padding, "groups": groups}
    epilogue = {"clamp": c.pick(None, RELU), "activation": c.pick(None, None, "hardswish")}
    return c("conv", x, weight, c.floats(channels), residual, quant=quant, **window, **epilogue)


def pooling(c, x, q):
    kernel = c.between(2, 3, 2)
    window = {"kernel": kernel, "stride": c.between(1, 2, 2), "ceil_mode": c.chance()}
    window["padding"] = c.between(0, 1, 2)
    if c.chance():
        return c("max_pool", x, dilation=(1, 1), **window)
    return c("avg_pool", x, count_padding=c.chance(), quant=q(), **window)


def residual_block(c, x, q):
    inner = convolution(c, convolution(c, x, q(), same=True), q(), same=True)
    return convolution(c, inner, q(), x.shape[1], same=True, residual=x)


def branches(c, x, q):
    quant = q()
    parts = [convolution(c, x, quant, same=True) for _ in range(2)]
    return c("cat", *parts, *[x] * c.chance(), axis=1, quant=quant)


def halves(c, x, q):
    half = x.shape[1] // 2 or 1
    first, second = (c("slice", x, axis=1, start=n, length=half) for n in (0, x.shape[1] - half))
    return c("add", first, convolution(c, second, q(), half, same=True), quant=q())


def gated(c, x, q):
    return c("mul", x, c("amax", x, axes=c.pick((2, 3), (2,), (1,)), keepdim=True), quant=q())


def rearranged(c, x, q):
    """Reads that no band can serve."""
    if c.chance():
        return c("permute", x, axes=(0, 1, 3, 2))
    if c.chance():
        return c("pad", x, padding=((0, 0), (0, 0), (1, 2), (0, 1)), mode="constant")
    return c("slice", x, axis=2, start=x.shape[2] - 1, length=x.shape[2], step=-1)


def random_network(c):
    """Some of its inner maps are results too."""
    q = c.q if c.chance(0.8) else lambda: None
    shape = (c.between(1, 3), c.pick(1, 3, 32), c.between(4, 30), c.between(3, 9))
    maps = [c.given(c.elements(shape, "float32"))]
    if quant := q():
        maps.append(c("quantize", maps[0], quant=quant))
    plain = [lambda c, x, q: convolution(c, x, q())] * 3
    for _ in range(c.between(3, 7)):
        block = c.pick(
            *plain, pooling, pooling, residual_block, branches, halves, gated, rearranged
        )
        try:
            maps.append(block(c, maps[-1], q))
        except ShapeError:  # The map has become smaller than the window.
            break
    return c.graph([*(x for x in maps[1:-1] if c.chance(0.2)), maps[-1]])


@pytest.mark.parametrize("isa", isas())
def test_any_cut_gives_the_same_bits(isa, monkeypatch):
    cycles = Isa.cycles  # Winograd's method runs wherever it can.
    monkeypatch.setattr(
        Isa, "cycles", lambda i, k, n: cycles(i, k, n) * (1e4 if k == "U8S8" else 1)
    )
    longest = 0
    for c in cases(25, seed=isas().index(isa), bits=(8, 8, 8, 8, 8, 16)):
        graph = random_network(c)
        expected = unchained(graph, c.arrays)
        for threads in (1, 2, c.between(3, 6)):
            if threads == 2:
                graph = graph.copy()
                (x,) = graph.body.params
                x.shape = (N, x.shape[1], H, W)

            def choose(stops, c=c):
                nonlocal longest
                longest = max(longest, len(stops))
                return c.pick(stops[-1], stops[-1], c.pick(*stops)), c.pick(1, 1, 2, 3, 5, 99)

            with forced(choose):
                executor = strict_executor(graph, isa=isa, threads=threads, isolate=c.chance())
                for actual, wanted in zip(executor.run(c.arrays), expected, strict=True):
                    assert actual.tobytes() == wanted.tobytes()
    assert longest >= 8


def inverted_residuals(c, x):
    x = c.conv(c("quantize", x, quant=c.q()), 16, 3, stride=2, clamp=RELU)
    for _ in range(2):
        wide = c.conv(c.conv(x, 96, 1, clamp=RELU), 96, 3, groups=96, clamp=RELU)
        x = c.conv(wide, 16, 1, residual=x)
    return c.graph([x])


def test_a_chain_on_every_instruction_set(check):
    c = Case(1)
    graph = inverted_residuals(c, c.given(c.elements((2, 3, 21, 9), "float32")))
    with forced(lambda stops: (stops[-1], 2)):
        check.graph(graph, c.arrays)


def plan_of(executor, x):
    executor.run([x])
    return list(executor._whole_plans.values())[-1]


@pytest.mark.parametrize("threads", [2, 16, 64])
def test_large_maps_are_chained_and_every_thread_gets_a_share(threads):
    c = Case(2)
    executor = Executor(inverted_residuals(c, c.input(N, 3, H, W)), threads=threads)
    plan = plan_of(executor, np.zeros((1, 3, 256, 256), np.float32))
    assert "chain" in [step.kernel for step in plan._program.schedule.steps]
    for tasks in plan._native.tasks[:-1]:
        assert tasks / threads >= 0.85 * np.ceil(tasks / threads)


@pytest.mark.parametrize(
    ("inputs", "outputs", "kernel", "groups", "side"),
    [(576, 576, 3, 576, 14), (144, 144, 3, 144, 56), (576, 160, 1, 1, 7), (64, 384, 1, 1, 14)],
)
def test_a_single_layer_keeps_sixteen_threads_busy(inputs, outputs, kernel, groups, side):
    c = Case(4)
    x = c.given(np.zeros((1, inputs, side, side), np.uint8), c.q())
    executor = Executor(c.graph([c.conv(x, outputs, kernel, groups=groups)]), threads=16)
    with mock.patch.object(chains, "cheapest_chains", return_value=[]):
        plan = plan_of(executor, *c.arrays)
    steps = zip(plan._program.schedule.steps, plan._native.tasks, strict=True)
    (tasks,) = (tasks for step, tasks in steps if step.macs)
    assert tasks / 16 >= 0.75 * np.ceil(tasks / 16)


def test_one_schedule_serves_all_heights_and_a_profile_lists_each_layer():
    c = Case(3)
    graph = inverted_residuals(c, c.input(symbol("images"), 3, H, W))
    executor, programs = Executor(graph, threads=2), set()
    for shape in ((1, 3, 128, 128), (3, 3, 37, 12), (2, 3, 3, 3), (1, 3, 301, 5)):
        x = c.elements(shape, "float32")
        programs.add(plan_of(executor, x)._program)
        np.testing.assert_array_equal(executor.run([x]), Interpreter(graph).run([x]))
    (program,) = programs
    assert len(program.schedule.steps) < len(graph.body.nodes)
    steps = executor.profile([x])
    assert [step.node for step in steps][:-1] == list(graph.body.nodes)
    assert all(step.seconds > 0 for step in steps)
    assert steps[2].macs == 151 * 3 * 96 * 16
