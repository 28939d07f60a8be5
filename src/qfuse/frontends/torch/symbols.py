"""Turns PyTorch's SymPy expressions into sizes and guards, which need no SymPy."""

import contextlib
import functools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from typing import Any

import sympy
import torch

from qfuse.errors import QfuseError
from qfuse.ir import Dim, Guard, Shape, symbol
from qfuse.ir.sizes import call, count, evaluate, symbols_in

_RELATIONS = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le"}
_PLAIN_WORDS = {
    "CeilToInt": "ceil", "FloorToInt": "floor", "TruncToInt": "int", "ToFloat": "float",
    "IntTrueDiv": "divide", "FloatTrueDiv": "divide", "Mod": "mod", "PythonMod": "mod",
    "Min": "min", "Max": "max",
}  # fmt: skip
# A float factor counts as a fraction if both round alike for every size up to here.
_CHECKED_SIZES = 16384


class Unbound(Exception):
    """A size depends on data in a way that no node has yet told."""


class _Inexpressible(Exception):
    pass


class Symbols:
    """The names of a graph's dynamic sizes, and the conditions on them."""

    def __init__(self) -> None:
        self.dims: dict[sympy.Symbol, Dim] = {}
        self.names: set[str] = set()
        self.examples: dict[sympy.Symbol, int | None] = {}
        self.conditions: list[Any] = []
        self.extra_guards: list[Guard] = []
        self.environment: Any = None
        # Expressions that a guard shows to equal a simpler one.
        self.equals: dict[Any, Any] = {}
        self.example_sizes: dict[str, int] = {}

    def declare(self, inputs: Sequence[tuple[str, torch.Tensor]]) -> list[Shape]:
        """The inputs' shapes, in which every symbol stands bare at least once."""
        shapes: list[Sequence[Any]] = [tensor.shape for _, tensor in inputs]
        free: list[tuple[int, int, Any]] = [
            (index, axis, size.node)
            for index, shape in enumerate(shapes)
            for axis, size in enumerate(shape)
            if isinstance(size, torch.SymInt)
        ]
        derived: dict[tuple[int, int], Dim] = {}
        for index, axis, node in sorted(free, key=lambda entry: not entry[2].expr.is_Symbol):
            self.environment = node.shape_env
            if node.expr.free_symbols - self.dims.keys():
                name = self.fresh(_axis_name(*inputs[index], axis))
                self._solve(node.expr, symbol(name), node.hint)
                derived[index, axis] = symbol(name)
                if node.hint is not None:
                    self.example_sizes[name] = int(node.hint)
        for condition in list(self._assumptions()):
            self._learn(condition)
        return [
            tuple(derived.get((index, axis)) or self.dim(n) for axis, n in enumerate(tensor.shape))
            for index, (_, tensor) in enumerate(inputs)
        ]

    def _solve(self, expression: Any, size: Dim, example: int | None) -> None:
        """Learns the symbol in `size = factor * symbol + offset`."""
        offset, term = expression.as_coeff_Add()
        factor, unknown = term.as_coeff_Mul()
        if not (unknown.is_Symbol and factor.is_Integer and offset.is_Integer):
            raise QfuseError(
                f"An input's size is {expression}, which does not tell each dynamic size. "
                "Export the model with simpler dynamic shapes."
            )
        offset, factor = int(offset), int(factor)
        self.dims[unknown] = (size - offset) // factor
        self.examples[unknown] = example and (example - offset) // factor
        if factor != 1:
            whole = call("eq", (size - offset) % factor, 0)
            self.extra_guards.append(Guard(whole, f"{size - offset} is a multiple of {factor}"))

    def _learn(self, condition: Any) -> None:
        """A slice of 512 positions has length `Min(512, n)`, which a later guard makes `n`."""
        if isinstance(condition, sympy.Eq):
            for extreme, plain in (condition.args, condition.args[::-1]):
                if type(extreme).__name__ == "Min" and plain in extreme.args and plain.free_symbols:
                    self.equals[extreme] = plain
                    self.conditions += [plain <= bound for bound in extreme.args if bound != plain]

    def at_example(self, size: Dim) -> int | None:
        known = symbols_in(size) <= self.example_sizes.keys()
        return evaluate(size, self.example_sizes) if known else None

    def bind(self, size: Any) -> Dim:
        """Like `dim`, but a size that depends on data gets a new symbol, for a node to bind."""
        try:
            return self.dim(size)
        except Unbound:
            fresh = symbol(self.fresh("count"))
            unknown = size.node.expr.free_symbols - self.dims.keys()
            if size.node.expr.is_Symbol or isinstance(size, torch.SymBool):
                self.dims[unknown.pop()] = fresh
            return fresh

    def adopt(self, traced: Sequence[Any], shape: Shape) -> None:
        """Takes our sizes for those that tracing could not know, since they depend on data."""
        for theirs, ours in zip(traced, shape, strict=False):
            if isinstance(theirs, torch.SymInt) and theirs.node.expr.is_Symbol:
                self.dims.setdefault(theirs.node.expr, ours)

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """A symbol that a nested block binds is unknown outside it."""
        outer = dict(self.dims)
        try:
            yield
        finally:
            self.dims = outer

    def fresh(self, stem: str) -> str:
        names = (
            f"{stem}{number if number > 1 else ''}" for number in range(1, len(self.names) + 2)
        )
        name = next(name for name in names if name not in self.names)
        self.names.add(name)
        return name

    def dim(self, size: Any) -> Dim:
        if not isinstance(size, torch.SymInt | torch.SymBool):
            return int(size)
        expression = size.node.expr.xreplace(self.equals)
        try:
            return self._integer(expression)
        except _Inexpressible:
            return int(self.pin(expression))

    def pin(self, expression: Any) -> Any:
        """An expression's value for the example, at the price of fixing its sizes there."""
        values = {free: self.examples.get(free) for free in expression.free_symbols}
        if None in values.values():
            raise Unbound(str(expression))
        self.conditions += [sympy.Eq(free, value) for free, value in values.items()]
        result = expression.subs(values)
        return bool(result) if isinstance(result, sympy.logic.boolalg.BooleanAtom) else result

    def guards(self) -> tuple[Guard, ...]:
        """Whatever tracing assumed about the inputs' sizes."""
        guards = list(self.extra_guards)
        self.conditions += self._assumptions()
        for condition in self.conditions:  # Pinning appends to this list.
            if condition.free_symbols and condition.free_symbols <= self.examples.keys():
                try:
                    guards.append(Guard(self._integer(condition), self._text(condition)))
                except _Inexpressible:
                    self.pin(condition)
        return tuple({guard.condition: guard for guard in guards if guard.condition != 1}.values())

    def _assumptions(self) -> Iterable[Any]:
        environment = self.environment
        if environment is None:
            return
        for free in self.examples:
            bounds = environment.var_to_range[free]
            if bounds.lower.is_Integer and bounds.lower > 0:
                yield sympy.Ge(free, bounds.lower, evaluate=False)
            if bounds.upper.is_Integer:
                yield sympy.Le(free, bounds.upper)
        deferred = [c for group in environment.deferred_runtime_asserts.values() for c in group]
        for check in (*environment.guards, *deferred):
            yield sympy.sympify(environment.replace(check.expr).xreplace(self.equals))

    def _text(self, condition: Any) -> str:
        names = _PLAIN_WORDS | {str(free): str(dim) for free, dim in self.dims.items()}
        return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), _words(condition))

    def _integer(self, expression: Any) -> Dim:
        """An integer or a truth value."""
        kind, args = type(expression).__name__, expression.args
        if expression.is_Symbol:
            if expression not in self.dims:
                raise Unbound(str(expression))
            return self.dims[expression]
        if kind in ("BooleanTrue", "BooleanFalse"):
            return int(bool(expression))
        if expression.is_Integer:
            return int(expression)
        if expression.is_Relational:
            return self._relation(expression)
        if kind in ("FloorToInt", "floor", "TruncToInt", "CeilToInt", "ceiling"):
            return self._rounded(kind, *self._fraction(args[0]))
        if kind == "Piecewise":
            result: Dim = 0
            for value, condition in reversed(args):
                result += self._integer(condition) * (self._integer(value) - result)
            return result
        return _combine(kind, [self._integer(arg) for arg in args])

    def _relation(self, relation: Any) -> Dim:
        if relation.rel_op not in _RELATIONS:
            relation = relation.reversed
        (a, b), (c, d) = self._fraction(relation.lhs), self._fraction(relation.rhs)
        return call(_RELATIONS[relation.rel_op], a * d, c * b)

    @staticmethod
    def _rounded(kind: str, top: Dim, bottom: Dim) -> Dim:
        if bottom == 1:
            return top
        if kind == "TruncToInt":
            return call("max", top, 0) // bottom - call("max", -top, 0) // bottom
        return top // bottom if "floor" in kind.lower() else (top + bottom - 1) // bottom

    def _fraction(self, expression: Any) -> tuple[Dim, Dim]:
        """A real number as a numerator and a positive denominator."""
        kind, args = type(expression).__name__, expression.args
        if expression.is_Number:
            fraction = _as_fraction(float(expression))
            return fraction.numerator, fraction.denominator
        if kind not in ("ToFloat", "Add", "Mul", "IntTrueDiv", "FloatTrueDiv"):
            return self._integer(expression), 1
        (a, b), *rest = map(self._fraction, args)
        for c, d in rest:
            if kind == "Add":
                a, b = a * d + c * b, b * d
            elif kind == "Mul":
                a, b = a * c, b * d
            elif args[1].is_nonnegative:
                a, b = a * d, b * c
            else:
                raise _Inexpressible
        return a, b


