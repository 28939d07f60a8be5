"""Symbolic sizes: integer polynomials over symbols, evaluated without SymPy."""

from __future__ import annotations

import ast
import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from qfuse.errors import QfuseError

# What a polynomial cannot express. Conditions are sizes too: 1 if true, else 0.
FUNCTIONS: dict[str, Callable[[int, int], int]] = {
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "min": min,
    "max": max,
    "eq": operator.eq,
    "ne": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
}
MAX_TEXT = 20_000
MAX_TERMS = 1_000


@dataclass(frozen=True)
class Application:
    function: str
    left: Dim
    right: Dim

    def __str__(self) -> str:
        return f"{self.function}({self.left}, {self.right})"


Call = Application  # Its name in the first release.
Product: TypeAlias = tuple[str | Application, ...]


@dataclass(frozen=True)
class Size:
    """A sum of products in a normal form, so that equal spellings compare equal."""

    terms: tuple[tuple[Product, int], ...]

    def __add__(self, other: Dim) -> Dim:
        return _sum(self, other)

    def __mul__(self, other: Dim) -> Dim:
        return _product(self, other)

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self.terms)

    def __reduce__(self) -> tuple[Any, ...]:
        return Size, (self.terms,)  # Another process hashes strings otherwise.

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return call("floordiv", self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return call("floordiv", other, self)

    def __mod__(self, other: Dim) -> Dim:
        return call("mod", self, other)

    def __rmod__(self, other: Dim) -> Dim:
        return call("mod", other, self)

    @property
    def symbol(self) -> str | None:
        """The name, if this is one bare symbol."""
        match self.terms:
            case (((str(name),), 1),):
                return name
        return None

    def __repr__(self) -> str:
        return " + ".join(
            "*".join(map(str, product if factor == 1 and product else (factor, *product)))
            for product, factor in self.terms
        ).replace("+ -", "- ")


Dim: TypeAlias = int | Size
Shape: TypeAlias = tuple[Dim, ...]


def symbol(name: str) -> Size:
    return Size((((name,), 1),))


# A model repeats the same few sizes in every layer.
_remembered = functools.lru_cache(maxsize=4096, typed=True)


@_remembered
def _sum(left: Size, right: Dim) -> Dim:
    return _collect((*left.terms, *_terms(right)))


@_remembered
def _product(left: Size, right: Dim) -> Dim:
    if len(left.terms) * len(_terms(right)) > MAX_TERMS:
        raise QfuseError("A symbolic size is too complex. Quantize with fixed input sizes.")
    return _collect(
        (tuple(sorted(p + q, key=str)), a * b) for p, a in left.terms for q, b in _terms(right)
    )


@_remembered
def call(function: str, left: Dim, right: Dim) -> Dim:
    """One of `FUNCTIONS`, simplified where that is plainly right."""
    if isinstance(left, int) and isinstance(right, int):
        return int(FUNCTIONS[function](left, right))
    if function in ("min", "max") and left == right:
        return left
    if function in ("floordiv", "mod") and (quotient := _divide(left, right)) is not None:
        return quotient if function == "floordiv" else 0
    if function == "floordiv" and isinstance(right, int) and right > 1:
        return _quotient(left, right)
    return _atom(Application(function, left, right))


def _atom(atom: Application) -> Size:
    return Size((((atom,), 1),))


def _quotient(left: Dim, right: int) -> Dim:
    """`left // right` in a normal form, so that a size halved twice equals the size quartered."""
    whole = _collect((p, n // right) for p, n in _terms(left) if not p or n % right == 0)
    rest = left - whole * right
    for product, factor in _terms(rest):
        match product, factor:
            case (Application("floordiv", inner, int(divisor)) as atom,), 1 if divisor > 0:
                return whole + (inner + (rest - _atom(atom)) * divisor) // (divisor * right)
    return whole if isinstance(rest, int) else whole + _atom(Application("floordiv", rest, right))


def count(shape: Iterable[Dim]) -> Dim:
    """The number of elements."""
    total: Dim = 1
    for size in shape:
        total = total * size
    return total


def evaluate(size: Dim, symbols: Mapping[str, int]) -> int:
    if isinstance(size, int):
        return size
    return sum(
        factor * math.prod([_evaluate_atom(atom, symbols) for atom in product])
        for product, factor in size.terms
    )


def holds(condition: Dim, symbols: Mapping[str, int]) -> bool:
    """A condition that divides by zero does not."""
    try:
        return bool(evaluate(condition, symbols))
    except ZeroDivisionError:
        return False


def ceil_div(size: Dim, divisor: Dim) -> Dim:
    return (size + divisor - 1) // divisor


def substitute(attribute: Any, numbers: Mapping[str, Dim]) -> Any:
    """An attribute with those of its symbols replaced that `numbers` has."""
    if isinstance(attribute, tuple):
        return tuple([substitute(item, numbers) for item in attribute])
    if not (numbers and isinstance(attribute, Size)):
        return attribute

    def replaced(atom: str | Application) -> Dim:
        if isinstance(atom, str):
            return numbers.get(atom, symbol(atom))
        return call(atom.function, *substitute((atom.left, atom.right), numbers))

    return sum(factor * count(map(replaced, product)) for product, factor in attribute.terms)


def resolve(attribute: Any, symbols: Mapping[str, int]) -> Any:
    """An attribute with each size in it, however nested, evaluated."""
    if isinstance(attribute, Size):
        try:
            if abs(number := evaluate(attribute, symbols)) < 2**62:
                return number
        except ZeroDivisionError:
            pass
        raise QfuseError(
            f"The size {str(attribute)[:200]} divides by zero or overflows for {dict(symbols)}. "
            "Use a shape that the float model accepts."
        )
    if isinstance(attribute, tuple):
        return tuple([resolve(item, symbols) for item in attribute])
    return attribute


def symbols_in(attribute: Any) -> set[str]:
    if isinstance(attribute, Size):
        atoms = [atom for product, _ in attribute.terms for atom in product]
        calls = tuple((atom.left, atom.right) for atom in atoms if isinstance(atom, Application))
        return {atom for atom in atoms if isinstance(atom, str)} | symbols_in(calls)
    if isinstance(attribute, tuple):
        return set().union(*map(symbols_in, attribute))
    return set()


def parse(text: str) -> Dim:
    """The inverse of `str`. Nothing is executed, or multiplied out, so any text is quick."""
    try:
        if len(text) <= MAX_TEXT and text.isascii():
            return _collect(_read_sum(ast.parse(text, mode="eval").body))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        pass
    raise QfuseError(f"{text[:80]!r} is not a size. Save the model again.")


def _read_sum(node: ast.expr) -> list[tuple[Product, int]]:
    terms = []
    while isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub):
        terms.append(_read_product(node.right, -1 if isinstance(node.op, ast.Sub) else 1))
        node = node.left
    return [*terms, _read_product(node, 1)]


def _read_product(node: ast.expr, factor: int) -> tuple[Product, int]:
    atoms: list[str | Application] = []
    pending = [node]
    while pending:
        match pending.pop():
            case ast.BinOp(left=left, op=ast.Mult(), right=right):
                pending += [left, right]
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                factor, pending = -factor, [*pending, operand]
            case ast.Constant(value=int(value)) if not isinstance(value, bool):
                factor *= value
            case ast.Name(id=name):
                atoms.append(name)
            case ast.Call(func=ast.Name(id=name), args=[left, right]) if name in FUNCTIONS:
                operands = _collect(_read_sum(left)), _collect(_read_sum(right))
                if not any(isinstance(operand, Size) for operand in operands):
                    raise ValueError
                atoms.append(Application(name, *operands))
            case _:
                raise ValueError
        if abs(factor) >= 2**128:
            raise ValueError
    return tuple(sorted(atoms, key=str)), factor


def _evaluate_atom(atom: str | Application, symbols: Mapping[str, int]) -> int:
    if isinstance(atom, str):
        return symbols[atom]
    return FUNCTIONS[atom.function](evaluate(atom.left, symbols), evaluate(atom.right, symbols))


def _terms(size: Dim) -> tuple[tuple[Product, int], ...]:
    return size.terms if isinstance(size, Size) else (((), size),)


def _collect(terms: Iterable[tuple[Product, int]]) -> Dim:
    sums: dict[Product, int] = {}
    for product, factor in terms:
        sums[product] = sums.get(product, 0) + factor
    kept = sorted((t for t in sums.items() if t[1]), key=lambda t: (not t[0], str(t[0])))
    if any(product for product, _ in kept):
        return Size(tuple(kept))
    return kept[0][1] if kept else 0


def _divide(left: Dim, right: Dim) -> Dim | None:
    """The exact quotient, if `right` is one term that divides every term of `left`."""
    (divisor, factor), *more = _terms(right)
    if more or factor == 0:
        return None
    quotient = []
    for product, coefficient in _terms(left):
        rest = list(product)
        for atom in divisor:
            if atom not in rest:
                return None
            rest.remove(atom)
        if coefficient % factor:
            return None
        quotient.append((tuple(rest), coefficient // factor))
    return _collect(quotient)
