"""What the executor accepts, what it refuses, and what it keeps between calls."""

import ctypes
import gc
import platform
import signal
import sys
import threading
import weakref
from unittest import mock

import numpy as np
import pytest
from support import specimens
from support.random_cases import Case

from qfuse.errors import QfuseError
from qfuse.ir import Block, Graph, constant, symbol
from qfuse.ops import Interpreter
from qfuse.runtime import Model, binding
from qfuse.runtime.executor import Executor
from qfuse.runtime.plan import Plan, Program


@pytest.fixture
def graph():
    return specimens.build("residual_int8")


@pytest.fixture
def programs(monkeypatch):
    """A weak reference to each program that is scheduled."""
    made = []

    def make(*args, **kwargs):
        program = Program(*args, **kwargs)
        made.append(weakref.ref(program))
        return program

    monkeypatch.setattr(Executor, "program_type", staticmethod(make))
    return made


def unaligned(x):
    copy = np.empty(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    copy[...] = x
    assert not copy.flags.aligned
    return copy


def read_only(x):
    return np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape)


LAYOUTS = {
    "row-major": np.copy,
    "column-major": np.asfortranarray,
    "channels-last": lambda x: np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1),
    "gaps": lambda x: np.repeat(x, 2, -1)[..., ::2],
    "flipped": lambda x: x[..., ::-1].copy()[..., ::-1],
    "broadcast": lambda x: np.broadcast_to(x[:1], x.shape),
    "unaligned": unaligned,
    "read-only": read_only,
}


@pytest.mark.parametrize("name", ["residual_int8", "branch_int8"])
def test_inputs_may_lie_in_memory_in_any_way(name):
    graph = specimens.build(name)
    executor, (x,) = Executor(graph), specimens.example(graph, h=7, w=7)
    # The second round meets the plans that the first has left.
    for layout in (*LAYOUTS, *LAYOUTS):
        given = LAYOUTS[layout](x)
        (actual,), (expected,) = executor.run([given]), Interpreter(graph).run([given.copy()])
        np.testing.assert_array_equal(actual, expected, err_msg=layout, strict=True)
        assert actual.flags.c_contiguous


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["residual_int8", "branch_int8"])
def test_nan_is_refused_in_any_layout(name, layout):
    graph = specimens.build(name)
    executor, (x,) = Executor(graph), specimens.example(graph)
    executor.run([LAYOUTS[layout](x)])
    x[0, 1, 2, 3] = np.nan
    with pytest.raises(QfuseError, match="'x0' holds NaN"):
        executor.run([LAYOUTS[layout](x)])


def test_nan_is_found_at_every_position_and_infinity_passes():
    c = Case(0)
    executor = Executor(c.graph([c("abs", c.input(specimens.N))]))
    for length in (1, 2, 3, 8, 17, 40):
        for at in range(length):
            x = np.full(length, -np.inf, np.float32)
            assert np.isposinf(executor.run([x])[0]).all()
            x[at] = np.nan
            with pytest.raises(QfuseError, match="holds NaN"):
                executor.run([x])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: [x.astype(np.float64)], "is float64.*Convert it to float32"),
        (lambda x: [x.view(np.int32)], "is int32"),
        (lambda x: [x.astype(">f4")], "Convert it to float32"),
        (lambda x: [x[0]], r"has shape \[3, 9, 7\]"),
        (lambda x: [x[:, :2]], r"has shape \[2, 2, 9, 7\]"),
        (lambda x: [x[:, :, :0]], "does not fit layer"),
        (lambda x: [x, x], "takes 1 tensors, but got 2"),
        (lambda x: [], "takes 1 tensors, but got 0"),
    ],
)
def test_a_wrong_input_is_named_and_does_no_harm(graph, spoil, message):
    executor, (x,) = Executor(graph), specimens.example(graph)
    before = executor.run([x])
    with pytest.raises(QfuseError, match=message):
        executor.run(spoil(x))
    np.testing.assert_array_equal(executor.run([x]), before)


def test_a_model_refuses_what_is_no_array(graph):
    for given in ([[1.0], [1.0, 2.0]], "photo.jpg", None):
        with pytest.raises(QfuseError, match="input"):
            Model(graph)(given)


def test_an_empty_batch_gives_an_empty_result(graph):
    assert Model(graph)(*specimens.example(graph, n=0)).shape == (0, 5)


