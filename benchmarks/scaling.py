"""Latency by threads and instruction set, beside ONNX Runtime: `python -m benchmarks.scaling`.

The networks have random weights and come in as ONNX, so nothing is downloaded.
"""

import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Annotated, Any
from unittest import mock

import numpy as np
import typer

import qfuse
import qfuse.runtime
from benchmarks import runners
from benchmarks.case import DEFAULT_CACHE, cached_file, tensors
from benchmarks.data import Batch
from benchmarks.timing import PAUSE, median_latencies

CONVOLUTIONAL = ("resnet50", "mobilenet_v2")
NETWORKS = (*CONVOLUTIONAL, "bert", "vit")
PROMPT_TOKENS, NEW_TOKENS = 256, 64
# A search among methods and precisions would learn nothing from random weights.
METHODS = dict.fromkeys(("bias_correction", "equalize", "smooth", "error_feedback"), False)


def example(name: str, seed: int) -> Batch:
    rng = np.random.default_rng(seed)
    if name == "bert":
        return {"input_ids": rng.integers(1000, size=(1, 128))}
    image = rng.standard_normal((1, 3, 224, 224), np.float32)
    return {"pixel_values" if name == "vit" else "x": image}


def export(name: str, path: Path) -> None:
    import torch

    from benchmarks import float_onnx

    torch.manual_seed(0)
    inputs = tensors(example(name, 0))
    if name in CONVOLUTIONAL:
        import torchvision

        model = torchvision.models.get_model(name)
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1.0  # Untrained statistics let activations die away.
        model(**inputs)
    else:
        from transformers import AutoConfig, AutoModel

        model = AutoModel.from_config(AutoConfig.for_model(name))
    float_onnx.export(model.eval(), inputs, path)


def peer(name: str) -> runners.OnnxRuntime:
    return runners.ORT_STATIC_8 if name in CONVOLUTIONAL else runners.ORT_DYNAMIC_8


def quantize(name: str, cache: Path) -> None:
    source = cached_file(cache / name / "float.onnx", partial(export, name))
    samples = [example(name, seed) for seed in range(2)]
    recipe = qfuse.Recipe(activation_bits=8, range="minmax", **METHODS)
    cached_file(
        source.with_name("model.qf"),
        lambda path: qfuse.quantize(source, samples, recipe=recipe).save(path),
    )
    if not source.with_name("model.onnx").exists():
        peer(name).quantize_file(source, samples, source.parent)


def load(path: Path, isa: str, threads: int) -> qfuse.runtime.Model:
    with mock.patch.dict(os.environ, QFUSE_ISA=isa):
        return qfuse.runtime.load(path, threads=threads)


def milliseconds(folder: Path, isas: list[str], threads: int, turns: int) -> dict[str, float]:
    batch = example(folder.name, 2)
    calls: dict[str, Callable[[], Any]] = {
        isa: partial(load(folder / "model.qf", isa, threads), **batch) for isa in isas
    }
    calls["ONNX Runtime"] = partial(peer(folder.name).open(folder, threads), batch)
    return {label: 1e3 * time for label, time in median_latencies(calls, turns).items()}


def token_rates(path: Path, isas: list[str], threads: int, turns: int) -> dict[str, float]:
    prompt, rates = np.arange(1, 1 + PROMPT_TOKENS), {}
    for isa in isas:
        model, runs = load(path, isa, threads), []
        with mock.patch.dict(os.environ, QFUSE_ISA=isa):  # The first call makes the decoder.
            list(model.generate(prompt, 2))
        for _ in range(turns):
            time.sleep(PAUSE)
            start = time.perf_counter()
            tokens = model.generate(prompt, NEW_TOKENS, speculate=False)
            first, *later = (time.perf_counter() for _ in tokens)
            runs.append((PROMPT_TOKENS / (first - start), len(later) / (later[-1] - first)))
        for phase, values in zip(("prompt", "generation"), zip(*runs, strict=True), strict=True):
            rates[f"{isa}, {phase}"] = statistics.median(values)
    return rates


def show(title: str, counts: list[int], measure: Callable[[int], dict[str, float]]) -> None:
    columns = [measure(threads) for threads in counts]
    print(f"{title:32}", *(f"{threads:>8}" for threads in counts))
    for label in columns[0]:
        print(f"  {label:30}", *(f"{column[label]:8.2f}" for column in columns), flush=True)


def main(
    networks: Annotated[str, typer.Option(help="Comma-separated.")] = ",".join(NETWORKS),
    decoder: Annotated[Path | None, typer.Option(exists=True, help="A language model.")] = None,
    threads: Annotated[str, typer.Option(help="Comma-separated.")] = "1,2,4,8,16",
    isas: Annotated[str, typer.Option(help="Comma-separated.")] = qfuse.runtime.isas()[0],
    turns: Annotated[int, typer.Option(min=1, help="How often each runner is timed.")] = 3,
    cache: Path = DEFAULT_CACHE / "scaling",
) -> None:
    names, counts = [*filter(None, networks.split(","))], [*map(int, threads.split(","))]
    # In other processes, so that no thread of PyTorch is left in this one.
    with ProcessPoolExecutor(max(counts) // 4 or 1) as pool:
        list(pool.map(partial(quantize, cache=cache), names))
    for name in names:
        measure = partial(milliseconds, cache / name, isas.split(","), turns=turns)
        show(f"{name}, ms", counts, measure)
    if decoder:
        measure = partial(token_rates, decoder, isas.split(","), turns=turns)
        show(f"{decoder.name}, tokens a second", counts, measure)


if __name__ == "__main__":
    typer.run(main)
