"""What a translation of a PyTorch operator builds its nodes with, and the table of them all."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import torch

from qfuse.frontends.torch.symbols import Symbols
from qfuse.frontends.torch.tensors import dtype_name
from qfuse.ir import Shape
from qfuse.ops.graph_builder import GraphBuilder, Operand, axis_of, data, floats, number

__all__ = [
    "TRANSLATIONS", "Builder", "Operand", "Translation", "axis_of", "data", "floats", "number",
    "per_axis", "translates",
]  # fmt: skip

# Takes a builder, then the operator's arguments: tensors as values, and sizes as `Dim`.
Translation: TypeAlias = Callable[..., Any]
_Function = TypeVar("_Function", bound=Translation)

TRANSLATIONS: dict[str, Translation] = {}


def translates(names: str, namespace: str = "aten") -> Callable[[_Function], _Function]:
    """Registers a translation for every overload of these operators."""

    def register(function: _Function) -> _Function:
        TRANSLATIONS.update({f"{namespace}.{name}": function for name in names.split()})
        return function

    return register


class Builder(GraphBuilder):
    """Collects the nodes of one call. `expected` is the result that PyTorch traced for it."""

    def __init__(self, name: str, expected: Any, symbols: Symbols) -> None:
        super().__init__()
        self.name = name
        self.expected = expected
        self.symbols = symbols

    @property
    def traced(self) -> Any:
        return self.expected[0] if isinstance(self.expected, tuple | list) else self.expected

    @property
    def dtype(self) -> str:
        """The dtype of the (first) result, or of its parts if it is complex."""
        is_real_tensor = torch.is_tensor(self.traced) and not self.traced.is_complex()
        return dtype_name(self.traced.dtype) if is_real_tensor else "float32"

    @property
    def shape(self) -> Shape:
        """The shape of the (first) result."""
        return self.shape_of(self.traced)

    def shape_of(self, traced: torch.Tensor) -> Shape:
        return tuple(map(self.symbols.dim, traced.shape))

    def new_symbol(self) -> str:
        """A name for a size that depends on the data."""
        return self.symbols.fresh("count")


def per_axis(sizes: Any, rank: int, name: str) -> tuple[int, ...]:
    """One number for each spatial axis, where PyTorch lets one stand for all."""
    listed = list(sizes) if isinstance(sizes, list | tuple) else [sizes]
    return tuple(number(size, name) for size in listed * (rank // len(listed)))
