"""Between a PyTorch call and a graph's flat arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from qfuse.errors import QfuseError
from qfuse.frontends.torch.tensors import to_array
from qfuse.ir import Array, Graph
from qfuse.passes import journal
from qfuse.runtime.arguments import call_leaves


def flat_inputs(graph: Graph, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Array]:
    """The arguments' arrays, without a copy where they are float32 or integers on the CPU."""
    leaves = call_leaves(graph, args, kwargs)
    try:
        if graph.signature.float_type == "float32":
            return [leaf.numpy() for leaf in leaves]
    except (AttributeError, TypeError, RuntimeError):
        pass
    return [_array(graph, index, leaf) for index, leaf in enumerate(leaves)]


def _array(graph: Graph, index: int, leaf: Any) -> Array:
    param, float_type = graph.body.params[index], graph.signature.float_type
    if isinstance(leaf, np.ndarray | np.generic):
        return np.asarray(leaf, np.float32 if leaf.dtype == float_type else None)
    if not isinstance(leaf, torch.Tensor):
        if param.rank == 0 and isinstance(leaf, int | float):
            return np.asarray(leaf, param.dtype)
        raise QfuseError(
            f"The input {param.name!r} is of type {type(leaf).__name__}. Pass a tensor, as in "
            "calibration."
        )
    if leaf.is_quantized:
        return _dequantized(graph, index, leaf)
    dtype = str(leaf.dtype).removeprefix("torch.")
    if leaf.is_floating_point() and dtype not in (float_type, "float32"):
        expected = float_type if param.is_float else param.dtype
        raise QfuseError(
            f"The input {param.name!r} is {dtype}, but the model was quantized for {expected}. "
            f"Convert it to {expected}."
        )
    return to_array(leaf)


def _dequantized(graph: Graph, index: int, leaf: torch.Tensor) -> Array:
    """An imported model may take quantized tensors, but only with the scales of its example."""
    grids = graph.metadata.get("qfuse.input_grids")
    grid = None
    if leaf.qscheme() is torch.per_tensor_affine:
        grid = [leaf.q_scale(), leaf.q_zero_point() + 128 * (leaf.dtype is torch.qint8)]
    if not (isinstance(grids, list) and grid and grids[index : index + 1] == [grid]):
        raise QfuseError(
            f"The input {graph.body.params[index].name!r} is quantized with a scale that the "
            "model was not made for. Pass floats, or import the model again on this example."
        )
    return to_array(leaf.dequantize())


def structured_outputs(graph: Graph, arrays: Sequence[Array]) -> Any:
    """The model's result: tensors of its own float type, in its own containers."""
    tensors = [torch.from_numpy(_shareable(array)) for array in arrays]
    if graph.signature.float_type != "float32" or "qfuse.wider_outputs" in graph.metadata:
        usual = getattr(torch, graph.signature.float_type)
        wider = {
            index: torch.float64 if size == 8 else torch.float32
            for index, size in journal.read(graph, "wider_outputs")
        }
        tensors = [
            tensor.to(wider.get(index, usual)) if tensor.is_floating_point() else tensor
            for index, tensor in enumerate(tensors)
        ]
    return graph.signature.unflatten(tensors)


def _shareable(array: Array) -> Array:
    flags = array.flags
    return array if flags.writeable and flags.c_contiguous else np.array(array, order="C")