def _combine(kind: str, args: list[Dim]) -> Dim:
    match kind, args:
        case "Add", _:
            return sum(args)
        case "Mul" | "And", _:
            return count(args)
        case "Or", _:
            return call("lt", 0, sum(args))
        case "Not", [truth]:
            return 1 - truth
        case "Min" | "Max", _:
            return functools.reduce(functools.partial(call, kind.lower()), args)
        case "FloorDiv" | "CleanDiv", [a, b]:
            return a // b
        case "Mod" | "PythonMod", [a, b]:
            return a % b
        case "Pow" | "PowByNatural", [base, int(power)] if power >= 0:
            return count([base] * power)
        case "Abs", [a]:
            return call("max", a, -a)
        case "Identity", [a]:
            return a
    raise _Inexpressible


@functools.cache
def _as_fraction(number: float) -> Fraction:
    if not math.isfinite(number):
        raise _Inexpressible
    fraction = Fraction(number).limit_denominator(_CHECKED_SIZES)
    top, bottom = fraction.as_integer_ratio()
    if fraction != number and any(
        (math.floor(n * number), math.ceil(n * number))
        != (n * top // bottom, -(-n * top // bottom))
        for n in range(_CHECKED_SIZES)
    ):
        raise _Inexpressible
    return fraction


def _words(condition: Any) -> str:
    if condition.is_Relational:
        return f"{condition.lhs} {condition.rel_op} {condition.rhs}"
    if isinstance(condition, sympy.And | sympy.Or):
        return f"({f' {type(condition).__name__.lower()} '.join(map(_words, condition.args))})"
    return str(condition)


def _axis_name(name: str, tensor: torch.Tensor, axis: int) -> str:
    if axis == 0:
        return "batch"
    if tensor.dim() == 4 and axis >= 2 and tensor.is_floating_point():
        return ("height", "width")[axis - 2]
    if not tensor.is_floating_point() or tensor.dim() == 3:
        return "length"
    return re.sub(r"\W|^(?=\d)", "_", f"{name}_{axis}", flags=re.ASCII)
