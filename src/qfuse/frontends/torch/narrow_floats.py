"""Casts to float16, bfloat16 and 8-bit floats, where the model means their rounding.

Every float in a graph is float32. That only adds precision to a model that works in a narrow type
throughout. But a model that casts to one itself gets the rounding, also of its arithmetic there.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import fx

from qfuse.frontends.torch.builder import Builder
from qfuse.frontends.torch.mutation import is_operator
from qfuse.ir import Value
from qfuse.torch_internals import outside_tracing, schema

_AUTOCAST = "qfuse.autocast_types"


def note_autocast(before: fx.GraphModule, after: fx.GraphModule) -> None:
    """Tracing again spells out autocast's casts, which are for speed and not for their rounding."""
    nodes = before.graph.nodes
    regions = (n.args for n in nodes if getattr(n.target, "__name__", "") == "wrap_with_autocast")
    after.meta[_AUTOCAST] = {dtype or torch.bfloat16 for _, dtype, on, *_ in regions if on}


class NarrowFloats:
    """Follows narrow tensors from their casts, through views and arithmetic on each element."""

    def __init__(
        self, inputs: Iterable[Any], constants: Iterable[Any], meta: dict[str, Any]
    ) -> None:
        weights = [x for x in constants if torch.is_tensor(x) and x.is_floating_point()]
        largest = sorted(weights, key=torch.numel)[-1:]
        self.own_types = {tensor.dtype for tensor in (*inputs, *largest)} | meta.get(
            _AUTOCAST, set()
        )
        self.followed: set[fx.Node] = set()

    def rounded(self, b: Builder, node: fx.Node, result: Any) -> Any:
        """The node's result as its traced type would hold it."""
        dtype = _dtype(node)
        is_narrow = dtype is not None and dtype.is_floating_point and dtype.itemsize < 4
        if not is_narrow or dtype in self.own_types or not is_operator(node.target):
            return result
        target: Any = node.target
        name = target.overloadpacket.__name__.strip("_")
        operands = node.all_input_nodes
        source = operands[-1] if name == "copy" else next(iter(operands), None)
        casts = name in ("to", "to_copy", "type_as", "copy") and source and _dtype(source) != dtype
        continues = not self.followed.isdisjoint(operands)
        computes = torch.Tag.pointwise in target.tags
        is_view = any(returned.alias_info for returned in schema(target).returns)
        if casts or not operands or (continues and (computes or is_view)):
            self.followed.add(node)
        changes = node in self.followed and (casts or computes or not is_view)
        return _nearest(b, result, dtype) if changes else result


def _dtype(node: fx.Node) -> Any:
    return getattr(node.meta.get("val"), "dtype", None)


def _nearest(b: Builder, x: Value, dtype: torch.dtype) -> Value:
    if dtype in (torch.float16, torch.bfloat16):
        return b.op(f"round_{str(dtype).removeprefix('torch.')}", x)
    limits = torch.finfo(dtype)
    with outside_tracing():
        digits = next(n for n in range(8) if torch.tensor(1 + 0.5 ** (n + 1)).to(dtype).item() == 1)
        overflow = torch.tensor(2 * limits.max).to(dtype).item()
    magnitude = b.op("clamp", b.op("abs", x), clamp=(limits.tiny, 2 * limits.max))
    step = b.op("exp2", b.add(b.op("floor", b.op("log2", magnitude)), -digits))
    y = b.mul(b.op("round", b.op("div", x, step)), step)
    overflows = b.op("lt", b.cast(limits.max, "float32"), b.op("abs", y))
    return b.op("where", b.op("copysign", b.cast(overflow, "float32"), y), y, overflows)
