"""Generation's share of the memory bandwidth: python -m benchmarks.bandwidth FILE.qf

A step is taken to read the cache and the whole file, as it does with a tied embedding.
"""

import argparse
import ctypes
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from qfuse import runtime

THREADS, NEW, PROBE_BYTES = 2, 64, 256 << 20


def memory_probe() -> Callable[[], float]:
    """Gives the bytes a second that the threads can read, in as many streams as suits the CPU."""
    with tempfile.TemporaryDirectory() as folder:
        library, source = Path(folder) / "bandwidth.so", Path(__file__).with_suffix(".c")
        subprocess.run(["cc", "-O3", "-shared", "-fPIC", source, "-o", library], check=True)
        read_lines = ctypes.CDLL(str(library)).read_lines
    read_lines.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t]
    parts = np.random.default_rng(0).random((THREADS, PROBE_BYTES // THREADS // 8))
    pool = ThreadPoolExecutor(THREADS)

    def rate(streams: int) -> float:
        start = time.perf_counter()
        list(pool.map(lambda part: read_lines(part.ctypes.data, part.nbytes, streams), parts))
        return PROBE_BYTES / (time.perf_counter() - start)

    return lambda: max(statistics.median(rate(n) for _ in range(5)) for n in (1, 2, 4))


def measure(model: runtime.Model, prompt: int, probe: Callable[[], float]) -> list[float]:
    """Tokens a second of the prompt and of generation, and the bandwidth before and after."""
    ids, before = np.random.default_rng(0).integers(100, 10_000, prompt), probe()
    start = time.perf_counter()
    first, *rest = (time.perf_counter() for _ in model.generate(ids, NEW, speculate=False))
    return [prompt / (first - start), len(rest) / (rest[-1] - first), (before + probe()) / 2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="from `qfuse quantize hf:NAME`")
    parser.add_argument("--prompt", type=int, default=256, help="its number of tokens")
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    model, probe = runtime.load(options.model, threads=THREADS), memory_probe()
    list(model.generate([1, 2], 2))
    runs = [measure(model, options.prompt, probe) for _ in range(options.runs)]
    prompt, generation, bandwidth = np.median(runs, 0)
    token_bytes = sum(cache.nbytes for cache in model.decoder().empty_caches(1, 1))
    read = generation * (options.model.stat().st_size + token_bytes * (options.prompt + NEW / 2))
    print(
        f"{prompt:.0f} prompt and {generation:.0f} generated tokens a second. Generation reads "
        f"{read / 1e9:.1f} of {bandwidth / 1e9:.1f} GB/s: {read / bandwidth:.0%}."
    )


if __name__ == "__main__":
    main()
