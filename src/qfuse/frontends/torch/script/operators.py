"""Runs a TorchScript operator, on numbers and containers in Python so that sizes stay dynamic.

A number that comes from data is held as a tensor of one element for as long as possible, and a
traced size, though typed as a tensor, as a number.
"""

import math
import operator
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn import functional

from qfuse.errors import QfuseError
from qfuse.frontends.torch.replay import as_in_evaluation
from qfuse.frontends.torch.script.program import Statement, declared_arguments

NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)

# TorchScript numbers these, in this order.
_ENUMS: dict[str, Sequence[Any]] = {
    "ScalarType": (
        torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float16,
        torch.float32, torch.float64, torch.complex32, torch.complex64, torch.complex128,
        torch.bool, torch.qint8, torch.quint8, torch.qint32, torch.bfloat16,
    ),
    "Layout": (torch.strided, torch.sparse_coo),
    "MemoryFormat": (
        torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d,
    ),
}  # fmt: skip
_TYPE_NAMES: dict[Any, str] = {
    torch.Tensor: "Tensor", bool: "bool", int: "int", torch.SymInt: "int", float: "float",
    str: "str", list: "[]", tuple: "(", dict: "Dict", type(None): "None",
}  # fmt: skip


class ScriptError(Exception):
    """The script raised an exception, or does what this interpreter cannot."""


def as_tensor(item: Any) -> Any:
    if not isinstance(item, NUMBERS):
        return item
    if isinstance(item, bool | torch.SymBool):
        return torch.scalar_tensor(item, dtype=torch.bool)
    is_integer = isinstance(item, int | torch.SymInt)
    return torch.scalar_tensor(item, dtype=torch.int64 if is_integer else torch.float32)


def as_number(item: Any) -> Any:
    return item.item() if isinstance(item, torch.Tensor) else item


