"""Run in a new process: loads one runner's model, calls it, and prints the cost as JSON."""

import importlib
import json
import re
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.runners import ORT_STATIC_7, QFUSE

RUNNERS = {"qfuse.runtime": QFUSE, "onnxruntime": ORT_STATIC_7}


def main(module: str, folder: str, example: str, threads: str) -> None:
    batch = dict(np.load(example))
    start = time.perf_counter()
    importlib.import_module(module)
    imported = time.perf_counter()
    run = RUNNERS[module].open(Path(folder), int(threads))
    run(batch)
    answered = time.perf_counter()
    for _ in range(10):
        run(batch)
    # Not getrusage: its peak starts at the parent's.
    peak_kib = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    figures = {
        "import (s)": imported - start,
        "load to first result (s)": answered - imported,
        "peak process memory (MB)": int(peak_kib) * 1024 / 1e6,
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
