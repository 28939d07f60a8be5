"""ONNX's element types, and the few that the graph computes in."""

import numpy as np
from onnx import TensorProto, helper

from qfuse.ops.graph_builder import Unsupported

# Integers that are held as int32, with their lowest and highest values.
NARROW = {
    "int2": (-2, 1), "uint2": (0, 3), "int4": (-8, 7), "uint4": (0, 15),
    "int8": (-128, 127), "int16": (-32768, 32767), "uint16": (0, 65535),
}  # fmt: skip
HELD_AS = {
    **dict.fromkeys(["float32", "float16", "bfloat16", "float64"], "float32"),
    **{name: name for name in ("bool", "uint8", "int32", "int64")},
    **dict.fromkeys(NARROW, "int32"),
}


def type_name(element_type: int) -> str:
    """NumPy's name for an element type that qfuse can compute on."""
    name = np.dtype(helper.tensor_dtype_to_np_dtype(element_type)).name
    if name not in HELD_AS:
        spelled = TensorProto.DataType.Name(element_type).lower()
        raise Unsupported(f"it has elements of type {spelled}")
    return name
