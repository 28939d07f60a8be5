"""What each attribute may hold, so that shape rules and the planner never see another type."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

from qfuse.format.rules import MAX_RANK, MAX_SIZE, Damaged, brief, check
from qfuse.ir import Node, Size
from qfuse.ops import DTYPES, FUNCTIONS
from qfuse.ops.movement import PAD_MODES
from qfuse.ops.registry import REQUIRED

Kind: TypeAlias = Callable[[Any], bool]


def _integer(item: Any) -> bool:
    return type(item) is int and abs(item) <= MAX_SIZE


def _int64(item: Any) -> bool:
    return type(item) is int and -(2**63) <= item < 2**63


def _positive(item: Any) -> bool:
    return _integer(item) and item > 0


def is_dim(item: Any) -> bool:
    return isinstance(item, Size) or _integer(item)


def _flag(item: Any) -> bool:
    return type(item) is bool


def _number(item: Any) -> bool:
    return type(item) in (float, bool) or _int64(item)


def _finite(item: Any) -> bool:
    return _number(item) and math.isfinite(item)


def _text(item: Any) -> bool:
    return type(item) is str


def _anything(item: Any) -> bool:
    return item is not REQUIRED


def _one_of(names: Any) -> Kind:
    return lambda item: _text(item) and item in names


def _optional(kind: Kind) -> Kind:
    return lambda item: item is None or kind(item)


def _each(kind: Kind, most: float = MAX_RANK) -> Kind:
    return lambda item: type(item) is tuple and len(item) <= most and all(map(kind, item))


def _pair(first: Kind, second: Kind) -> Kind:
    return lambda item: (
        type(item) is tuple and len(item) == 2 and first(item[0]) and second(item[1])
    )


_BOUND: Kind = lambda item: _number(item) and not math.isnan(item)  # noqa: E731

# By an attribute's name, or by `operator.name` where one operator differs.
KINDS: dict[str, Kind] = {
    **dict.fromkeys(["align_corners", "causal", "ceil_mode", "count_padding"], _flag),
    **dict.fromkeys(["exact", "keepdim", "log", "rms"], _flag),
    **dict.fromkeys(["axis", "carried", "step"], _integer),
    **dict.fromkeys(["length", "start"], is_dim),
    **dict.fromkeys(["eps", "factor", "parameter", "scale"], _number),
    **dict.fromkeys(["kernel", "shape", "size", "stride"], _each(is_dim)),
    **dict.fromkeys(["axes", "output_padding"], _each(_integer)),
    **dict.fromkeys(["symbol", "target"], _text),
    **dict.fromkeys(["conv.stride", "conv_transpose.stride", "dilation"], _each(_positive)),
    **dict.fromkeys(["avg_pool.padding", "max_pool.padding"], _each(_integer)),
    "activation": _optional(_one_of(FUNCTIONS)),
    "args": _each(_anything, math.inf),
    "clamp": _optional(_pair(_BOUND, _BOUND)),
    "clamp.clamp": _pair(_BOUND, _BOUND),
    "divisor": _optional(lambda item: _integer(item) and item != 0),
    "dtype": _one_of(DTYPES),
    "factors": _optional(_each(_finite)),
    "groups": _positive,
    "inner_quant": _optional(_pair(_finite, _integer)),
    "kwargs": _each(_pair(_text, _anything), math.inf),
    "mode": _one_of(PAD_MODES),
    "pad.value": _number,
    "padding": _each(_pair(is_dim, is_dim)),
    "site": _anything,
    "size.value": lambda item: isinstance(item, Size) or _int64(item),
    "weights": _pair(_number, _number),
}
_PER_SPATIAL_AXIS = ("dilation", "factors", "kernel", "output_padding", "padding", "size", "stride")


def kind_of(op: str, name: str) -> Kind:
    return KINDS.get(f"{op}.{name}") or KINDS[name]


def check_attributes(node: Node) -> None:
    for name, item in node.attrs.items():
        if not kind_of(node.op, name)(item):
            shown = "missing" if item is REQUIRED else brief(item)
            raise Damaged(f"the {name} of a {node.op} node is {shown}")
        if name in _PER_SPATIAL_AXIS and item is not None and node.op != "pad":
            fits = node.operands and len(item) == node.operands[0].rank - 2
            check(fits, f"the {name} of a {node.op} node does not fit its input's axes")
