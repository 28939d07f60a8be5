"""`qfuse run`."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from qfuse import runtime
from qfuse.cli import feeding
from qfuse.cli.data import Data, Samples, filled
from qfuse.cli.messages import print_json, progress
from qfuse.cli.options import Columns, Encoding, FloatModel, Json, ModelFile, Threads, check_output
from qfuse.errors import QfuseError

Outputs = dict[str, np.ndarray]


def run(
    model_file: ModelFile,
    inputs: Annotated[
        list[str],
        typer.Argument(help="Photos, folders, sentences, text files, .npy or .npz; - reads lines."),
    ],
    top: Annotated[int, typer.Option(min=1, help="How many classes to show.")] = 5,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Save the outputs in this .npz file.")
    ] = None,
    threads: Threads = None,
    as_json: Json = False,
    columns: Columns = None,
    encoding: Encoding = None,
    source: FloatModel = None,
) -> None:
    """Run a quantized model, and print each input's top classes or its outputs."""
    if output is not None:
        check_output(output, model_file, *inputs)
        if output.suffix != ".npz":
            raise QfuseError(
                f"The outputs are saved as .npz, so name {output.with_suffix('.npz')}."
            )
    model = feeding.load_model(model_file, source, threads)
    found = [Data.find_or_quote(item, model.metadata, columns or (), encoding) for item in inputs]
    results, kept = [], []
    for data in found:
        model.reset()  # The samples of one input are one stream.
        for name, outputs in _evaluate(model, feeding.samples_for(model, data)):
            result: dict[str, Any] = {"input": name}
            if classes := _top_classes(outputs, model.metadata, top):
                result["classes"] = classes
            elif as_json:
                result["outputs"] = {key: _plain(array) for key, array in outputs.items()}
            if as_json:
                results.append(result)
            else:
                print(_text(result, outputs))
            if output is not None:
                kept.append(outputs)
    if output is not None:
        np.savez(output, allow_pickle=False, **_joined(kept))
    if as_json:
        print_json(results)


def _evaluate(model: runtime.Model, samples: Samples) -> Iterator[tuple[str, Outputs]]:
    """One sample at a time if the model allows, so that none is padded to another's length."""
    size, count = feeding.fixed_batch_size(model) or 1, len(samples.names)
    for start in progress(range(0, count, size), "Running"):
        rows = range(start, min(start + size, count))
        batch = feeding.arguments(model, samples.take(filled(rows, size)))
        outputs = dict(_flattened(model(**batch), ""))
        for index, row in enumerate(rows):
            own = {k: v[index] if v.shape[:1] == (size,) else v for k, v in outputs.items()}
            yield samples.names[row], own


def _flattened(value: Any, name: str) -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _flattened(item, f"{name}.{key}" if name else str(key))
    elif isinstance(value, tuple | list):
        for index, item in enumerate(value):
            yield from _flattened(item, f"{name or 'output'}.{index}")
    elif value is not None:
        yield name or "output", np.asarray(value)


def _top_classes(outputs: Outputs, metadata: Mapping[str, Any], top: int) -> list[dict[str, Any]]:
    """Nothing, unless the model has class names and gives one score for each."""
    names, logits = metadata.get("classes"), next(iter(outputs.values()), None)
    if not isinstance(names, list) or logits is None or logits.ndim != 1:
        return []
    if len(names) != len(logits):
        raise QfuseError(
            f"The model gives {len(logits)} scores, but has {len(names)} class names. "
            "Quantize it again with the right --classes."
        )
    scores = logits.astype(np.float64)
    if metadata.get("scores") == "sigmoid":
        scores = np.exp(-np.logaddexp(0, -scores))
    elif metadata.get("scores") != "raw" and len(scores) > 1:
        scores = np.exp(scores - np.logaddexp.reduce(scores))
    best = np.argsort(-scores, kind="stable")[:top]
    return [{"index": int(i), "name": str(names[i]), "score": float(scores[i])} for i in best]


def _plain(array: np.ndarray) -> Any:
    """JSON has no infinity or NaN."""
    return np.where(np.isfinite(array), array.astype(object), None).tolist()  # type: ignore[call-overload]


def _text(result: Mapping[str, Any], outputs: Outputs) -> str:
    lines = [f"  {entry['score']:6.3f}  {entry['name']}" for entry in result.get("classes", ())]
    if not lines:
        for name, array in outputs.items():
            numbers = np.array2string(array.ravel(), 200, precision=4, threshold=12)
            lines.append(f"  {name} {list(array.shape)}: {numbers}")
    return "\n".join([result["input"], *lines])


def _joined(samples: list[Outputs]) -> Outputs:
    """An array for each output, or for each output and sample where their shapes differ."""
    joined = {}
    for name in samples[0]:
        arrays = [outputs[name] for outputs in samples]
        if len({array.shape for array in arrays}) == 1:
            joined[name] = np.stack(arrays)
        else:
            joined |= {f"{name}/{index}": array for index, array in enumerate(arrays)}
    return joined
