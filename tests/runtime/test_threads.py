"""The thread pool under ThreadSanitizer, and beside OpenMP's binding of threads to cores."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SOURCES = Path(__file__).parents[2] / "csrc"
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It uses Linux's tools.")


@pytest.mark.slow
def test_the_pool_has_no_data_race(tmp_path):
    program = tmp_path / "races"
    files = [Path(__file__).with_name("races.c"), SOURCES / "executor/program.c"]
    flags = ["-fsanitize=thread", "-O1", "-g", "-I", SOURCES, "-lm", "-ldl", "-o", program]
    subprocess.run(["cc", *files, *SOURCES.glob("platform/*.c"), *flags], check=True)
    # The sanitizer's layout of memory does not fit every kernel's random addresses.
    command = ["setarch", "--addr-no-randomize", program]
    clean = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (clean.returncode, clean.stderr) == (0, "")
    racing = subprocess.run([*command, "collide"], capture_output=True, text=True, check=False)
    assert "ThreadSanitizer: data race" in racing.stderr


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
