"""The thread pool under ThreadSanitizer, and beside OpenMP's binding of threads to cores."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SOURCES = Path(__file__).parents[2] / "csrc"
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It uses Linux's tools.")


def sanitized(name, folder):
    """Builds a C file of this folder with ThreadSanitizer, and gives a function that runs it."""
    files = [Path(__file__).with_name(f"{name}.c"), SOURCES / "executor/program.c"]
    flags = ["-fsanitize=thread", "-O1", "-g", "-I", SOURCES, "-lm", "-ldl", "-o", folder / name]
    subprocess.run(["cc", *files, *SOURCES.glob("platform/*.c"), *flags], check=True)
    # The sanitizer's layout of memory does not fit every kernel's random addresses.
    command = ["setarch", "--addr-no-randomize", folder / name]
    return lambda *words: subprocess.run([*command, *words], capture_output=True, text=True)


@pytest.mark.slow
def test_the_pool_has_no_data_race(tmp_path):
    races = sanitized("races", tmp_path)
    clean = races()
    assert (clean.returncode, clean.stderr) == (0, "")
    assert "ThreadSanitizer: data race" in races("collide").stderr


# A caller comes who wants so many threads, or the one of that number goes. Then each has these.
DEALS = [
    ("+16", "16"),
    ("+16", "8 8"),
    ("+2", "7 7 2"),
    ("+16", "5 5 2 4"),
    ("-0", "0 7 2 7"),
    ("-1", "0 0 2 14"),
    ("-3", "0 0 2"),
    ("+4", "0 0 2 0 4"),
    ("+4", "0 0 2 0 4 4"),
    ("-2", "0 0 0 0 4 4"),
    ("+24", "0 0 0 0 4 4 16"),
]


@pytest.mark.slow
def test_callers_share_sixteen_cores_evenly(tmp_path):
    done = sanitized("sharing", tmp_path)(*(word for deal in DEALS for word in deal))
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


BORROWING = """
import ctypes, os, signal, sys, numpy as np
openmp = ctypes.CDLL("libgomp.so.1", ctypes.RTLD_GLOBAL)  # As importing PyTorch does.
openmp.GOMP_parallel(ctypes.CDLL(None).getpid, None, 0, 0)
if sys.argv[1] == "before" and os.fork():
    sys.exit(os.wait()[1] != 0)
from qfuse import ops
from qfuse.ir import Block, Graph, Value
from qfuse.runtime.executor import Executor
if sys.argv[1] == "after" and os.fork():
    sys.exit(os.wait()[1] != 0)
signal.alarm(120)  # A team that the fork left behind would never answer.
x = Value("float32", (1 << 20,))
node = ops.build("exp", x)
executor = Executor(Graph.of(Block([x], [node], [node.output])), threads=2, beside_torch=True)
before = len(os.listdir("/proc/self/task"))
assert (executor.run([np.zeros(1 << 20, np.float32)])[0] == 1).all()
print(len(os.listdir("/proc/self/task")) - before)
"""


@pytest.mark.parametrize(("fork", "started"), [("never", 0), ("before", 1), ("after", 1)])
def test_openmp_threads_serve_unless_a_fork_before_or_after_the_import_lost_them(fork, started):
    command, setting = [sys.executable, "-c", BORROWING, fork], {"OMP_NUM_THREADS": "2"}
    assert int(subprocess.check_output(command, env=os.environ | setting)) == started


BOUND = """
import ctypes, os, numpy as np
allowed = os.sched_getaffinity(0)
from qfuse import ops
from qfuse.ir import Block, Graph, Value
from qfuse.runtime import Model, machine
usual = machine.choose_threads()
ctypes.CDLL("libgomp.so.1", ctypes.RTLD_GLOBAL)  # As importing PyTorch does.
assert len(os.sched_getaffinity(0)) == 1
assert machine.choose_threads() == usual
x = Value("float32", (1 << 20,))
node = ops.build("exp", x)
model = Model(Graph.of(Block([x], [node], [node.output])), threads=2)
before = set(os.listdir("/proc/self/task"))
for _ in range(500):
    model(np.zeros(1 << 20, np.float32))
    (worker,) = set(os.listdir("/proc/self/task")) - before
    if os.sched_getaffinity(int(worker)) == allowed:
        break
else:
    raise SystemExit("The worker is bound to one core.")
"""


@pytest.mark.parametrize("variable", ["OMP_PROC_BIND", "GOMP_CPU_AFFINITY"])
def test_binding_openmp_threads_leaves_us_every_core(variable):
    cpus = " ".join(map(str, sorted(os.sched_getaffinity(0))))
    setting = {variable: "true" if variable == "OMP_PROC_BIND" else cpus}
    subprocess.run([sys.executable, "-c", BOUND], env=os.environ | setting, check=True)
