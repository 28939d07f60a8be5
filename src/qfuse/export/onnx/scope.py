"""Writes the nodes of one ONNX graph or subgraph, with tensors that support arithmetic."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper

from qfuse.ir import Array, Dim, GroupQuantParams, QuantParams, Size, Value
from qfuse.ir.quant import LEVELS
from qfuse.ir.sizes import Application
from qfuse.ops.nibbles import block_selectors, to_nibbles

_COMPARISONS = {"eq": "Equal", "lt": "Less", "le": "LessOrEqual"}
Operand: TypeAlias = "Tensor | Array | np.floating[Any] | float"


def element_type(dtype: str) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


@dataclass(frozen=True, eq=False)
class Tensor:
    """A named ONNX value. In arithmetic, a number or an array takes the tensor's dtype."""

    writer: Writer
    name: str
    dtype: str

    def apply(self, op: str, *others: Any, dtype: str | None = None, **attrs: Any) -> Tensor:
        return self.writer.scope.emit(op, self, *others, dtype=dtype or self.dtype, **attrs)

    def like(self, other: Any) -> Tensor:
        if isinstance(other, Tensor):
            return other
        return self.writer.scope.constant(np.asarray(other, self.dtype))

    def combine(self, op: str, other: Any) -> Tensor:
        return self.apply(op, self.like(other))

    def compare(self, relation: str, other: Any) -> Tensor:
        if relation == "ne":
            return self.compare("eq", other).apply("Not")
        return self.apply(_COMPARISONS[relation], self.like(other), dtype="bool")

    def cast(self, dtype: str) -> Tensor:
        if dtype == self.dtype:
            return self
        return self.apply("Cast", dtype=dtype, to=element_type(dtype))

    def where(self, condition: Tensor, otherwise: Any) -> Tensor:
        return condition.apply("Where", self, self.like(otherwise), dtype=self.dtype)

    def clip(self, low: Any, high: Any) -> Tensor:
        return self.combine("Max", low).combine("Min", high)

    def unsqueeze(self, *axes: int) -> Tensor:
        return self.apply("Unsqueeze", np.array(axes, np.int64)) if axes else self

    def reduce(self, op: str, axes: Sequence[int], keep: bool = False) -> Tensor:
        return self.apply(op, np.array(axes, np.int64), keepdims=int(keep)) if axes else self

    def __add__(self, other: Operand) -> Tensor:
        return self.combine("Add", other)

    def __sub__(self, other: Operand) -> Tensor:
        return self.combine("Sub", other)

    def __mul__(self, other: Operand) -> Tensor:
        return self if isinstance(other, int | float) and other == 1 else self.combine("Mul", other)

    def __truediv__(self, other: Operand) -> Tensor:
        return self.combine("Div", other)

    def __mod__(self, other: Operand) -> Tensor:
        return self.combine("Mod", other)

    def __floordiv__(self, other: Operand) -> Tensor:
        # ONNX divides integers towards zero, but its remainder has the divisor's sign.
        return (self - self % other) / other

    def __matmul__(self, other: Operand) -> Tensor:
        return self.combine("MatMul", other)


class Writer:
    """What all scopes of a model share: unique names, and which scope is being written."""

    def __init__(self) -> None:
        self.layer = ""
        self._numbers = itertools.count()
        self.scope = Scope(self, None)

    def name(self, kind: str) -> str:
        return f"{self.layer}/{kind}_{next(self._numbers)}"