def _converter(dtype: torch.dtype, of_number: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda x: x.reshape(()).to(dtype) if torch.is_tensor(x) else of_number(x)


def _either(of_tensors: Callable[..., Any], of_numbers: Callable[..., Any]) -> Callable[..., Any]:
    def apply(*args: Any) -> Any:
        if any(map(torch.is_tensor, args)):
            return of_tensors(*map(as_tensor, args))
        return of_numbers(*args)

    return apply


def _extreme(pick: Callable[..., Any]) -> Callable[..., Any]:
    def apply(*args: Any) -> Any:
        best, *rest = args[0] if len(args) == 1 else args
        for item in rest:
            best = pick(best, item)
        return best

    return apply


def _divide(a: Any, b: Any, mode: str | None = None) -> Any:
    if mode is None:
        return a / b
    return a // b if mode == "floor" or (a >= 0 and b > 0) else torch.sym_int(a / b)


def _tensor(data: Any, dtype: int | None, *placement: Any) -> torch.Tensor:
    return torch.tensor(data, dtype=None if dtype is None else _ENUMS["ScalarType"][dtype])


def _size(x: Any, dim: int | None = None) -> Any:
    return list(as_tensor(x).shape) if dim is None else x.shape[dim]


def _append(items: list[Any], item: Any) -> list[Any]:
    items.append(item)
    return items


def _format(text: str, *args: Any) -> str:
    """Formatting a traced number would fix it, and only messages do that."""
    for arg in args:
        text = text.replace("{}", str(arg) if isinstance(arg, int | float | str) else "?", 1)
    return text


def _raise(message: Any, *kind: Any) -> None:
    raise ScriptError(message)


# These apply whatever their arguments are.
_PYTHON: dict[str, Callable[..., Any]] = {
    "aten::Bool": _converter(torch.bool, lambda x: x if isinstance(x, torch.SymBool) else x != 0),
    "aten::Float": _converter(torch.float32, torch.sym_float),
    "aten::FloatImplicit": _converter(torch.float32, torch.sym_float),
    "aten::Int": _converter(torch.int64, torch.sym_int),
    "aten::IntImplicit": _converter(torch.int64, torch.sym_int),
    "aten::ScalarImplicit": lambda x: x,
    "aten::__contains__": operator.contains,
    "aten::__derive_index": lambda index, start, step: start + index * step,
    "aten::__getitem__": lambda items, key: items[as_number(key)],
    "aten::__interpolate": functional.interpolate,
    "aten::__is__": operator.is_,
    "aten::__isnot__": operator.is_not,
    "aten::__not__": _either(torch.logical_not, torch.sym_not),
    "aten::__range_length": lambda start, stop, step: -((start - stop) // step),
    "aten::_set_item": operator.setitem,
    "aten::append": _append,
    "aten::dict": lambda items=(): dict(items),
    "aten::dim": lambda x: as_tensor(x).dim(),
    "aten::extend": list.extend,
    "aten::format": _format,
    "aten::insert": list.insert,
    "aten::is_floating_point": torch.is_floating_point,
    "aten::item": lambda x: as_tensor(x).reshape(()),
    "aten::items": lambda mapping: list(mapping.items()),
    "aten::keys": list,
    "aten::len": lambda x: x.shape[0] if torch.is_tensor(x) else len(x),
    "aten::list": list,
    "aten::list_with_default": lambda sizes, defaults: sizes,
    "aten::numel": lambda x: as_tensor(x).numel(),
    "aten::pop": lambda items, *key: items.pop(*key),
    "aten::reverse": list.reverse,
    "aten::size": _size,
    "aten::tensor": _tensor,
    "aten::update": dict.update,
    "aten::warn": lambda *args: None,
    "prim::CreateObject": SimpleNamespace,
    "prim::DictConstruct": lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
    # `with` serves only to switch gradients and to profile.
    "prim::Enter": lambda context: None,
    "prim::Exit": lambda context: None,
    "prim::ListConstruct": lambda *items: list(items),
    "prim::ModuleContainerIndex": lambda modules, key: modules.attribute(str(key)),
    "prim::NumToTensor": lambda x: x,
    "prim::Print": lambda *args: None,
    "prim::RaiseException": _raise,
    "prim::TupleIndex": operator.getitem,
    "prim::data": torch.detach,
    "prim::device": lambda x: torch.device("cpu"),
    "prim::dtype": lambda x: _ENUMS["ScalarType"].index(as_tensor(x).dtype),
    "prim::is_cpu": lambda x: True,
    "prim::is_cuda": lambda x: False,
    "prim::is_nested": lambda x: False,
    "prim::layout": lambda x: 0,
    "prim::max": _extreme(_either(torch.maximum, torch.sym_max)),
    "prim::min": _extreme(_either(torch.minimum, torch.sym_min)),
    "prim::requires_grad": lambda x: False,
    "prim::tolist": lambda x, *types: x.tolist(),
    "prim::unchecked_cast": lambda x: x,
}
# These apply to numbers and containers, and leave tensors to ATen.
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge", "neg")},
    **{name: getattr(operator, name) for name in ("mul", "pow", "floordiv", "__and__", "__or__")},
    "add": lambda a, b, alpha=1: a + (b if alpha == 1 else b * alpha),
    "sub": lambda a, b, alpha=1: a - b * alpha,
    "rsub": lambda a, b, alpha=1: b - a * alpha,
    "div": _divide,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "abs": abs,
    "ceil": _either(lambda x: x.ceil().long(), math.ceil),
    "floor": _either(lambda x: x.floor().long(), math.floor),
    "sqrt": _either(torch.sqrt, torch.sym_sqrt),
    "detach": lambda x: x,
    "copy": lambda items: items.copy(),
    "get": lambda mapping, *key: mapping.get(*key),
    "slice": lambda items, *bounds: items[slice(*bounds)],
    "values": lambda mapping: list(mapping.values()),
}


def apply(statement: Statement, args: list[Any], recorded_training: bool) -> Any:
    """The statement's result. `recorded_training` says that a trace has training flags built in."""
    if statement.kind in _PYTHON:
        return _PYTHON[statement.kind](*args)
    if statement.kind == "prim::isinstance":
        names = (name for kind, name in _TYPE_NAMES.items() if isinstance(args[0], kind))
        return _is_among(next(names, "?"), statement.attrs["types"])
    name = statement.kind.partition("::")[2]
    is_tensor = [
        torch.is_tensor(arg) and variable.type == "Tensor"
        for arg, variable in zip(args, statement.inputs, strict=True)
    ]
    if not any(is_tensor):
        if name == "add_" and isinstance(args[0], list):
            args[0] += args[1]
            return args[0]
        if function := _ARITHMETIC.get(name if name.startswith("__") else name.removesuffix("_")):
            return function(*args)
    if statement.op is None:
        raise QfuseError(
            f"The script uses {statement.kind}, which qfuse cannot read. "
            "Quantize the nn.Module that it was made from."
        )
    return _call(statement.op, as_in_evaluation(statement.op, args) if recorded_training else args)


def _is_among(name: str, types: str) -> bool:
    """`types` is a list such as "[Tensor, int[]]"."""
    listed = [entry.strip() for entry in types[1:-1].split(",")]
    if name == "[]":
        return any(entry.endswith("[]") or entry == "list" for entry in listed)
    listed = ["(" if entry == "tuple" else entry for entry in listed if not entry.endswith("[]")]
    return any(entry.startswith(name) for entry in listed)


def _call(op: Any, args: Sequence[Any]) -> Any:
    positional, named = [], {}
    for arg, (name, declared, by_name) in zip(args, declared_arguments(op), strict=True):
        if by_name:
            named[name] = _argument(arg, declared)
        else:
            positional.append(_argument(arg, declared))
    return op(*positional, **named)


def _argument(item: Any, declared: str) -> Any:
    if isinstance(item, list):
        return [_argument(child, declared) for child in item]
    if isinstance(item, torch.device):
        return torch.device("cpu")
    for name, members in _ENUMS.items():
        if name in declared and isinstance(item, int):
            return members[item]
    return as_tensor(item) if "Tensor" in declared else as_number(item)
