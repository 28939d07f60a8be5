"""Complex tensors as pairs of real ones.

A native operator's complex result is a `torch` node that joins its two parts. The next native
operator reads those parts, so the node is left only where PyTorch or the caller needs it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch

from qfuse.frontends.torch.builder import TRANSLATIONS, Builder, Translation, translates
from qfuse.frontends.torch.errors import need
from qfuse.ir import Node, Value, constant
from qfuse.torch_internals import tree_leaves, tree_map

_JOIN = {"target": "aten.complex.default", "args": (("tensor", 0), ("tensor", 1)), "kwargs": ()}
_NAMESPACE = "complex"
_Function = TypeVar("_Function", bound=Translation)


@dataclass(frozen=True)
class Complex:
    """Two float32 tensors of one shape."""

    real: Value
    imag: Value

    def __iter__(self) -> Iterator[Value]:
        return iter((self.real, self.imag))

    def map(self, function: Callable[[Value], Value]) -> Complex:
        return Complex(function(self.real), function(self.imag))

    def interleaved(self, b: Builder) -> Value:
        """The parts side by side on a new last axis."""
        return b.cat([b.unsqueeze(part, part.rank) for part in self], self.real.rank)


def translates_complex(names: str) -> Callable[[_Function], _Function]:
    """Like `translates`, for calls that take or give `Complex` tensors."""
    return translates(names, _NAMESPACE)


def as_complex(b: Builder, x: Any) -> Complex:
    if isinstance(x, Complex):
        return x
    real = b.cast(x, "float32")
    return Complex(real, b.expand(b.cast(0, "float32"), real.shape))


def involves_complex(*items: Any) -> bool:
    return any(
        isinstance(leaf, complex)
        or (isinstance(leaf, Value) and leaf.dtype == "complex64")
        or (torch.is_tensor(leaf) and leaf.is_complex())
        for leaf in tree_leaves(items)
    )


def complex_translation(name: str) -> Translation | None:
    """The translation of a complex call, on ordinary values."""
    on_pairs = TRANSLATIONS.get(f"{_NAMESPACE}.{name}")

    def translation(b: Builder, *args: Any, **kwargs: Any) -> Any:
        assert on_pairs is not None
        args, kwargs = tree_map(lambda leaf: _split(b, leaf), (args, kwargs))
        return tree_map(lambda leaf: _joined(b, leaf), on_pairs(b, *args, **kwargs))

    return on_pairs and translation


def _split(b: Builder, x: Any) -> Any:
    if isinstance(x, complex):
        return Complex(b.cast(x.real, "float32"), b.cast(x.imag, "float32"))
    if not isinstance(x, Value) or x.dtype != "complex64":
        return x
    if x.data is not None:
        return Complex(*(constant(np.array(part)) for part in (x.data.real, x.data.imag)))
    is_joined = x.producer is not None and x.producer.attrs == _JOIN
    need(is_joined, "its complex operand does not come from a native operator")
    assert x.producer is not None
    return Complex(*x.producer.operands)


def _joined(b: Builder, z: Any) -> Any:
    if not isinstance(z, Complex):
        return z
    output = Value("complex64", z.real.shape)
    why = "complex runs in PyTorch: no native tensor is complex, so use torch.view_as_real"
    b.nodes.append(Node("torch", [*z], [output], dict(_JOIN), reason=why))
    return output
