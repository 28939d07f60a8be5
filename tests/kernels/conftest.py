"""Each test here runs on every instruction set of this CPU and, marked slow, on emulated ones."""

import os
import platform
from unittest import mock

import numpy as np
import pytest
from support.emulation import EMULATED, Replay, build_replay
from support.strict_plans import native_execute, strict_executor

from qfuse.errors import QfuseError
from qfuse.ir import symbol
from qfuse.ops import Interpreter
from qfuse.runtime import isas, plan
from qfuse.runtime.executor import Executor
from qfuse.runtime.machine import choose_isa

# Threads, whether each buffer is an allocation of its own, the least work worth a task, and whether
# the inputs' sizes are symbolic. Tiny tasks make small tensors split as large ones do.
VARIANTS = (
    (1, True, None, False),
    (2, False, None, True),
    (3, False, 20, False),
    (3, True, 20, True),
)


def with_open_sizes(graph):
    """A copy in which each size of each input is a symbol, unless it is 0 or 1."""
    copy = graph.copy()
    for param in copy.body.params:
        param.shape = tuple(
            n if n in (0, 1) or not isinstance(n, int) else symbol(f"size{n}") for n in param.shape
        )
    return copy


def same_bits(array):
    """CPUs differ in which NaN they make, and in nothing else."""
    if array.dtype == np.float32:
        array = np.where(np.isnan(array), np.float32(np.nan), array).view(np.uint32)
    return array


def assert_near(actual, expected, tolerance):
    """Within `tolerance` times the largest magnitude, or a few codes one step off."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if not tolerance:
        np.testing.assert_array_equal(actual, expected)
    elif actual.dtype == np.float32:
        largest = np.abs(expected[np.isfinite(expected)]).max(initial=1)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * largest)
    else:
        steps = np.abs(actual.astype(np.int64) - expected)
        assert steps.max(initial=0) <= 1
        assert steps.sum() <= 4 + steps.size / 50


class Checker:
    def __init__(self, isas, execute):
        self.isas, self.execute = isas, execute

    def __call__(self, case, *results, kernel=None, tolerance=0):
        """Compares with the reference, and all runs bit for bit with each other.

        `kernel` must be among those that ran. It may be a function of the instruction set.
        """
        return self.graph(case.graph(results), case.arrays, kernel, tolerance)

    def graph(self, graph, arrays, kernel=None, tolerance=0):
        first = Executor(graph, threads=1).run(arrays)
        for actual, expected in zip(first, Interpreter(graph).run(arrays), strict=True):
            assert_near(actual, expected, tolerance)
        self.gives(graph, arrays, first, kernel)
        return first

    def gives(self, graph, arrays, results, kernel=None):
        """Every way of running the graph gives the bits of `results`."""
        for isa in self.isas:
            for threads, isolate, cycles, symbolic in VARIANTS:
                options = {"isa": isa, "threads": threads, "isolate": isolate}
                executor = strict_executor(
                    with_open_sizes(graph) if symbolic else graph, self.execute, **options
                )
                with mock.patch.object(plan, "TASK_CYCLES", cycles or plan.TASK_CYCLES):
                    outputs = executor.run(arrays)
                for actual, expected in zip(outputs, results, strict=True):
                    if actual.tobytes() != expected.tobytes():
                        bits = same_bits(actual), same_bits(expected)
                        np.testing.assert_array_equal(*bits, err_msg=str(options))
            if wanted := kernel(isa) if callable(kernel) else kernel:
                assert wanted in [step.kernel for step in executor.profile(arrays)], isa.name

    def refuses(self, case, result, message):
        """The reference and every instruction set raise the same error."""
        graph = case.graph([result])
        runners = [strict_executor(graph, self.execute, isa=isa, isolate=True) for isa in self.isas]
        for runner in (Interpreter(graph), Executor(graph, threads=3), *runners):
            with pytest.raises(QfuseError, match=message):
                runner.run(case.arrays)


@pytest.fixture(scope="session")
def replays(tmp_path_factory):
    """Gives the running replay program of an emulated instruction set."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        pytest.skip("The emulators are set up for Linux on x86-64.")
    folder, running = tmp_path_factory.getbasetemp(), {}
    shared = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder

    def start(name):
        if name not in running:
            build, emulator = EMULATED[name]
            running[name] = Replay([*emulator, build_replay(build, shared)])
        return running[name]

    yield start
    for replay in running.values():
        replay.close()


@pytest.fixture(params=["native", *(pytest.param(n, marks=pytest.mark.slow) for n in EMULATED)])
def check(request):
    name = request.param
    if name == "native":
        return Checker([choose_isa(isa) for isa in isas()], native_execute)
    replay = request.getfixturevalue("replays")(name)
    return Checker([replay.isas[name]], replay.execute)
