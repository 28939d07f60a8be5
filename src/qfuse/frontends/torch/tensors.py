"""Between PyTorch's tensors and the graph's arrays, where every float is float32."""

import numpy as np
import torch

from qfuse.errors import QfuseError
from qfuse.ir import Array
from qfuse.ops.graph_builder import narrow as narrow


def dtype_name(dtype: torch.dtype) -> str:
    if dtype.is_floating_point:
        return "float32"
    name = "complex64" if dtype.is_complex else str(dtype).removeprefix("torch.")
    if not hasattr(np, name):
        raise QfuseError(
            f"The model holds {dtype} tensors. If it is quantized already, use from_quantized."
        )
    return name


def dense(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_nested:
        raise QfuseError("A nested tensor has no one shape. Pad it, and pass a mask beside it.")
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def to_array(tensor: torch.Tensor, *, copy: bool = False) -> Array:
    dtype = dtype_name(tensor.dtype)
    if tensor.is_meta:
        raise QfuseError("The model has tensors on the meta device. Load its weights first.")
    tensor = dense(tensor)
    if tensor.is_floating_point() and tensor.dtype != torch.float64:
        tensor = tensor.float()
    array = narrow(tensor.numpy(force=True), dtype)
    return array.copy() if copy else array


def float_type(tensors: list[torch.Tensor]) -> str:
    """The dtype of the first float tensor."""
    floats = (str(t.dtype).removeprefix("torch.") for t in tensors if t.is_floating_point())
    return next(floats, "float32")
