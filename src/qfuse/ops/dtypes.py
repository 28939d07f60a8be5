"""Checks operands against their declared types. Codes count as float32."""

from collections.abc import Sequence

from qfuse.ir import ChannelQuantParams, Node, Value
from qfuse.ops.registry import DTYPES as DTYPES
from qfuse.ops.registry import require


def real_dtype(value: Value) -> str:
    return value.dtype if value.quant is None else "float32"


def require_alike(values: Sequence[Value]) -> None:
    dtypes = sorted(set(map(real_dtype, values)))
    require(len(dtypes) == 1, f"it mixes {' and '.join(dtypes)}")


def verify_dtypes(node: Node) -> None:
    for index, value in enumerate(node.inputs):
        name, accepts, *_ = node.operator.operand_at(index)
        if value is None:
            continue
        if value.quant is None or isinstance(value.quant, ChannelQuantParams):
            given = value.dtype if value.quant is None else "weight"
            require(given in accepts, f"{name} cannot be {value.dtype}")
        else:
            require("codes" in accepts, f"{name} cannot be codes")
    if real_dtype(node.output) != "float32":
        has_epilogue = node.attrs.get("activation") or node.attrs.get("clamp")
        require(not has_epilogue, "integers have no epilogue")
