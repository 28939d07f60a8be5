"""Fits batches to the inputs that a saved model declares, or makes one up."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from qfuse.cli.arrays import Arrays
from qfuse.cli.data import Data, Samples
from qfuse.errors import QfuseError
from qfuse.extras import require
from qfuse.ir.sizes import evaluate, symbols_in
from qfuse.passes import journal
from qfuse.runtime import Model, load
from qfuse.runtime.input_ranges import RangeCheck


def load_model(path: Path, source: str | None, threads: int | None) -> Model:
    """Only a `source`, the float model, needs PyTorch."""
    if source is not None:
        model: Model = require("qfuse.cli.python_models").load_with_source(path, source, threads)
        return model
    try:
        return load(path, threads=threads)
    except QfuseError as error:
        raise QfuseError(str(error).replace("qfuse.load(path, model=...)", "--model")) from None


def samples_for(model: Model, data: Data) -> Samples:
    names = [spec.name for spec in model.inputs]
    return data.samples(model.metadata, names, len(model.inputs[0].shape))


def fixed_batch_size(model: Model) -> int | None:
    first = model.inputs[0].shape[:1]
    return first[0] if first and isinstance(first[0], int) else None


def arguments(model: Model, batch: Arrays) -> dict[str, np.ndarray]:
    """By name. An integer array takes the model's integer type, if its values fit."""
    types = {spec.name: np.dtype(spec.dtype) for spec in model.inputs}
    named = batch if isinstance(batch, dict) else dict(zip(types, batch, strict=False))
    result = {name: array for name, array in named.items() if name in types}
    for name, array in result.items():
        if {array.dtype.kind, types[name].kind} <= set("biu"):
            cast = array.astype(types[name])
            result[name] = cast if np.array_equal(cast, array) else array
    return result


def made_up(model: Model, shapes: Sequence[str], batch_size: int = 1) -> dict[str, np.ndarray]:
    """Noise within calibration's range for float inputs, and ones for the others."""
    rng, batch, limits = np.random.default_rng(0), {}, RangeCheck(model.metadata).limits
    if not shapes and not any(spec.shape for spec in model.inputs) and not model.graph.outputs:
        raise QfuseError("The file does not tell the shapes of its inputs. Give one, or --shape.")
    if len(shapes) not in (0, 1, len(model.inputs)):
        names = ", ".join(spec.name for spec in model.inputs)
        raise QfuseError(f"Give --shape once, or once for each input: {names}.")
    for index, spec in enumerate(model.inputs):
        if shapes:
            shape = parse_sizes(shapes[index % len(shapes)], "--shape", "1x3x224x224")
        else:
            shape = _usual_shape(model, index, batch_size)
        dtype = np.dtype(spec.dtype)
        try:
            if spec.name in limits:
                array = limits[spec.name].noise(shape, rng)
            else:
                array = rng.standard_normal(shape) if dtype.kind == "f" else np.ones(shape)
        except (MemoryError, ValueError):
            raise QfuseError(f"An input of shape {shape} is too large for memory.") from None
        batch[spec.name] = np.asarray(array, dtype)
    return batch


def parse_sizes(text: str, option: str, example: str) -> list[int]:
    sizes = re.split(r"\s*[x×,]\s*", text.strip("()[] ").lower())
    if not all(size.isdecimal() and int(size) > 0 for size in sizes):
        raise QfuseError(f"{option} takes positive sizes such as {example}, not {text!r}.")
    return [int(size) for size in sizes]


def _usual_shape(model: Model, index: int, batch_size: int) -> list[int]:
    """Dynamic sizes other than the batch's are those of calibration, if the file has them."""
    shape, seen = model.graph.body.params[index].shape, dict(journal.read(model.graph, "sizes"))
    if not symbols_in(shape[1:]) <= seen.keys():
        spec = model.inputs[index]
        raise QfuseError(
            f"The input {spec.name} has a dynamic shape, {list(spec.shape)}. Give --shape, "
            "such as --shape 1x3x224x224."
        )
    first = [size if isinstance(size, int) else batch_size for size in shape[:1]]
    return first + [evaluate(size, seen) for size in shape[1:]]
