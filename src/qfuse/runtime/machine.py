"""What this machine offers: instruction sets, processors, caches and memory.

Linux describes itself in files, which are read here. Elsewhere they are absent, and C asks.
"""

import functools
import math
import numbers
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from qfuse import _native
from qfuse.errors import QfuseError

MAX_THREADS = _native.CONSTANTS["MAX_THREADS"]
ZEN = _native.ZEN
"""Whether the CPU is AMD's, for which some choices between kernels come out otherwise."""
_DEVICES = Path("/sys/devices")
_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


class _Hardware(NamedTuple):
    """`qf_hardware` in `platform/hardware.h`. Zero stands for unknown."""

    cores: int
    l1: int
    l2: int
    memory: int


class Microkernel(NamedTuple):
    """How a GEMM microkernel wants its weights, and its cost: `qf_packing` in `arguments.h`."""

    mr: int
    nr: int
    kr: int
    pair_limited: bool
    cycles: float


class Isa(NamedTuple):
    """An instruction set: its vectors, its kernels' names, and its GEMM microkernels by type."""

    name: str
    lanes: int
    panel: int
    code_offset: int
    kernels: list[str]
    gemm: dict[str, Microkernel]

    def cycles(self, gemm_type: str, macs: float) -> float:
        """About how long a microkernel takes for so many multiply-adds."""
        return macs / self.gemm[gemm_type].kr / self.lanes * self.gemm[gemm_type].cycles


_ISAS = {
    fields[0]: Isa(*fields[:5], {name: Microkernel(*entry) for name, entry in fields[5].items()})
    for fields in _native.isas()
}


def isas() -> list[str]:
    """The instruction sets that this CPU can run, the default first."""
    return list(_ISAS)


def choose_isa(name: str | None = None) -> Isa:
    name = name or os.environ.get("QFUSE_ISA") or isas()[0]
    if name not in _ISAS:
        raise QfuseError(
            f"This CPU cannot run the instruction set {name!r}. "
            f"Unset QFUSE_ISA, or set it to one of {', '.join(_ISAS)}."
        )
    return _ISAS[name]


def check_threads(threads: Any) -> None:
    whole = isinstance(threads, numbers.Integral) and not isinstance(threads, bool)
    if threads is not None and not (whole and threads > 0):
        raise QfuseError(f"threads={threads!r} is not valid. Give a positive integer, or None.")


def choose_threads(threads: int | None = None) -> int:
    """By default one for each performance core that affinity and the container's quota leave us.

    The pool learns that number too, and deals so many threads to concurrent callers.
    """
    check_threads(threads)
    cores = min([_cores(), *map(math.ceil, _quotas())])
    _native.set_cores(cores)
    return min(int(threads or cores), MAX_THREADS)


@functools.cache
def cache_bytes(level: int) -> int:
    """A performance core's share of its data cache of level 1 or 2. Small, if nobody tells."""
    for cpu in _performance_cpus()[:1]:
        for cache in _DEVICES.glob(f"system/cpu/cpu{cpu}/cache/index*"):
            size = _read(cache / "size").removesuffix("K")
            is_data = _read(cache / "type") != "Instruction"
            if is_data and size.isdigit() and _read(cache / "level") == str(level):
                sharing = _count_cores(_listed(cache / "shared_cpu_list"))
                return int(size) * 1024 // max(sharing, 1)
    found = _Hardware(*_native.hardware())
    return (found.l1 or 32 * 1024) if level == 1 else (found.l2 or 256 * 1024)


@functools.cache
def memory_limit() -> int:
    """The bytes of memory that the machine has, or the container allows."""
    limits = [*_cgroup_files("", "memory.max"), *_cgroup_files("memory", "memory.limit_in_bytes")]
    physical = _Hardware(*_native.hardware()).memory or sys.maxsize
    return min([physical, *(int(limit) for limit in limits if limit.isdigit())])


def too_large(size: int) -> QfuseError:
    return QfuseError(
        f"This input needs {size / 2**30:,.1f} GiB of memory, which is not to be had "
        f"(the limit here is {memory_limit() / 2**30:,.1f} GiB). Use a smaller batch or input."
    )


def _cores() -> int:
    found = _count_cores(_performance_cpus()) or _Hardware(*_native.hardware()).cores
    return found or os.cpu_count() or 1


def _count_cores(cpus: Iterable[int]) -> int:
    # Two threads of one core share its vector units, so the second gains little.
    return len({_about(_DEVICES, cpu, "topology/thread_siblings") or cpu for cpu in cpus})


def _performance_cpus() -> list[int]:
    """Those that Linux allows us, less the efficiency cores, for which every step would wait."""
    allowed, atoms = _native.cpus(), _listed(_DEVICES / "cpu_atom/cpus")
    cpus = [cpu for cpu in allowed if cpu not in atoms] or allowed
    capacities = {cpu: int(_about(_DEVICES, cpu, "cpu_capacity") or 0) for cpu in cpus}
    # Arm's little cores have half the capacity of the biggest or less, and its middle ones 3/4.
    least = 0.6 * max(capacities.values(), default=0)
    return [cpu for cpu in cpus if capacities[cpu] >= least]


@functools.cache
def _about(devices: Path, cpu: int, name: str) -> str:
    return _read(devices / f"system/cpu/cpu{cpu}" / name)


def _listed(path: Path) -> set[int]:
    """The numbers of a file that reads like `0-3,8`."""
    spans = (span.split("-") for span in _read(path).split(",") if span)
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}


def _quotas() -> Iterator[float]:
    version1 = (_cgroup_files("cpu", f"cpu.cfs_{name}_us") for name in ("quota", "period"))
    for quota, period in (
        *map(str.split, _cgroup_files("", "cpu.max")),
        *zip(*version1, strict=False),
    ):
        if quota.isdigit():
            yield int(quota) / int(period)


def _cgroup_files(controller: str, name: str) -> Iterator[str]:
    """A setting of this process's control group, and of each above it."""
    for line in _read(_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                if text := _read(_CGROUPS / controller / folder / name):
                    yield text


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""
