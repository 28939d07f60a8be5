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
from benchmarks.timing import median_latencies

REPEATS = 10_000


def bare_loop() -> Callable[[int], int]:
    with tempfile.TemporaryDirectory() as folder:
        library, source = Path(folder) / "limit.so", Path(__file__).with_suffix(".c")
        flags = ["-O3", "-mavx2", "-shared", "-fPIC"]
        subprocess.run(["cc", *flags, source, "-o", library], check=True)
        multiply = ctypes.CDLL(str(library)).multiply
    multiply.argtypes, multiply.restype = [ctypes.c_long], ctypes.c_long
    return multiply


def rates(model: Any, example: Batch, threads: int, turns: int) -> tuple[float, float]:
    """The model's and the loop's rate, in 10⁹ multiply-adds a second and thread."""
    multiply, macs = bare_loop(), sum(step.macs for step in model.profile(**example))
    with ThreadPoolExecutor(threads) as pool:
        calls = {
            "model": partial(model, **example),
            "loop": lambda: sum(pool.map(multiply, [REPEATS] * threads)),
        }
        seconds = median_latencies(calls, turns)
    return macs / threads / seconds["model"] / 1e9, multiply(REPEATS) / seconds["loop"] / 1e9
