"""Runs `torch` nodes: the operators that have no native kernel.

A node's `args` and `kwargs` hold plain values as they are, and anything else as a tuple that
starts with its kind: `("tensor", i)` and `("number", i)` for the node's operand `i`,
`("list", *items)`, `("dtype", name)`, `("complex", real, imaginary)`, and `("device",)`,
`("layout",)` and `("memory_format",)` for the CPU's plain dense tensors.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from qfuse.errors import QfuseError
from qfuse.extras import require
from qfuse.ir import Array, Node
from qfuse.ops import Attrs
from qfuse.runtime import preconditions

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_DTYPES = frozenset({"bool", "float32", "complex64", *_INTEGERS})

_ENUMERATIONS = ("ScalarType", "Layout", "MemoryFormat")


def run(node: Node, attrs: Attrs, arrays: Sequence[Array]) -> list[Array]:
    """The outputs of a `torch` node, given its attributes with sizes evaluated."""
    op = _operator(attrs["target"])
    try:
        results = [_array(item) for item in _flatten(call(op, attrs, arrays))]
    except Exception as error:
        raise QfuseError(
            f"PyTorch could not run {attrs['target']} in {node.name}: {str(error)[:300]}. "
            "Use inputs that the float model accepts."
        ) from error
    if [(r.dtype.name, r.ndim) for r in results] != [(v.dtype, v.rank) for v in node.outputs]:
        raise QfuseError(
            f"{attrs['target']} in {node.name} gave other types than when it was captured. "
            "Quantize the model again with this version of PyTorch."
        )
    return results


def call(op: Any, attrs: Attrs, arrays: Sequence[Array]) -> Any:
    """Calls a PyTorch operator on encoded arguments."""
    torch = require("torch")
    args = [_decode(item, arrays, torch) for item in attrs["args"]]
    kwargs = {name: _decode(item, arrays, torch) for name, item in attrs["kwargs"]}
    declared = {argument.name: str(argument.real_type) for argument in _schema(op).arguments}
    given = dict(zip(declared, args, strict=False)) | kwargs
    for name, item in given.items():
        # PyTorch would take any number for one of these, unchecked.
        if isinstance(item, int) and any(kind in declared[name] for kind in _ENUMERATIONS):
            raise ValueError(f"{name} is a number")
    if op.namespace == "aten":
        preconditions.check(op.overloadpacket.__name__, given)
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        return op(*args, **kwargs)


@functools.cache
def _schema(op: Any) -> Any:
    return require("qfuse.torch_internals").schema(op)


@functools.cache
def _operator(target: str) -> Any:
    torch = require("torch")
    try:
        namespace, name, overload = target.split(".")
        op = getattr(getattr(getattr(torch.ops, namespace), name), overload)
        pure = not _schema(op).is_mutable
    except (AttributeError, RuntimeError, ValueError):
        raise QfuseError(
            f"PyTorch has no operator {target}. Import the package that defines it first."
        ) from None
    if not pure:
        raise QfuseError(f"{target} changes its operands, so no model may use it. Quantize again.")
    if "Tensor" not in str(_schema(op)):
        # TorchScript's arithmetic shares these names, and traps on a division by zero.
        raise QfuseError(f"{target} is not an operator on tensors. Quantize again.")
    return op


def _decode(item: Any, arrays: Sequence[Array], torch: Any) -> Any:
    match item:
        case ("tensor", int(index)):
            # A copy, since some operators update an operand unannounced, as batch norm does.
            return torch.from_numpy(np.array(arrays[index], order="C"))
        case ("number", int(index)):
            return arrays[index].item()
        case ("list", *items):
            return [_decode(child, arrays, torch) for child in items]
        case ("dtype", str(name)) if name in _DTYPES:
            return getattr(torch, name)
        case ("complex", real, imaginary):
            return complex(real, imaginary)
        case ("device",):
            return torch.device("cpu")
        case ("layout",):
            return torch.strided
        case ("memory_format",):
            return torch.contiguous_format
        case tuple():
            raise ValueError(f"{item!r} is not an argument")
    return item


def _flatten(result: Any) -> Iterator[Any]:
    if isinstance(result, tuple | list):
        for item in result:
            yield from _flatten(item)
    elif result is not None:
        yield result


def _array(item: Any) -> Array:
    if isinstance(item, int | float):
        return np.asarray(item, np.float32 if isinstance(item, float) else None)
    narrowed = item.float() if item.is_floating_point() else item
    return np.asarray(
        (narrowed.cfloat() if item.is_complex() else narrowed).contiguous().numpy(force=True)
    )
