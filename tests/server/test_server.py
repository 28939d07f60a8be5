"""One model among threads and processes. Nothing here needs PyTorch."""

import copy
import multiprocessing
import os
import pickle
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import specimens

from qfuse import format as file
from qfuse import runtime
from qfuse.errors import QfuseError

# Forking while the pool's threads exist is the point.
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
PATIENCE = 240


def served(name="residual_int8", **sizes):
    """A model on two threads, inputs large enough to use both, and the one-thread result."""
    graph = specimens.build(name)
    inputs = specimens.example(graph, **{"h": 64, "w": 64, **sizes})
    return runtime.Model(graph, threads=2), inputs, runtime.Model(graph, threads=1)(*inputs)


@pytest.mark.parametrize(
    ("name", "calls"), [("residual_int8", 1000), ("encoder_int8", 100), ("branch_int8", 100)]
)
def test_eight_threads_with_mixed_shapes_get_the_single_threaded_bits(name, calls):
    graph = specimens.build(name)
    sizes = [{"n": 1 + i % 3, "h": 5 + 2 * i, "w": 36 - i, "t": 1 + i % 12} for i in range(24)]
    batches = [specimens.example(graph, seed, **size) for seed, size in enumerate(sizes)]
    alone, shared = runtime.Model(graph, threads=1), runtime.Model(graph, threads=2)
    expected = [alone.executor.run(batch) for batch in batches]
    start = threading.Barrier(8)

    def client(seed):
        picks = random.Random(seed).choices(range(len(batches)), k=calls)
        start.wait()
        return [(pick, shared.executor.run(batches[pick])) for pick in picks]

    with ThreadPoolExecutor(8) as pool:
        answers = [answer for mine in pool.map(client, range(8)) for answer in mine]
    assert len(answers) == 8 * calls
    for pick, outputs in answers:
        assert [a.tobytes() for a in outputs] == [a.tobytes() for a in expected[pick]]


def test_more_shapes_than_plans_are_kept_for_among_threads():
    graph = specimens.build("sequence_int8")
    alone, shared = runtime.Model(graph, threads=1), runtime.Model(graph, threads=2)
    batches = [specimens.example(graph, w=3 + i) for i in range(150)]
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda batch: shared(*batch), batches * 2))
    np.testing.assert_equal(answers, [alone(*batch) for batch in batches] * 2)


def in_child(method, function, *args):
    """Whether `function(*args)` succeeds in a new process, without hanging."""
    child = multiprocessing.get_context(method).Process(target=function, args=args)
    child.start()
    child.join(PATIENCE)
    child.kill()
    return child.exitcode == 0


@pytest.mark.parametrize("parent_ran", [False, True])
def test_a_forked_worker_and_its_parent_both_run(parent_ran):
    model, inputs, expected = served()

    def check():
        np.testing.assert_equal(model(*inputs), expected)

    if parent_ran:
        check()
    assert in_child("fork", lambda: [check(), sys.exit(not in_child("fork", check))])
    check()


def test_forking_while_other_threads_call_and_plan():
    model, inputs, expected = served()
    stop = threading.Event()

    def client(seed):
        rng = random.Random(seed)
        while not stop.is_set():
            model(*specimens.example(model.graph, h=rng.randint(20, 90), w=rng.randint(20, 90)))

    def check():
        np.testing.assert_equal(model(*inputs), expected)

    with ThreadPoolExecutor(3) as pool:
        clients = [pool.submit(client, seed) for seed in range(3)]
        try:
            assert all(in_child("fork", check) for _ in range(20))
        finally:
            stop.set()
    assert [client.result() for client in clients] == [None] * 3


def test_a_spawned_worker_is_sent_the_model():
    model, inputs, expected = served()
    model(*inputs)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        np.testing.assert_equal(pool.apply_async(model, inputs).get(PATIENCE), expected)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("name", ["residual_int8", "loop_int8"])
def test_a_copy_of_a_model_that_ran_stands_alone(clone, name):
    model, inputs, expected = served(name)
    model.metadata["classes"] = ["yes", "no"]
    model(*inputs)
    twin = clone(model)
    model.metadata["classes"].clear()
    del model
    np.testing.assert_equal(twin(*inputs), expected)
    assert twin.metadata["classes"] == ["yes", "no"]


@pytest.mark.parametrize("name", specimens.SPECIMENS)
def test_outputs_belong_to_the_caller(name):
    graph = specimens.build(name)
    run, inputs = runtime.Model(graph).executor.run, specimens.example(graph)
    outputs = run(inputs)
    kept = copy.deepcopy(outputs)
    run(specimens.example(graph, seed=1))
    np.testing.assert_equal(outputs, kept)
    for output in outputs:
        output[...] = 1
    np.testing.assert_equal(inputs, specimens.example(graph))
    np.testing.assert_equal(run(inputs), kept)


@pytest.mark.parametrize("batch", [2**22, 2**31 - 1])
def test_an_input_too_large_for_memory_is_refused_and_the_model_goes_on(batch):
    model, inputs, expected = served()
    with pytest.raises(QfuseError, match="memory"):
        model(np.broadcast_to(np.float32(0), (batch, 3, 1024, 1024)))
    np.testing.assert_equal(model(*inputs), expected)


def run_script(script, *args):
    command = [sys.executable, "-c", script, *map(os.fspath, args)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_limit_on_the_process_s_memory_gives_the_same_error(tmp_path):
    file.write(tmp_path / "model.qf", [specimens.build("decoder_float")])
    script = """
import resource, sys, numpy as np, qfuse.errors, qfuse.runtime
model = qfuse.runtime.load(sys.argv[1], threads=1)
small, large = np.zeros((1, 4, 8, 8), np.float32), np.zeros((64, 4, 256, 256), np.float32)
model(small)
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (100 << 20),) * 2)
try:
    model(large)
except qfuse.errors.QfuseError as error:
    print(error)
model(small)
"""
    assert "memory" in run_script(script, tmp_path / "model.qf")


def test_a_process_exits_while_a_daemon_thread_still_calls_the_model(tmp_path):
    file.write(tmp_path / "model.qf", [specimens.build("residual_int8")])
    script = """
import sys, threading, numpy as np, qfuse.runtime
model, ran = qfuse.runtime.load(sys.argv[1], threads=2), threading.Event()
def serve():
    while True:
        model(np.zeros((1, 3, 96, 96), np.float32))
        ran.set()
threading.Thread(target=serve, daemon=True).start()
print(ran.wait(60), "torch" in sys.modules)
"""
    assert run_script(script, tmp_path / "model.qf").split() == ["True", "False"]
