"""What a model costs apart from its arithmetic. Each function returns named figures."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.case import Case
from benchmarks.cold_start import RUNNERS
from benchmarks.runners import QFUSE
from benchmarks.timing import median_latencies

Figures = dict[str, float]
TURNS = 5


def call(threads: int) -> Figures:
    import torch

    x = np.random.default_rng(0).standard_normal((1, 16), np.float32)
    (model,) = _compiled(torch.nn.Linear(16, 16), x, [threads])
    latency = median_latencies({"call": partial(model, x)}, TURNS)["call"]
    return {"a call of a one-layer model (µs)": latency * 1e6}


def cold_start(case: Case, threads: int) -> Figures:
    example = case.file("example.npz", partial(np.savez, allow_pickle=False, **case.example(1)))
    figures = {}
    for module, runner in RUNNERS.items():
        runner.ensure(case, 1)
        arguments = [module, str(runner.folder(case, 1)), str(example), str(threads)]
        command = [sys.executable, "-m", "benchmarks.cold_start", *arguments]
        runs = [json.loads(subprocess.check_output(command)) for _ in range(TURNS)]
        for key in runs[0]:
            figures[f"{case.network.title}, {module}: {key}"] = statistics.median(
                run[key] for run in runs
            )
    return figures


def idle(case: Case, threads: int) -> Figures:
    model = _load(case, threads)
    model(**case.example(1))
    figures = {}
    for second in ("first", "second"):
        start = time.process_time()
        time.sleep(1)
        figures[f"CPU time in the {second} idle second (ms)"] = (time.process_time() - start) * 1e3
    return figures


def fallback(threads: int) -> Figures:
    """If the two thread pools competed, giving both all the cores would not be the fastest."""
    import torch

    class Block(torch.nn.Conv2d):
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return super().forward(x).relu().erfc()  # No kernel of ours computes `erfc`.

    def run(model: Any, torch_threads: int) -> None:
        if torch.get_num_threads() != torch_threads:
            torch.set_num_threads(torch_threads)
        model(x)

    x = np.random.default_rng(0).standard_normal((1, 64, 56, 56), np.float32)
    network = torch.nn.Sequential(*(Block(64, 64, 3, padding=1) for _ in range(6)))
    counts = sorted({1, threads})
    models = _compiled(network, x, counts)
    assert any(step.op == "torch" for step in models[0].profile(x))
    calls = {
        f"with fallback steps, on {ours} of our threads and {theirs} of PyTorch's (ms)": partial(
            run, model, theirs
        )
        for ours, model in zip(counts, models, strict=True)
        for theirs in counts
    }
    return {name: latency * 1e3 for name, latency in median_latencies(calls, TURNS).items()}


def _load(case: Case, threads: int) -> Any:
    QFUSE.ensure(case, 1)
    return QFUSE.load(QFUSE.folder(case, 1), threads)


def _compiled(network: Any, x: Any, thread_counts: list[int]) -> list[Any]:
    import qfuse

    with tempfile.TemporaryDirectory() as folder:
        qfuse.quantize(network.eval(), x).save(Path(folder) / "model.qf")
        return [QFUSE.load(Path(folder), threads) for threads in thread_counts]
