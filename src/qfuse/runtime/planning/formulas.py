"""Compiles symbolic sizes to the list of formulas that `csrc/executor/formulas.c` evaluates."""

import functools
from collections.abc import Iterable, Sequence

from qfuse import _native
from qfuse.ir import Dim, Size
from qfuse.ir.sizes import FUNCTIONS, Application

_FOLDS = {**FUNCTIONS, "add": int.__add__, "mul": int.__mul__}


class Formulas:
    """Each method gives the index of a formula. Equal formulas are evaluated once.

    A call's sizes are the values of `symbols`, followed by the `dims` that it must match.
    """

    def __init__(self, symbols: Sequence[str], dims: Sequence[Dim] = ()) -> None:
        self._indices: dict[tuple[int, int, int], int] = {}
        self._constants: dict[int, int] = {}
        self._size_count = len(symbols) + len(dims)
        self._known: dict[str | Size, int] = {
            name: self._add("size", index) for index, name in enumerate(symbols)
        }
        for index, dim in enumerate(dims, len(symbols)):
            self.require(self.apply("eq", self._add("size", index), self.of(dim)))

    def of(self, size: Dim) -> int:
        if not isinstance(size, Size):
            if abs(size) >= 2**63:
                raise OverflowError
            index = self._add("constant", int(size))
            self._constants[index] = int(size)
            return index
        if size not in self._known:
            terms = [
                self.fold("mul", [*map(self._atom, product), self.of(factor)])
                for product, factor in size.terms
            ]
            self._known[size] = self.fold("add", terms)
        return self._known[size]

    def apply(self, function: str, left: int, right: int) -> int:
        a, b = self._constants.get(left), self._constants.get(right)
        if a is not None and b is not None:
            return self.of(int(_FOLDS[function](a, b)))
        if (function, b) in (("add", 0), ("mul", 1)):
            return left
        return self._add(function, left, right)

    def fold(self, function: str, indices: Iterable[int]) -> int:
        return functools.reduce(functools.partial(self.apply, function), indices)

    def require(self, condition: int) -> None:
        """Evaluation gives `None` for sizes at which this formula is zero."""
        self._add("require", condition)

    def constant(self, index: int) -> int | None:
        """A formula's value, if that does not depend on the sizes."""
        return self._constants.get(index)

    def compile(self) -> _native.Formulas:
        return _native.Formulas(list(self._indices), self._size_count)

    def _atom(self, atom: str | Application) -> int:
        if isinstance(atom, str):
            return self._known[atom]
        return self.apply(atom.function, self.of(atom.left), self.of(atom.right))

    def _add(self, function: str, left: int, right: int = 0) -> int:
        formula = (_native.CONSTANTS[f"FORMULA_{function}"], left, right)
        return self._indices.setdefault(formula, len(self._indices))
