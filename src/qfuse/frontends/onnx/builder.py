"""What a translation of an ONNX operator builds its nodes with, and the table of them all."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from qfuse import ops
from qfuse.format.rules import MAX_RANK, MAX_SIZE
from qfuse.frontends.onnx.contents import Contents, Ratio
from qfuse.frontends.onnx.symbols import Symbols
from qfuse.frontends.onnx.tensors import HELD_AS, NARROW
from qfuse.frontends.quantized.weights import Weights
from qfuse.ir import Array, Dim, Node, Size, Value, constant
from qfuse.ir.assumptions import collecting
from qfuse.ir.sizes import count, symbols_in
from qfuse.ops.graph_builder import GraphBuilder, Operand, Unsupported, narrow, need
from qfuse.ops.registry import require

# Takes a builder, the node's inputs by position and its attributes by name. What one opset has as
# an attribute and a later one as an input is therefore one parameter.
Translation: TypeAlias = Callable[..., Any]
Numbers: TypeAlias = Value | Sequence[Any] | float
_Function = TypeVar("_Function", bound=Translation)

TRANSLATIONS: dict[str, Translation] = {}
# Operators that only rearrange or pick the elements of their first input.
MOVES: set[str] = set()
# A constant that is made from smaller ones is computed at run time if it has more elements.
_LARGEST_FOLDED = 1 << 22
# An input that holds an axis or a count is this small. Any other is data.
_LARGEST_SETTING = 16


def translates(
    names: str, *, domain: str = "", moves: bool = False
) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        keys = [f"{domain}.{name}" if domain else name for name in names.split()]
        TRANSLATIONS.update(dict.fromkeys(keys, function))
        MOVES.update(keys if moves else ())
        return function

    return register


class Specialize(Exception):
    """The translation must start again, with these inputs and sizes fixed at the example's."""

    def __init__(self, inputs: set[str], sizes: set[str]) -> None:
        self.inputs, self.sizes = inputs, sizes


class Rounded(NamedTuple):
    """What a tensor of another tool's codes stands for: `(codes - zero_point) * scale`."""

    real: Value
    scale: float
    zero_point: int


