"""The choice of instruction set and of threads."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import specimens

from qfuse.errors import QfuseError
from qfuse.runtime import isas, machine
from qfuse.runtime.executor import Executor

linux = pytest.mark.skipif(sys.platform != "linux", reason="It reads what only Linux has.")

# The fastest first, with the features that Linux lists for each.
FEATURES = {
    "avx512vnni": {"avx2", "fma", "avx512bw", "avx512vl", "avx512_vnni"},
    "avxvnni": {"avx2", "fma", "avx_vnni"},
    "avx2": {"avx2", "fma"},
    "neondot": {"asimddp"},
    "neon": {"asimd"},
    "portable": set(),
}


@linux
def test_the_cpu_gets_every_instruction_set_that_it_has():
    features = set(Path("/proc/cpuinfo").read_text().split())
    assert isas() == [name for name, needed in FEATURES.items() if needed <= features]


@linux
@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="It emulates older x86 processors.")
@pytest.mark.parametrize(
    ("cpu", "offered"), [("Nehalem", "portable"), ("Haswell", "avx2 portable")]
)
def test_an_older_cpu_runs_the_same_build(cpu, offered):
    script = """
from qfuse import runtime
from support import specimens
graph = specimens.build("encoder_int8")
print(runtime.Model(graph)(*specimens.example(graph))[0].tobytes().hex(), *runtime.isas())
"""
    command, folder = (
        ["qemu-x86_64", "-cpu", cpu, sys.executable, "-c", script],
        Path(__file__).parents[1],
    )
    printed = subprocess.check_output(command, cwd=folder, text=True)
    graph = specimens.build("encoder_int8")
    expected = Executor(graph).run(specimens.example(graph))[0]
    assert printed.split() == [expected.tobytes().hex(), *offered.split()]


def test_the_environment_chooses_the_instruction_set(monkeypatch):
    graph = specimens.build("residual_int8")
    monkeypatch.delenv("QFUSE_ISA", raising=False)
    assert Executor(graph).target.isa.name == isas()[0]
    for name in isas():
        monkeypatch.setenv("QFUSE_ISA", name)
        assert Executor(graph).target.isa.name == name
    monkeypatch.setenv("QFUSE_ISA", "mmx")
    with pytest.raises(QfuseError, match=r"'mmx'\. Unset QFUSE_ISA.*portable"):
        Executor(graph)


@pytest.mark.parametrize("threads", [0, -1, 1.5, "2", True])
def test_a_bad_thread_count_is_refused(threads):
    with pytest.raises(QfuseError, match="positive integer"):
        machine.choose_threads(threads)


def test_a_numpy_integer_counts_threads():
    assert machine.choose_threads(np.int64(3)) == 3


def test_more_threads_than_the_pool_has_are_capped():
    assert machine.choose_threads(10_000) == machine.MAX_THREADS


@linux
def test_threads_follow_the_affinity():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert machine.choose_threads() == 1
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.fixture
def container(tmp_path, monkeypatch):
    """Makes a machine of eight cores with two threads each, and these control groups."""

    def make(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(machine, "_siblings", lambda cpu: str(cpu % 8))
    monkeypatch.setattr(machine._native, "cpus", lambda: set(range(16)), raising=False)
    return make


def version1(folder, quota):
    return {f"cpu/{folder}/cpu.cfs_quota_us": quota, f"cpu/{folder}/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("membership", "files", "threads"),
    [
        ("", {}, 8),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 8),
        ("0::/pod/app", {"pod/cpu.max": "300000 100000", "pod/app/cpu.max": "max 100000"}, 3),
        ("0::/pod/app", {"pod/other/cpu.max": "100000 100000"}, 8),
        ("4:cpu,cpuacct:/docker/a", version1("docker/a", 400000), 4),
        ("4:cpu,cpuacct:/docker/a", version1(".", 200000), 2),
        ("4:cpu,cpuacct:/\n0::/", version1(".", -1), 8),
    ],
)
def test_threads_follow_the_containers_quota(container, membership, files, threads):
    container(membership, files)
    assert machine.choose_threads() == threads


@pytest.mark.parametrize(
    ("membership", "name"), [("0::/", "memory.max"), ("5:memory:/", "memory/memory.limit_in_bytes")]
)
def test_the_containers_memory_limit_is_seen(container, membership, name):
    container(membership, {name: 2**20})
    assert machine.memory_limit.__wrapped__() == 2**20
