"""Turns one operator call into a constant, native nodes or, failing that, a `torch` node."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from qfuse.frontends.torch.builder import Builder, Translation
from qfuse.frontends.torch.errors import Unsupported, need
from qfuse.frontends.torch.symbols import Symbols, Unbound
from qfuse.frontends.torch.tensors import dtype_name, narrow, to_array
from qfuse.ir import Node, Size, Source, Value, constant
from qfuse.ir.sizes import Shape
from qfuse.ops.registry import ShapeError, agree
from qfuse.runtime import fallback
from qfuse.torch_internals import schema, tree_leaves, tree_map

# They only arrange operands for the node that does the work, so reports do not list them.
_HELPERS = frozenset({"arange", "bind", "cast", "expand", "permute", "reshape", "size", "slice"})
_PLAIN_NAMES = {"numpy_T": "permute", "_to_copy": "to", "_unsafe_view": "view"}


@dataclass(frozen=True)
class OpCall:
    """A pure operator on values, sizes and numbers. `expected` is the result as traced.

    `used` holds the positions of the results that something reads.
    """

    op: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    expected: Any
    used: frozenset[int]
    module: str

    @property
    def name(self) -> str:
        return str(self.op.overloadpacket.__name__)

    @property
    def key(self) -> str:
        return f"{self.op.namespace}.{self.name}"

    @property
    def is_constant(self) -> bool:
        # Memory that nothing has written yet is left to the translation, which zeroes it.
        if torch.Tag.nondeterministic_seeded in self.op.tags or "empty" in self.name:
            return False
        return not any(
            isinstance(leaf, Size) or (isinstance(leaf, Value) and leaf.data is None)
            for leaf in tree_leaves((self.args, self.kwargs))
        )

    def source(self, name: str) -> Source:
        plain = _PLAIN_NAMES.get(name, name).strip("_").removeprefix("native_")
        return Source(plain.removesuffix("_with_indices"), self.module)


def fold(call: OpCall, symbols: Symbols) -> Any:
    """The result of a call on constants, as PyTorch computes it."""
    operands: list[Value] = []
    attrs = _encode_call(call, operands)
    result = fallback.call(call.op, attrs, [v.data for v in operands if v.data is not None])
    for real, traced in zip(tree_leaves(result), tree_leaves(call.expected), strict=False):
        if torch.is_tensor(real) and torch.is_tensor(traced):
            symbols.adopt(traced.shape, tuple(real.shape))
    return tree_map(lambda x: constant(to_array(x)) if torch.is_tensor(x) else x, result)


def native(call: OpCall, translation: Translation, symbols: Symbols) -> tuple[Any, list[Node]]:
    """The call's result and the nodes that compute it. Raises `Unsupported` if it cannot."""
    builder = Builder(call.name, call.expected, symbols)
    try:
        args, kwargs = _by_schema(call)
        try:
            inspect.signature(translation).bind(builder, *args, **kwargs)
        except TypeError:
            raise Unsupported("this form of it is not native") from None
        result = _checked(call, builder, translation(builder, *args, **kwargs))
    except (Unsupported, ShapeError, Unbound) as error:
        for node in builder.nodes:
            node.detach()
        data_dependent = isinstance(error, Unbound)
        raise Unsupported("its size depends on the data" if data_dependent else error) from None
    attribute(builder.nodes, call.source(builder.name))
    return result, builder.nodes


def attribute(nodes: list[Node], source: Source) -> None:
    """Names the source operator on those of its nodes that do the work."""
    for node in nodes:
        node.sources = ()
    for node in [node for node in nodes if node.op not in _HELPERS] or nodes[-1:]:
        node.sources = (source,)


def _by_schema(call: OpCall) -> tuple[list[Any], dict[str, Any]]:
    """Every argument that may be positional in its place, with defaults filled in."""
    args, kwargs = list(call.args), dict(call.kwargs)
    for declared in schema(call.op).arguments[len(args) :]:
        if not declared.kwarg_only:
            args.append(kwargs.pop(declared.name, declared.default_value))
    return tree_map(lambda leaf: leaf, args), kwargs


def _checked(call: OpCall, builder: Builder, result: Any) -> Any:
    """The result, once it is seen to have the types that PyTorch traced."""
    several = isinstance(call.expected, tuple | list)
    values = list(result) if isinstance(result, tuple | list) else [result]
    need(all(index < len(values) for index in call.used), "only its first result is native")
    for value, traced in zip(values, call.expected if several else [call.expected], strict=False):
        if torch.is_tensor(traced) and value.quant is None:
            builder.symbols.adopt(traced.shape, value.shape)
            shape = builder.shape_of(traced)
            fits = value.rank == len(shape) and all(map(agree, value.shape, shape))
            need(fits and value.dtype == dtype_name(traced.dtype), "this form of it is not native")
            if value.producer in builder.nodes:
                # Tracing knows which sizes are equal, so its spelling of them is the better one.
                value.shape = shape
    return values if several else values[0]


def through_pytorch(call: OpCall, reason: str, symbols: Symbols) -> tuple[Any, Node]:
    operands: list[Value] = []
    attrs = {"target": str(call.op), **_encode_call(call, operands)}
    result = tree_map(lambda x: x if x is None else traced_value(x, symbols), call.expected)
    outputs = [value for value in tree_leaves(result) if value is not None]
    source = call.source(call.name)
    why = f"{source.op} runs in PyTorch: {reason}"
    return result, Node("torch", operands, outputs, attrs, sources=[source], reason=why)


def traced_value(traced: Any, symbols: Symbols) -> Value:
    """A value of the traced type, for a node that binds whichever of its sizes are new."""
    if isinstance(traced, torch.Tensor):
        shape: Shape = tuple(map(symbols.bind, traced.shape))
        return Value(dtype_name(traced.dtype), shape)
    if isinstance(traced, bool | torch.SymBool):
        return Value("bool", ())
    return Value("int64" if isinstance(traced, int | torch.SymInt) else "float32", ())


def _encode_call(call: OpCall, operands: list[Value]) -> dict[str, Any]:
    """The arguments in the form that `qfuse.runtime.fallback` decodes."""
    types = {argument.name: str(argument.type) for argument in schema(call.op).arguments}

    def encode(item: Any, declared: str) -> Any:
        if isinstance(item, Value):
            operands.append(item)
            return ("tensor" if "Tensor" in declared else "number", len(operands) - 1)
        if isinstance(item, list | tuple):
            return ("list", *(encode(child, declared) for child in item))
        if isinstance(item, torch.dtype):
            return ("dtype", dtype_name(item))
        if isinstance(item, torch.device | torch.layout | torch.memory_format):
            return (type(item).__name__,)
        if isinstance(item, complex):
            return ("complex", item.real, item.imag)
        if isinstance(item, float) and abs(item) > 1e38:
            return narrow(item, "float32").item()
        need(isinstance(item, int | float | str | Size | None), f"it takes a {type(item).__name__}")
        return item

    return {
        "args": tuple(map(encode, call.args, types.values())),
        "kwargs": tuple((name, encode(item, types[name])) for name, item in call.kwargs.items()),
    }