class Builder(GraphBuilder):
    """`kind` is the operator that is being translated, and `wanted` says which outputs are read.

    `types` has ONNX's element type of each integer tensor that the graph holds in a wider one.
    """

    def __init__(self, opset: int, symbols: Symbols, inputs: Sequence[Value]) -> None:
        super().__init__()
        self.opset, self.symbols, self.inputs = opset, symbols, set(inputs)
        self.kind = ""
        self.wanted: list[bool] = []
        self.contents = Contents(symbols)
        self.types: dict[Value, str] = {}
        self.rounded: dict[Value, Rounded] = {}
        # The input of each dynamic quantization, by its three results.
        self.dynamic: dict[tuple[Value, ...], Value] = {}
        self.weights = Weights()

    def wants(self, output: int) -> bool:
        return output < len(self.wanted) and self.wanted[output]

    def op(self, name: str, *inputs: Value | None, **attrs: Any) -> Value:
        node = ops.build(name, *inputs, **attrs)
        y, size = node.output, count(node.output.shape)
        need(y.rank <= MAX_RANK, f"its result has more than {MAX_RANK} axes")
        need(not isinstance(size, int) or size <= MAX_SIZE, f"its result has {size} elements")
        given = [value.data.size for value in node.operands if value.data is not None]
        fixed = len(given) == len(node.operands) and not symbols_in(tuple(attrs.values()))
        if fixed and isinstance(size, int) and size <= max(sum(given), _LARGEST_FOLDED):
            node.detach()
            return super().op(name, *inputs, **attrs)
        elements = None if y.quant else self.contents.follow(node)
        if elements is not None and all(isinstance(n, int) for n in elements.flat):
            node.detach()
            return constant(elements.astype(y.dtype))
        self.nodes.append(node)
        return y

    def apply(self, name: str, *operands: Operand, **attrs: Any) -> Value:
        """An operator that broadcasts. Numbers and sizes take the type of the first tensor."""
        dtype = next(x.dtype for x in operands if isinstance(x, Value))
        values = [x if isinstance(x, Value) else self.cast(x, dtype) for x in operands]
        return self.op(name, *self._aligned(values), **attrs)

    def sub(self, x: Operand, y: Operand) -> Value:
        return self.apply("add", x, y, weights=(1, -1))

    def where(self, condition: Value, x: Operand, y: Operand) -> Value:
        dtype = next((v.dtype for v in (x, y) if isinstance(v, Value)), "float32")
        return self.apply("where", self.cast(x, dtype), self.cast(y, dtype), condition)

    def full(self, shape: Sequence[Dim], number: float, dtype: str = "float32") -> Value:
        return self.expand(self.cast(number, dtype), shape)

    def _aligned(self, values: list[Value]) -> list[Value]:
        """The graph broadcasts only a size that is known to be 1. Others must be equal."""
        for back in range(1, max(value.rank for value in values) + 1):
            sizes = [value.shape[-back] if back <= value.rank else 1 for value in values]
            stretched = [size for size in dict.fromkeys(sizes) if size != 1]
            for size in stretched[1:]:
                if self.symbols.assume("eq", stretched[0], size) == 0:
                    values = [self.with_one(value, value.rank - back) for value in values]
        return values

    def with_one(self, x: Value, axis: int) -> Value:
        """A dynamic size that the example broadcasts becomes 1."""
        if axis < 0 or self.symbols.at_example(x.shape[axis]) != 1:
            return x
        return self.reshape(x, (*x.shape[:axis], 1, *x.shape[axis + 1 :]))

    def tensor(self, array: Array, name: str = "") -> Value:
        """A constant of any of ONNX's types that the graph can hold."""
        kind = array.dtype.name
        need(kind in HELD_AS, f"it has elements of type {'string' if kind == 'object' else kind}")
        return self.typed(constant(narrow(array, HELD_AS[kind]), name=name), kind)

    def typed(self, x: Value, kind: str) -> Value:
        if kind in NARROW:
            self.types[x] = kind
        return x

    def type_of(self, x: Value) -> str:
        return self.types.get(x, x.dtype)

    def vector(self, sizes: Sequence[Dim]) -> Value:
        """Sizes as a tensor."""
        if not symbols_in(tuple(sizes)):
            return constant(np.array(sizes, np.int64))
        return self.cat([self.reshape(self.cast(size, "int64"), (1,)) for size in sizes], 0)

    def known_sizes(self, x: Numbers) -> list[Dim] | None:
        """The elements, if they are whole and follow from the inputs' shapes."""
        if isinstance(x, Value) and x.data is None:
            elements = self.contents.of(x)
            if elements is None or any(isinstance(n, Ratio) for n in elements.flat):
                return None
            return list(elements.flat)
        return list(self.integers(x, "size"))

    def sizes(self, x: Numbers, *, signed: bool = False) -> list[Dim]:
        """The elements as sizes. Those that depend on the data become new symbols."""
        if (known := self.known_sizes(x)) is not None:
            return known
        assert isinstance(x, Value)
        length = self.fixed(count(x.shape), "number of sizes")
        flat = self.reshape(self.cast(x, "int64"), (length,))
        return [self._bound(self.slice(flat, 0, at, 1), signed) for at in range(length)]

    def _bound(self, element: Value, signed: bool) -> Size:
        size = self.symbols.unknown(element, signed=signed)
        self.nodes.append(Node("bind", [element], [], {"symbol": size.symbol}))
        return size

    def array(self, x: Numbers, name: str) -> Array:
        """An operand that the graph needs as a constant."""
        if not isinstance(x, Value):
            return np.asarray(x)
        if x.data is None:
            raise self._not_constant([x], name)
        return x.data

    def integers(self, x: Numbers, name: str) -> list[int]:
        return [int(number) for number in self.array(x, name).flat]

    def integer(self, x: Numbers, name: str) -> int:
        (number,) = self.integers(x, name)
        return number

    def fixed(self, size: Dim, name: str) -> int:
        """A size that the graph needs as a number."""
        if isinstance(size, Size):
            raise self._not_constant([size], name)
        return size

    def _not_constant(self, pending: list[Value | Size], name: str) -> Exception:
        """Fixing the sizes and the settings that it is computed from makes it a constant."""
        refusal = Unsupported(f"its {name} depends on the data")
        inputs, sizes, seen = set[str](), set[str](), set[Value | Size]()
        while pending:
            if (item := pending.pop()) in seen:
                continue
            seen.add(item)
            if isinstance(item, Size):
                sizes |= (names := symbols_in(item)) & self.symbols.examples.keys()
                sources = [self.symbols.bound.get(n) for n in names - sizes]
                if None in sources:
                    return refusal
                pending += filter(None, sources)
            elif (elements := self.contents.of(item)) is not None:
                tops = [n.top if isinstance(n, Ratio) else n for n in elements.flat]
                pending += [top for top in tops if isinstance(top, Size)]
            elif node := item.producer:
                pending += [*node.operands, *(n for n in item.shape if isinstance(n, Size))]
                pending += [n for n in node.attrs.values() if isinstance(n, Size)]
            elif item.data is None:
                size = count(item.shape)
                small = (self.symbols.at_example(size) or 0) <= _LARGEST_SETTING
                if not (item in self.inputs and small):
                    return refusal
                inputs.add(item.name)
        return Specialize(inputs, sizes) if inputs or sizes else refusal

    @contextlib.contextmanager
    def nested(self) -> Iterator[list[Node]]:
        """Collects the nodes of a block. What they require of sizes holds only if they run."""
        outer, self.nodes = self.nodes, []
        try:
            with collecting():
                yield self.nodes
        finally:
            self.nodes = outer

    def total(self, name: str, operands: Sequence[Value]) -> Value:
        return functools.reduce(functools.partial(self.apply, name), operands)


def axis_in(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"there is no axis {axis} in {rank} dimensions")
    return axis % rank
