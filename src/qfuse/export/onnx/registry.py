"""The table of translations from our operators to ONNX's."""

from collections.abc import Callable
from typing import TypeAlias, TypeVar

from qfuse.export.onnx.scope import Tensor

# Takes the scope, the node, then each operand's real numbers (or None). Gives the outputs' real
# numbers, which the caller quantizes where they are codes.
Translation: TypeAlias = Callable[..., Tensor | list[Tensor]]
T = TypeVar("T", bound=Translation)

TRANSLATIONS: dict[str, Translation] = {}
# These translations get no operands: they read codes, weights or blocks themselves.
READ_THEMSELVES: set[str] = set()


def translates(*names: str, operands: bool = True) -> Callable[[T], T]:
    def register(translation: T) -> T:
        TRANSLATIONS.update(dict.fromkeys(names, translation))
        READ_THEMSELVES.update(() if operands else names)
        return translation

    return register
