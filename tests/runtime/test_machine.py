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

# In order of preference, with the features that Linux lists for each.
FEATURES = {
    "avx512vnni": {"avx2", "fma", "f16c", "avx512bw", "avx512vl", "avx512_vnni"},
    "amx": {"avx512_vnni", "amx_tile", "amx_int8"},
    "avxvnni": {"avx2", "fma", "f16c", "avx_vnni"},
    "avx2": {"avx2", "fma", "f16c"},
    "neoni8mm": {"asimddp", "i8mm"},
    "neondot": {"asimddp"},
    "neon": {"asimd"},
    "portable": set(),
}


@linux
def test_the_cpu_gets_every_instruction_set_that_it_has():
    features = set(Path("/proc/cpuinfo").read_text().split())
    assert isas() == [name for name, needed in FEATURES.items() if needed <= features]


def emulated(cpu, script):
    """The words that a script prints on an older x86 processor."""
    if platform.machine() != "x86_64":
        pytest.skip("It emulates older x86 processors.")
    command = ["qemu-x86_64", "-cpu", cpu, sys.executable, "-c", script]
    return subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True).split()


@linux
@pytest.mark.slow
def test_the_extension_loads_without_avx():
    script = "from qfuse import _native; print(*(isa[0] for isa in _native.isas()))"
    assert emulated("Nehalem", script) == ["portable"]


@linux
@pytest.mark.slow
@pytest.mark.parametrize(
    ("cpu", "offered"),
    [("Nehalem", "portable"), ("Haswell,-f16c", "portable"), ("Haswell", "avx2 portable")],
)
def test_an_older_cpu_runs_the_same_build(cpu, offered):
    if cpu == "Nehalem" and os.environ.get("OPENBLAS_CORETYPE", cpu) != cpu:
        pytest.skip("OPENBLAS_CORETYPE gives NumPy kernels that this CPU cannot run.")
    script = """
from qfuse import runtime
from support import specimens
graph = specimens.build("encoder_int8")
print(runtime.Model(graph)(*specimens.example(graph))[0].tobytes().hex(), *runtime.isas())
"""
    printed = emulated(cpu, script)
    graph = specimens.build("encoder_int8")
    expected = Executor(graph).run(specimens.example(graph))[0]
    assert printed == [expected.tobytes().hex(), *offered.split()]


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


def test_the_system_tells_its_cores_caches_and_memory():
    assert 1 <= machine.choose_threads() <= os.cpu_count()
    assert 16 << 10 <= machine.cache_bytes(1) <= machine.cache_bytes(2) <= 16 << 20
    assert 1 << 28 <= machine.memory_limit() <= 1 << 46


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
    monkeypatch.setattr(machine, "_DEVICES", tmp_path)
    monkeypatch.setattr(machine._native, "cpus", lambda: list(range(16)))
    make("", of_cpus("topology/thread_siblings", [*range(8), *range(8)]))
    return make


def of_cpus(name, values):
    return {f"system/cpu/cpu{cpu}/{name}": value for cpu, value in enumerate(values)}


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({"cpu_atom/cpus": "6-7,14,15"}, 6),
        ({"cpu_atom/cpus": "0-15"}, 8),
        (of_cpus("cpu_capacity", ([414] * 4 + [1024] * 4) * 2), 4),
        (of_cpus("cpu_capacity", ([280] * 3 + [855] * 4 + [1024]) * 2), 5),
        (of_cpus("cpu_capacity", [1024] * 16), 8),
    ],
)
def test_a_hybrid_cpu_gets_a_thread_for_each_performance_core(container, files, threads):
    container("", files)
    assert machine.choose_threads() == threads


def test_a_cache_is_a_performance_cores_and_is_divided_among_those_that_share_it(container):
    caches = {
        "cpu0/cache/index2": (2, "Unified", "128K", "0,8"),
        "cpu4/cache/index0": (1, "Instruction", "32K", "4,12"),
        "cpu4/cache/index1": (1, "Data", "48K", "4,12"),
        "cpu4/cache/index2": (2, "Unified", "12288K", "4-7,12-15"),
    }
    names = "level", "type", "size", "shared_cpu_list"
    for folder, values in caches.items():
        container("", {f"system/cpu/{folder}/{n}": v for n, v in zip(names, values, strict=True)})
    container("", {"cpu_atom/cpus": "0-3,8-11"})
    assert [machine.cache_bytes.__wrapped__(level) for level in (1, 2)] == [48 << 10, 3 << 20]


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
