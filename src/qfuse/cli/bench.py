"""`qfuse bench`."""

import time
from typing import Annotated, Any

import numpy as np
import typer

from qfuse import runtime
from qfuse.cli import feeding
from qfuse.cli.data import Data
from qfuse.cli.messages import print_json
from qfuse.cli.options import Columns, Encoding, FloatModel, Json, ModelFile, Shapes, Threads
from qfuse.errors import QfuseError

_MIN_CALLS, _PROFILES = 5, 9


def bench(
    model_file: ModelFile,
    data: Annotated[
        str | None, typer.Argument(help="An input, as for `run`.", show_default="a made-up one")
    ] = None,
    shapes: Shapes = None,
    batch_size: Annotated[int, typer.Option(min=1, help="Samples in a call.")] = 1,
    seconds: Annotated[float, typer.Option(min=0, help="How long to measure.")] = 2.0,
    layers: Annotated[bool, typer.Option("--layers", help="Also time each step.")] = False,
    threads: Threads = None,
    as_json: Json = False,
    columns: Columns = None,
    encoding: Encoding = None,
    source: FloatModel = None,
) -> None:
    """Measure a quantized model's latency, without the preprocessing."""
    model = feeding.load_model(model_file, source, threads)
    if data is None:
        batch = feeding.made_up(model, shapes or (), batch_size)
    elif shapes:
        raise QfuseError("Give an input or --shape, not both.")
    else:
        found = Data.find_or_quote(data, model.metadata, columns or (), encoding)
        size = feeding.fixed_batch_size(model) or batch_size
        first = next(feeding.samples_for(model, found).batches(size, size, whole=True))
        batch = feeding.arguments(model, first)

    model(**batch)  # The first call plans for these shapes.
    times: list[float] = []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or len(times) < _MIN_CALLS:
        model(**batch)
        times.append((time.perf_counter() - start) * 1e3)
    result: dict[str, Any] = {
        "shapes": {name: list(array.shape) for name, array in batch.items()},
        "calls": len(times),
        "median_ms": float(np.median(times)),
        "min_ms": min(times),
        "p90_ms": float(np.percentile(times, 90)),
    }
    if layers:
        result["layers"] = _layers(model, batch)
    if as_json:
        print_json(result)
        return
    for layer in result.get("layers", ()):
        rate = (
            f"{layer['macs'] / layer['ms'] / 1e6:7.1f} GMAC/s"
            if layer["macs"] * layer["ms"]
            else ""
        )
        print(
            f"{layer['ms']:9.3f} ms {rate:14}  {layer['name']} ({layer['op']}, {layer['kernel']})"
        )
    print(", ".join(f"{name} {shape}" for name, shape in result["shapes"].items()))
    summary = "median {median_ms:.3f} ms, fastest {min_ms:.3f}, 90% within {p90_ms:.3f}"
    print(f"{summary.format_map(result)} ({len(times)} calls)")


def _layers(model: runtime.Model, batch: dict[str, np.ndarray]) -> list[dict[str, Any]]:
    profiles = [model.profile(**batch) for _ in range(_PROFILES)]
    return [
        {
            "name": runs[0].name,
            "op": runs[0].op,
            "kernel": runs[0].kernel,
            "macs": int(runs[0].macs),
            "ms": float(np.median([run.seconds for run in runs])) * 1e3,
        }
        for runs in zip(*profiles, strict=True)
    ]
