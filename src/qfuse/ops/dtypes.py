"""Which dtypes each operand may have. Codes count as float32."""

import numpy as np

from qfuse.ir import Node, Value
from qfuse.ops.registry import OPERATORS, operand, require

# What native operators compute on. Other dtypes exist only between PyTorch's operators.
DTYPES = ("float32", "bool", "uint8", "int32", "int64")

_ANY = "reshape permute expand slice pad index cat resize_nearest where cast eq ne lt le amax amin"
# By `operator.operand`, by operand, or by operator. Whatever is not listed takes float32.
_ACCEPTED: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(f"{_ANY} argmax add mul maximum minimum".split(), DTYPES),
    **dict.fromkeys(["and", "or"], DTYPES[1:]),
    **dict.fromkeys(["floor_divide", "remainder"], DTYPES[2:]),
    **dict.fromkeys(["sum", "cumsum"], ("float32", "int64")),
    **dict.fromkeys(["ids", "indices"], ("int64",)),
    **dict.fromkeys(["zero_point", "row_zero_point"], ("int32",)),
    **dict.fromkeys(["linear.x", "table"], ("float32", "uint8")),
    "condition": ("bool",),
    "dequantize_rows.x": ("uint8",),
}


def real_dtype(value: Value) -> str:
    return value.dtype if value.quant is None else "float32"


def verify_dtypes(node: Node) -> None:
    for index, value in enumerate(node.inputs):
        name = OPERATORS[node.op].operand_name(index)
        keys = [key for key in (f"{node.op}.{name}", name, node.op) if key in _ACCEPTED]
        if value is not None:
            accepted = _ACCEPTED[keys[0]] if keys else ("float32",)
            require(real_dtype(value) in accepted, f"{name} cannot be {value.dtype}")
    if node.op == "cat" or operand(node, "b"):
        alike = node.operands if node.op == "cat" else node.operands[:2]
        dtypes = sorted(set(map(real_dtype, alike)))
        require(len(dtypes) == 1, f"it mixes {' and '.join(dtypes)}")
    if node.op == "lookup":
        x, table = node.operands
        require(x.quant and table.dtype == node.output.dtype, "it needs codes and a like table")
    if real_dtype(node.output) != "float32":
        _verify_integer_attributes(node)


def _verify_integer_attributes(node: Node) -> None:
    attrs, dtype = node.attrs, node.output.dtype
    require(not (attrs.get("activation") or attrs.get("clamp")), "integers have no epilogue")
    whole = all(abs(w) < 2**63 and w == int(w) for w in attrs.get("weights", ()))
    require(whole, "integers have whole weights")
    if node.op == "pad" and dtype != "bool":
        limits = np.iinfo(dtype)
        require(limits.min <= attrs["value"] <= limits.max, f"its value is no {dtype}")
