"""Loads the float model that a command-line argument names."""

import functools
import importlib
import inspect
import os
import re
import runpy
import sys
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from qfuse.cli import hubs
from qfuse.cli.data import Data, Samples, mapped
from qfuse.cli.messages import foreign
from qfuse.errors import QfuseError
from qfuse.extras import require

_FORMS = "timm:NAME, hf:NAME, package.module:factory, or an .onnx, .pt2 or TorchScript file"


@dataclass(frozen=True)
class TensorBatches:
    """Batches that are read as they are needed. Their number lets a progress bar show an end."""

    samples: Samples
    count: int
    size: int
    whole: bool
    convert: Callable[[np.ndarray], Any]

    def __len__(self) -> int:
        return self.count if self.samples.are_batches else -(-self.count // self.size)

    def __iter__(self) -> Iterator[Any]:
        for batch in self.samples.batches(self.size, self.count, self.whole):
            yield mapped(self.convert, batch)


@dataclass
class Source:
    model: Any
    parameters: list[str]
    metadata: dict[str, Any] = field(default_factory=dict)
    shape: tuple[int | None, ...] | None = None
    """Of the first input, if the model states it. A dynamic size is None."""
    dtype: str = "float32"
    """Of the first input."""
    is_quantized: bool = False

    def batches(self, data: Data, metadata: dict[str, Any], limit: int, size: int) -> TensorBatches:
        """At most `limit` samples, in batches of `size` unless the model's is fixed."""
        samples = data.samples(metadata, self.parameters, len(self.shape) if self.shape else None)
        fixed = self.shape[0] if self.shape else None
        convert = np.asarray if isinstance(self.model, Path) else require("torch").from_numpy
        count = min(limit, len(samples.names))
        return TensorBatches(samples, count, fixed or size, bool(fixed), convert)


def load_source(name: str) -> Source:
    if os.path.isfile(name):
        return _from_file(Path(name))
    drive, path = os.path.splitdrive(name)  # On Windows a file's path may have a colon too.
    prefix, _, rest = path.partition(":")
    if prefix in ("timm", "hf") and rest:
        model, metadata = (hubs.load_timm if prefix == "timm" else hubs.load_transformer)(rest)
    elif re.fullmatch(r"[\w.]+", rest):
        model, metadata = _from_factory(drive + prefix, rest), {}
    else:
        raise QfuseError(f"{name} is not a file or a model's name. A model is {_FORMS}.")
    return Source(model.eval(), _parameters(model), metadata)


def _from_factory(module: str, attribute: str) -> Any:
    import torch

    is_file = module.endswith(".py")
    # A console script, unlike `python`, does not look for modules where it is run.
    sys.path.insert(0, os.path.dirname(os.path.abspath(module)) if is_file else os.getcwd())
    with foreign(f"{module} cannot be imported", f"A model is {_FORMS}."):
        names = runpy.run_path(module) if is_file else vars(importlib.import_module(module))
    first, *others = attribute.split(".")
    if first not in names:
        raise QfuseError(f"{module} has no {first!r}. Name a function that returns the model.")
    with foreign(f"{module}:{attribute}() failed", "It must return the model, given no arguments."):
        found = functools.reduce(getattr, others, names[first])
        model = found if isinstance(found, torch.nn.Module) else found()
    if not isinstance(model, torch.nn.Module):
        raise QfuseError(f"{module}:{attribute}() gave a {type(model).__name__}, not an nn.Module.")
    return model


def _from_file(path: Path) -> Source:
    if path.suffix.lower() == ".onnx":
        return _from_onnx(path)
    import torch

    members: set[str] = set()
    if zipfile.is_zipfile(path):
        with foreign(f"{path} is damaged"), zipfile.ZipFile(path) as archive:
            members = {Path(member).name for member in archive.namelist()}
    if "archive_format" in members:
        with foreign(f"{path} cannot be loaded as an exported program"), path.open("rb") as file:
            program = torch.export.load(file)
        names = [str(name) for name in program.graph_signature.user_inputs]
        values = {node.name: node.meta.get("val") for node in program.graph.nodes}
        sizes = getattr(values.get(names[0]) if names else None, "shape", ())
        return Source(program, names, shape=tuple(n if isinstance(n, int) else None for n in sizes))
    if "constants.pkl" in members:
        with foreign(f"{path} cannot be loaded as TorchScript"):
            model = torch.jit.load(path, map_location="cpu")
            return Source(model.eval(), _parameters(model))
    if "data.pkl" in members or path.suffix.lower() == ".safetensors":
        raise QfuseError(
            f"{path} holds weights or a pickle, not a model's graph. Write a function that builds "
            "the model and loads them, and name it as package.module:factory."
        )
    raise QfuseError(f"{path} is cut short, or is not a float model. A model is {_FORMS}.")


def _from_onnx(path: Path) -> Source:
    model = require("qfuse.frontends.onnx").OnnxModel(path)
    names = list(model.input_types)
    if not names:
        raise QfuseError(f"{path} takes no input, so there is nothing to calibrate.")
    first = {"shape": model.input_shape(names[0]), "dtype": model.input_types[names[0]]}
    return Source(path, names, is_quantized=model.is_quantized, **first)


def _parameters(model: Any) -> list[str]:
    import torch

    if isinstance(model, torch.jit.ScriptModule):
        forward: Any = model.forward
        return [argument.name for argument in forward.schema.arguments[1:]]
    return [name for name in inspect.signature(model.forward).parameters if name != "labels"]
