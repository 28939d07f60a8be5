"""Runs a model that another tool quantized, with the scales and weights that it has."""

from collections.abc import Sequence
from typing import Any

import torch

from qfuse.api.batches import Feeder
from qfuse.api.module import QuantizedModule
from qfuse.api.tensors import flat_inputs
from qfuse.compiler import lower_imported
from qfuse.errors import QfuseError
from qfuse.frontends.torch.quantized import Grid, as_importable, capture_quantized
from qfuse.frontends.torch.quantized.legacy import LegacyModel
from qfuse.runtime.machine import check_threads
from qfuse.torch_internals import tree_leaves, tree_map


def from_quantized(model: Any, example: Any, *, threads: int | None = None) -> QuantizedModule:
    """Fuses and lowers torchao's converted graph, or a model with `quantized::` operators.

    `example` is one batch. It gives the inputs' types and shapes; nothing is calibrated.
    """
    check_threads(threads)
    source = as_importable(model)
    call = next(Feeder(source).calls([example]), None)
    if call is None:
        raise QfuseError("The example is empty. Pass one batch of real inputs.")
    args, kwargs = tree_map(_floats, (call.args, call.kwargs))
    if isinstance(source, LegacyModel):
        bound = source.forward.__signature__.bind(*call.args, **call.kwargs)  # type: ignore[attr-defined]
        source.input_grids = _grids(tree_leaves(list(bound.arguments.values())))
    captured = capture_quantized(source, args, kwargs)
    stages = lower_imported(captured, flat_inputs(captured, args, kwargs))
    lowered = stages["lowered"]
    if isinstance(source, LegacyModel) and any(source.input_grids):
        grids = [grid and [grid.scale, grid.zero_point] for grid in source.input_grids]
        lowered.metadata["qfuse.input_grids"] = grids
    return QuantizedModule(lowered, stages=stages, threads=threads)


def _floats(item: Any) -> Any:
    return item.dequantize() if isinstance(item, torch.Tensor) and item.is_quantized else item


def _grids(leaves: Sequence[Any]) -> list[Grid | None]:
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    return [Grid.of_tensor(tensor) if tensor.is_quantized else None for tensor in tensors]
