"""The dynamic sizes of a model, and what its translation assumes of them.

An exported graph compares sizes all the time: is this one -1, does that slice reach past the end?
A comparison that comes out the same at many trial sizes is taken as settled, and a guard makes
sure of it on each call.
"""

import contextlib
import random
from collections.abc import Iterator

from qfuse.ir import Dim, Guard, Size, Value, symbol
from qfuse.ir.assumptions import collecting
from qfuse.ir.sizes import Call, call, evaluate, symbols_in

_SIGNS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_OPPOSITES = {"eq": "ne", "ne": "eq", "lt": "le", "le": "lt"}
_TRIAL_SIZES = (1, 2, 3, 32, 47, 256, 1024, 8192)


class Symbols:
    """`examples` has the inputs' symbols, and `bound` the tensor behind each of the others."""

    def __init__(self) -> None:
        self.examples: dict[str, int] = {}
        self.bound: dict[str, Value | None] = {}
        self.signed: set[str] = set()
        self.guards: dict[Dim, Guard] = {}
        # What the shape rules have taken on trust: sizes at which the model runs at all.
        self.required: dict[Size, None] = {}
        self._trials: list[dict[str, int]] = []
        self._applied = 0

    def fresh(self, stem: str) -> str:
        taken = self.examples.keys() | self.bound.keys()
        names = (f"{stem}{n if n > 1 else ''}" for n in range(1, len(taken) + 2))
        return next(name for name in names if name not in taken)

    def unknown(self, source: Value | None = None, *, signed: bool = False) -> Size:
        """A symbol whose value turns up while the model runs."""
        self.bound[name := self.fresh("data_size")] = source
        if signed:
            self.signed.add(name)
        return symbol(name)

    @contextlib.contextmanager
    def translating(self) -> Iterator[None]:
        """Starts the trials, once the inputs are declared."""
        chance, examples = random.Random(0), self.examples
        self._trials = [
            *({name: size * factor for name, size in examples.items()} for factor in (1, 2, 16)),
            *(dict.fromkeys(examples, size) for size in _TRIAL_SIZES),
            *({**examples, name: size} for name in examples for size in (1, 32, 8192)),
            *({name: chance.choice(_TRIAL_SIZES) for name in examples} for _ in range(16)),
        ]
        with collecting() as self.required:
            yield

    def at_example(self, size: Dim) -> int | None:
        return _evaluated(size, self.examples)

    def compare(self, function: str, left: Dim, right: Dim) -> Dim:
        """1 or 0 if the comparison is settled, else the comparison as a size."""
        if isinstance(difference := right - left, int):
            return call(function, 0, difference)
        if (known := self._plainly(function, difference)) is not None:
            return known
        condition = call(function, left, right)
        if self.at_example(condition) is None:
            return condition
        outcomes = {_evaluated(condition, trial) for trial in self._valid_trials()} - {None}
        return condition if len(outcomes) > 1 else self.assume(function, left, right)

    def assume(self, function: str, left: Dim, right: Dim) -> Dim:
        """Like `compare`, but the example alone settles it, if it can."""
        if isinstance(difference := right - left, int):
            return call(function, 0, difference)
        if (known := self._plainly(function, difference)) is not None:
            return known
        match function, left.terms if isinstance(left, Size) else None, right:
            case "ne", (((Call(inner, first, second),), 1),), 0 if inner in _SIGNS:
                return self.assume(inner, first, second)
        outcome = self.at_example(condition := call(function, left, right))
        if outcome is None:
            return condition
        if not outcome:
            function, left, right = _OPPOSITES[function], right, left
        if function == "eq" and (bound := _bound_on(left, right) or _bound_on(right, left)):
            function, (left, right) = "le", bound
        held = call(function, left, right)
        self.guards[held] = Guard(held, f"{left} {_SIGNS[function]} {right}")
        return outcome

    def minimum(self, left: Dim, right: Dim) -> Dim:
        for first, second in ((left, right), (right, left)):
            if self.compare("le", first, second) == 1:
                return first
        return call("min", left, right)

    def maximum(self, left: Dim, right: Dim) -> Dim:
        for first, second in ((left, right), (right, left)):
            if self.compare("le", second, first) == 1:
                return first
        return call("max", left, right)

    def equalities(self) -> Iterator[tuple[str, Dim]]:
        """Each input's symbol that the model requires to equal a number or an earlier symbol."""
        order = list(self.examples)
        for condition in (*self.required, *self.guards):
            assert isinstance(condition, Size)
            match condition.terms:
                case (((Call("eq", left, right),), 1),) if self.at_example(condition):
                    names = [n.symbol for n in (left, right) if isinstance(n, Size)]
                    if all(names):
                        last = max(filter(None, names), key=order.index)
                        yield last, right if left == symbol(last) else left

    def _valid_trials(self) -> list[dict[str, int]]:
        for condition in list(self.required)[self._applied :]:
            if self.at_example(condition):
                self._trials = [trial for trial in self._trials if _evaluated(condition, trial)]
        self._applied = len(self.required)
        return self._trials

    def _plainly(self, function: str, difference: Dim) -> int | None:
        """The outcome of comparing 0 with a difference whose sign shows in its terms."""
        if self._is_natural(difference - 1):
            return int(function != "eq")
        if self._is_natural(-difference - 1):
            return int(function == "ne")
        if function == "le" and self._is_natural(difference):
            return 1
        return 0 if function == "lt" and self._is_natural(-difference) else None

    def _is_natural(self, size: Dim) -> bool:
        if isinstance(size, int):
            return size >= 0
        return all(
            factor > 0 and all(map(self._is_natural_atom, product))
            for product, factor in size.terms
        )

    def _is_natural_atom(self, atom: str | Call) -> bool:
        if isinstance(atom, str):
            return atom not in self.signed
        sides = map(self._is_natural, (atom.left, atom.right))
        return atom.function in _SIGNS or (any if atom.function == "max" else all)(sides)


def _evaluated(size: Dim, sizes: dict[str, int]) -> int | None:
    try:
        return int(evaluate(size, sizes)) if symbols_in(size) <= sizes.keys() else None
    except ZeroDivisionError:
        return None


def _bound_on(size: Dim, other: Dim) -> tuple[Dim, Dim] | None:
    """`n == min(n, 512)` reads better as `n <= 512`."""
    match other.terms if isinstance(other, Size) else None:
        case (((Call("min", left, right),), 1),) if size in (left, right):
            return size, right if size == left else left
    return None