@pytest.mark.parametrize("name", ["residual_int8", "mobile_int8", "encoder_int8", "decoder_int8"])
def test_one_schedule_serves_every_size_with_the_bits_of_a_fixed_one(name, programs):
    graph = specimens.build(name)
    executor = Executor(graph)
    calls = [specimens.example(graph, n=n, h=n + 8, w=15 - n) for n in (2, 1, 3)]
    results = [executor.run(arrays) for arrays in calls]
    assert len(programs) == 1
    for arrays, actual in zip(calls, results, strict=True):
        with mock.patch.object(binding.Binder, "_bind_open", return_value=None):
            for got, expected in zip(actual, Executor(graph).run(arrays), strict=True):
                np.testing.assert_array_equal(got, expected, strict=True)


def test_a_symbolic_size_may_be_broadcast_or_empty():
    c = Case(0)
    executor = Executor(c.graph([c("add", c.input(specimens.N, 3), c.input(symbol("m"), 3))]))
    for rows, others in ((4, 4), (4, 1), (1, 5), (0, 1), (0, 0), (6, 6)):
        a, b = c.elements((rows, 3), "eighths"), c.elements((others, 3), "eighths")
        np.testing.assert_array_equal(executor.run([a, b])[0], a + b, strict=True)
    with pytest.raises(QfuseError, match="do not broadcast"):
        executor.run([a, b[:2]])


def test_many_shapes_leave_few_plans():
    c = Case(0)
    executor = Executor(c.graph([c("abs", c.input(specimens.N))]))
    before = sum(type(item) is Plan for item in gc.get_objects())
    for length in range(1, 300):
        assert executor.run([np.full(length, -2, np.float32)])[0].tolist() == [2] * length
    assert sum(type(item) is Plan for item in gc.get_objects()) <= before + binding.KEPT_PLANS


def test_a_signal_stops_a_call_and_leaves_the_model_usable():
    """Were it seen only after the call, every step would have written its time."""
    c = Case(0)
    y, weight = c.input(specimens.N, 256), c.floats(256, 256)
    for _ in range(400):
        y = c("tanh", c("linear", y, weight))
    executor, small = Executor(c.graph([y]), threads=2), [c.elements((2, 256), "float32")]
    expected, seen = executor.run(small), []

    def stop(number, frame):
        seen.append(frame.f_locals.get("seconds"))
        raise KeyboardInterrupt

    previous = signal.signal(signal.SIGINT, stop)
    timer = threading.Timer(0.3, signal.raise_signal, [signal.SIGINT])
    try:
        timer.start()
        with pytest.raises(KeyboardInterrupt):
            executor.profile([np.ones((8000, 256), np.float32)])
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, previous)
    assert seen[0] is None or seen[0][0, -1, 0] == 0
    np.testing.assert_array_equal(executor.run(small), expected)


def test_results_share_memory_with_nothing():
    c = Case(0)
    x, fixed = c.given(c.elements((2, 3), "float32")), c.floats(3)
    y = c("abs", x)
    views = [c("reshape", value, shape=(1, *value.shape)) for value in (x, y, fixed)]
    graph = c.graph([x, fixed, y, y, c("abs", fixed), *views])
    executor = Executor(graph)
    first, second = executor.run(c.arrays), executor.run(c.arrays)
    for index, expected in enumerate(Interpreter(graph).run(c.arrays)):
        np.testing.assert_array_equal(first[index], expected)
        others = [*c.arrays, fixed.data, *first[:index], *second]
        assert not any(np.shares_memory(first[index], other) for other in others)


def test_a_graph_without_nodes_returns_copies():
    fixed = constant(np.arange(3))
    (result,) = Executor(Graph.of(Block([], [], [fixed]))).run([])
    assert result.tolist() == [0, 1, 2]
    assert not np.shares_memory(result, fixed.data)


def test_a_profile_lists_steps_but_no_views(graph):
    steps = Model(graph).profile(*specimens.example(graph))
    assert {step.op for step in steps} == {node.op for node in graph.walk()} - {"reshape"}
    assert all(step.seconds > 0 for step in steps)
    assert steps[-1].macs == 2 * 10 * 5


def test_another_librarys_rounding_mode_changes_nothing_and_is_kept(graph):
    if sys.platform == "win32":
        libm, upward = ctypes.CDLL("ucrtbase"), 0x200
    else:
        libm, upward = ctypes.CDLL(None), 0x800 if platform.machine() == "x86_64" else 0x400000
    executor, arrays = Executor(graph, threads=2), specimens.example(graph)
    expected = executor.run(arrays)
    libm.fesetround(upward)
    try:
        actual, mode = executor.run(arrays), libm.fegetround()
    finally:
        libm.fesetround(0)
    assert mode == upward
    np.testing.assert_array_equal(actual, expected)
