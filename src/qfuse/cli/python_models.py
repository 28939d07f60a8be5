"""Gives `run` and `bench` a model whose Python runs, in the form that the runtime's have."""

import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

import qfuse
from qfuse.api.python_module import PythonModule
from qfuse.cli.sources import load_source
from qfuse.errors import QfuseError
from qfuse.frontends.torch import trees
from qfuse.frontends.torch.models import signature_of
from qfuse.frontends.torch.tensors import to_array
from qfuse.ir import Block, Graph, Signature, Value, symbol
from qfuse.runtime import Model
from qfuse.runtime.executor import profiling
from qfuse.runtime.plan import Timing


def load_with_source(path: Path, source: str, threads: int | None) -> Model:
    model = load_source(source).model
    quantized = qfuse.load(path, model=model, threads=threads)
    if isinstance(quantized, PythonModule):
        return PythonModel(quantized, signature_of(model))
    return Model(quantized.graph, threads=threads)


class PythonModel(Model):
    """Its own graph only declares the inputs. The module computes."""

    def __init__(self, module: PythonModule, signature: inspect.Signature) -> None:
        graph = Graph.of(Block(list(_inputs(module, signature))))
        graph.metadata = module.metadata
        super().__init__(graph, threads=1)
        self._module = module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        named = {name: torch.from_numpy(array) for name, array in kwargs.items()}
        leaves: list[Any] = []
        with torch.no_grad():
            result = self._module(*map(torch.from_numpy, args), **named)
        tree = trees.describe_result(result, leaves)
        arrays = [to_array(torch.as_tensor(leaf)) for leaf in leaves]
        return Signature((), tree).unflatten(arrays, classes=False)

    def reset(self) -> None:
        self._module.reset()

    def profile(self, *args: Any, **kwargs: Any) -> list[Timing]:
        """The steps of its graphs, in a first call."""
        self.reset()
        with profiling() as timings:
            self(*args, **kwargs)
        return timings


def _inputs(module: PythonModule, signature: inspect.Signature) -> Iterator[Value]:
    """As in calibration, at any batch size. Without that record, the parameters of `forward`."""
    if "qfuse.inputs" not in module.metadata:
        for name, parameter in signature.parameters.items():
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                yield Value("float32", (), name=name)
        return
    try:
        for name, dtype, shape in module.metadata["qfuse.inputs"]:
            sizes = tuple(int(n) if axis else symbol("batch") for axis, n in enumerate(shape))
            yield Value(np.dtype(str(dtype)).name, sizes, name=str(name))
    except (TypeError, ValueError, OverflowError):
        raise QfuseError("The model's record of its inputs is damaged. Save it again.") from None