class Scope:
    """A subgraph sees the values of the scopes around it, but has its own constants, since
    runtimes fuse a layer only with the weights of its own graph."""

    def __init__(self, writer: Writer, parent: Scope | None) -> None:
        self.writer, self.parent = writer, parent
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []
        self.values: dict[Value, Tensor] = dict(parent.values) if parent else {}
        # For each symbol, the tensor and axis that has it for a size, or a scalar that holds it.
        self.symbols: dict[str, tuple[Tensor, int | None]] = dict(parent.symbols) if parent else {}
        self._sizes: dict[Dim, Tensor] = {}
        self._constants: dict[tuple[Any, ...], Tensor] = {}
        self._reals: dict[Tensor, Tensor] = {}

    def __enter__(self) -> Scope:
        self.writer.scope = self
        return self

    def __exit__(self, *error: object) -> None:
        assert self.parent is not None
        self.writer.scope = self.parent

    def tensor(self, dtype: str, kind: str = "value") -> Tensor:
        return Tensor(self.writer, self.writer.name(kind), dtype)

    def add(self, op: str, inputs: Sequence[Any], outputs: Sequence[Tensor], **attrs: Any) -> None:
        """Appends a node. An input is a tensor, an array, or `None` if absent."""
        names = [
            "" if x is None else (x if isinstance(x, Tensor) else self.constant(x)).name
            for x in inputs
        ]
        while names and not names[-1]:
            names.pop()
        results = [output.name for output in outputs]
        self.nodes.append(helper.make_node(op, names, results, self.writer.name(op), **attrs))

    def emit(self, op: str, *inputs: Any, dtype: str = "float32", **attrs: Any) -> Tensor:
        output = self.tensor(dtype, op.lower())
        self.add(op, inputs, [output], **attrs)
        return output

    def constant(self, data: Any) -> Tensor:
        array = np.asarray(data)
        key = array.dtype.name, array.shape, array.tobytes()
        if key not in self._constants:
            self._constants[key] = tensor = self.tensor(array.dtype.name, "constant")
            self.initializers.append(numpy_helper.from_array(array, tensor.name))
        return self._constants[key]

    def define(self, value: Value, tensor: Tensor) -> None:
        """For parameters and the outputs of control flow, whose sizes give symbols their values."""
        self.values[value] = tensor
        for axis, size in enumerate(value.shape):
            if isinstance(size, Size) and size.symbol:
                self.bind(size.symbol, tensor, axis)

    def bind(self, symbol: str, tensor: Tensor, axis: int | None) -> None:
        self.symbols[symbol] = tensor, axis
        self._sizes.clear()

    def stored(self, value: Value) -> Tensor:
        """A value as it is held, which may be as codes."""
        if (data := value.data) is None:
            return self.values[value]
        if isinstance(value.quant, GroupQuantParams):
            return self.expanded(data, value.quant)
        return self.constant(data)

    def expanded(self, weight: Array, quant: GroupQuantParams, transposed: bool = False) -> Tensor:
        """The int8 of a weight that is stored in 4 bits. Runtimes fold this as they load it.

        ONNX's own 4-bit types have evenly spaced levels, and so cannot hold a codebook's.
        """
        rows, width = weight.shape
        pairs = self.constant(to_nibbles(weight, quant)).cast("int32")
        positions = (pairs % LEVELS).apply("Concat", pairs / LEVELS, axis=2)
        selectors = self.constant(block_selectors(quant, width)[..., None]).cast("int32")
        places = (selectors * LEVELS + positions).apply("Reshape", self.sizes([rows, -1]))
        places = places.apply("Slice", self.sizes([0, 0]), self.sizes([rows, width]))
        places = places.apply("Transpose", perm=[1, 0]) if transposed else places
        return self.constant(quant.codebooks.ravel()).apply("Gather", places)

    def real(self, value: Value) -> Tensor:
        """The numbers that a value stands for."""
        stored, quant = self.stored(value), value.quant
        if quant is None:
            return stored
        if not isinstance(quant, QuantParams):
            return self.emit("DequantizeLinear", stored, quant.scales, axis=0)
        if value.data is not None:  # Equal codes may have different scales.
            return self.dequantize(stored, quant)
        if stored not in self._reals:
            self._reals[stored] = self.dequantize(stored, quant)
        return self._reals[stored]

    def quantize(self, x: Tensor, quant: QuantParams) -> Tensor:
        if quant.bits > 8:
            # OpenVINO 2026.5 does not always saturate these, and ONNX Runtime 1.23 fails on a Clip.
            low, high = map(x.like, quant.range)
            x = x.apply("Max", low).apply("Min", high)
        return x.apply("QuantizeLinear", *_parameters(quant), dtype=quant.type.dtype)

    def dequantize(self, codes: Tensor, quant: QuantParams) -> Tensor:
        return codes.apply("DequantizeLinear", *_parameters(quant), dtype="float32")

    def rounded(self, x: Tensor, quant: QuantParams) -> Tensor:
        return self.dequantize(self.quantize(x, quant), quant)

    def size(self, size: Dim) -> Tensor:
        """A size as an int64 scalar."""
        if not isinstance(size, Size):
            return self.constant(np.int64(size))
        if size not in self._sizes:
            self._sizes[size] = functools.reduce(operator.add, self._terms(size))
        return self._sizes[size]

    def sizes(self, sizes: Sequence[Dim]) -> Tensor:
        """Sizes as an int64 vector."""
        if not any(isinstance(size, Size) for size in sizes):
            return self.constant(np.array(sizes, np.int64))
        parts = [
            self.size(n).unsqueeze(0) if isinstance(n, Size) else self.sizes([n]) for n in sizes
        ]
        return self.emit("Concat", *parts, dtype="int64", axis=0)

    def arange(self, length: Dim | Tensor) -> Tensor:
        stop = length if isinstance(length, Tensor) else self.size(length)
        return self.size(0).apply("Range", stop, self.size(1))

    def _terms(self, size: Size) -> Iterator[Tensor]:
        for product, factor in size.terms:
            atoms = [self._atom(atom) for atom in product]
            yield functools.reduce(operator.mul, atoms) * factor if atoms else self.size(factor)

    def _atom(self, atom: str | Application) -> Tensor:
        if isinstance(atom, str):
            tensor, axis = self.symbols[atom]
            if axis is None:
                return tensor
            return tensor.apply("Shape", dtype="int64").apply("Gather", np.int64(axis))
        left, right = self.size(atom.left), self.size(atom.right)
        if atom.function == "floordiv":
            return left // right
        if atom.function in ("mod", "min", "max"):
            return left.combine(atom.function.title(), right)
        return left.compare(atom.function, right).cast("int64")


def _parameters(quant: QuantParams) -> tuple[np.float32, Array]:
    return np.float32(quant.scale), np.asarray(quant.zero_point, quant.type.dtype)
