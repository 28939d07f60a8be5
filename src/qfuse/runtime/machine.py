"""What this machine offers: instruction sets, processors and memory."""

import functools
import math
import numbers
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from qfuse import _native
from qfuse.errors import QfuseError

MAX_THREADS = _native.CONSTANTS["MAX_THREADS"]
_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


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
    """The instruction sets that this CPU can run, the fastest first."""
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
    """By default one for each core that affinity and the container's quota leave us."""
    check_threads(threads)
    if threads is None:
        threads = min([_cores(), *map(math.ceil, _quotas())])
    return min(int(threads), MAX_THREADS)


@functools.cache
def memory_limit() -> int:
    """The bytes of memory that the machine has, or the container allows."""
    limits = [*_cgroup_files("", "memory.max"), *_cgroup_files("memory", "memory.limit_in_bytes")]
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(int(limit) for limit in limits if limit.isdigit())])


def too_large(size: int) -> QfuseError:
    return QfuseError(
        f"This input needs {size / 2**30:,.1f} GiB of memory, which is not to be had "
        f"(the limit here is {memory_limit() / 2**30:,.1f} GiB). Use a smaller batch or input."
    )


def _cores() -> int:
    # Two threads of one core share its vector units, so the second gains little.
    return len({_siblings(cpu) for cpu in _native.cpus()}) or os.cpu_count() or 1


@functools.cache
def _siblings(cpu: int) -> str:
    return _read(Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings")) or str(cpu)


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
        return path.read_text().strip()
    except OSError:
        return ""
