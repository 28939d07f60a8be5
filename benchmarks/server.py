"""Resident memory while 8 threads call one model with mixed shapes.

python -m benchmarks.server model.qf
"""

import argparse
import random
import resource
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from qfuse import runtime
from qfuse.ir.sizes import resolve, symbols_in

CLIENTS, ROUNDS = 8, 10


def resident_mib() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20


def batch(model: runtime.Model, rng: np.random.Generator, low: int, high: int) -> list[np.ndarray]:
    """One or two samples whose other dynamic sizes lie between `low` and `high`."""
    params = model.graph.body.params
    names = sorted(symbols_in(tuple(param.shape for param in params)))
    sizes = {name: int(rng.integers(low, high + 1)) for name in names}
    sizes.update(dict.fromkeys(symbols_in(params[0].shape[0]), int(rng.integers(1, 3))))
    return [rng.uniform(0, 2, resolve(p.shape, sizes)).astype(p.dtype) for p in params]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--calls", type=int, default=1000, help="calls by each thread")
    parser.add_argument("--shapes", type=int, default=100)
    parser.add_argument("--sizes", type=int, nargs=2, default=(33, 96), metavar=("LOW", "HIGH"))
    options = parser.parse_args()

    rng, alone = np.random.default_rng(0), runtime.load(options.model, threads=1)
    batches = [batch(alone, rng, *options.sizes) for _ in range(options.shapes)]
    expected = [[output.tobytes() for output in alone.executor.run(b)] for b in batches]
    del alone
    shared, calls = runtime.load(options.model), options.calls // ROUNDS

    def client(seed: int) -> int:
        picks = random.Random(seed).choices(range(len(batches)), k=calls)
        return sum(
            [output.tobytes() for output in shared.executor.run(batches[pick])] != expected[pick]
            for pick in picks
        )

    print("calls  differing  resident MiB")
    with ThreadPoolExecutor(CLIENTS) as pool:
        for done in range(1, ROUNDS + 1):
            wrong = sum(pool.map(client, range(done * CLIENTS, (done + 1) * CLIENTS)))
            print(f"{done * calls * CLIENTS:5}  {wrong:9}  {resident_mib():12.1f}", flush=True)


if __name__ == "__main__":
    main()
