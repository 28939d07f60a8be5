"""A model's multiply-add rate beside that of the bare inner loop, timed in turns."""

import ctypes
import subprocess
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.data import Batch
from benchmarks.timing import median_latencies, seconds
from qfuse.runtime.machine import choose_isa

REPEATS = 40_000
HEADERS = Path(__file__).parents[1] / "csrc" / "microkernels" / "isa"
# Each instruction set's header, and the flags that it needs.
BUILDS = {
    "avx2": ("avx2.h", "-mavx2 -mfma -mf16c"),
    "avxvnni": ("avx2.h", "-mavx2 -mfma -mf16c -mavxvnni"),
    "avx512vnni": ("avx512.h", "-mavx512bw -mavx512vl -mavx512vnni"),
    "neon": ("neon.h", "-fno-schedule-insns"),
    "neondot": ("neon.h", "-fno-schedule-insns -march=armv8.2-a+dotprod"),
    "neoni8mm": ("neon.h", "-fno-schedule-insns -march=armv8.2-a+dotprod+i8mm"),
    "portable": ("portable.h", ""),
}


def bare_loop(isa: str) -> Callable[[int], int]:
    if isa not in BUILDS:
        raise SystemExit(f"There is no bare loop for {isa}. Set QFUSE_ISA to another set.")
    header, needed = BUILDS[isa]
    with tempfile.TemporaryDirectory() as folder:
        library, source = Path(folder) / "limit.so", Path(__file__).with_suffix(".c")
        flags = ["-O3", "-shared", "-fPIC", "-include", str(HEADERS / header), *needed.split()]
        subprocess.run(["cc", *flags, source, "-o", library], check=True)
        multiply = ctypes.CDLL(str(library)).multiply
    multiply.argtypes, multiply.restype = [ctypes.c_long], ctypes.c_long
    return multiply


def rates(model: Any, example: Batch, threads: int, turns: int) -> tuple[float, float]:
    """The model's median rate and the loop's best, in 10⁹ multiply-adds a second and thread."""
    multiply = bare_loop(choose_isa().name)
    macs = sum(step.macs for step in model.profile(**example))
    loops: list[float] = []
    with ThreadPoolExecutor(threads) as pool:

        def loop() -> None:
            loops.append(seconds(lambda: sum(pool.map(multiply, [REPEATS] * threads))))

        latency = median_latencies({"model": partial(model, **example), "loop": loop}, turns)
    return macs / threads / latency["model"] / 1e9, multiply(REPEATS) / min(loops) / 1e9
