"""Between PyTorch's tensors and the graph's arrays, where every float is float32."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from qfuse.errors import QfuseError
from qfuse.ir import Array
from qfuse.ops.graph_builder import narrow as narrow
from qfuse.torch_internals import tree_map_only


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


def same(ours: Any, theirs: Any, tolerance: float = 1e-5) -> bool:
    """Whether two results agree: containers in form, and tensors or arrays within rounding."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return list(ours) == list(theirs) and same([*ours.values()], [*theirs.values()], tolerance)
    if isinstance(ours, tuple | list) and isinstance(theirs, tuple | list):
        pairs = zip(ours, theirs, strict=False)
        return len(ours) == len(theirs) and all(same(*pair, tolerance) for pair in pairs)
    if all(isinstance(item, np.ndarray | torch.Tensor | float) for item in (ours, theirs)):
        a, b = (to_array(x) if torch.is_tensor(x) else np.asarray(x) for x in (ours, theirs))
        return _close(a, b, tolerance)
    return ours is theirs or (type(ours) is type(theirs) and (ours == theirs) is True)


def _close(ours: Array, theirs: Array, tolerance: float) -> bool:
    if ours.shape != theirs.shape or ours.dtype.kind not in "fc":
        return np.array_equal(ours, theirs)
    # Masks would make any error look small.
    peak = np.abs(theirs[np.abs(theirs) < 1e30]).max(initial=0)
    return np.allclose(ours, theirs, tolerance, tolerance * peak + 1e-6, equal_nan=True)


def digests(tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """What tells one model's weights from any other's."""
    return {
        name: hashlib.blake2b(to_array(tensor).tobytes(), digest_size=8).hexdigest()
        for name, tensor in tensors.items()
    }


def check_weights(actual: Mapping[str, str], expected: Mapping[str, str]) -> None:
    """Raises unless the digests of a float model are those of the one that was quantized."""
    for name in {**expected, **actual}:
        if actual.get(name) != expected.get(name):
            cause = "has other values in" if name in expected else "has an extra tensor,"
            raise QfuseError(
                f"`model` is not the model that was quantized: it "
                f"{cause if name in actual else 'lacks'} {name!r}. Pass the same model with the "
                "same weights, or quantize this one."
            )


def copied(value: Any) -> Any:
    """The value in containers of its own, with copies of its tensors."""
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), value)
