"""What a call of a PyTorch function would do, found without computing it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import EllipsisType, NoneType
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from qfuse.frontends.torch.export.unspecializing import RECURRENT, recurrent_shapes
from qfuse.frontends.torch.isolation import one_tracer
from qfuse.torch_internals import FakeTensorMode, TorchDispatchMode, is_alias_of, version_of

Function: TypeAlias = Callable[..., Any]
Number: TypeAlias = int | float
# A call's arguments, with "tensor", "int", "index" or "float" wherever one of those stood.
Form: TypeAlias = Any

_SETTINGS = frozenset(
    {
        NoneType,
        EllipsisType,
        bool,
        str,
        torch.dtype,
        torch.device,
        torch.layout,
        torch.memory_format,
    }
)
_INTEGERS, _FLOATS, _SEQUENCES = (int, np.integer), (float, np.floating), (tuple, list)
_PRODUCTS = frozenset({"convolution", "mm", "addmm", "bmm", "baddbmm", "embedding"})


class Opaque(Exception):
    """An argument is of a kind that cannot be recorded."""


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Layout:
        if tensor.layout is not torch.strided or not tensor.is_cpu or tensor.is_nested:
            raise Opaque
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    def empty(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype)


@dataclass(frozen=True, eq=False)
class Effect:
    """A call's results, and how they relate to its tensors.

    `aliases` has for each result the tensor whose memory it shares, if any. `changes` is the
    tensor that the call overwrites and returns. `container` holds several results, with `None` at
    `gaps`. `text` tells calls apart by all but their sizes and numbers.
    """

    function: Function
    form: Form
    name: str
    results: tuple[Layout, ...]
    aliases: tuple[int | None, ...]
    changes: int | None
    container: type | None
    gaps: tuple[int, ...]
    sums_products: bool
    text: str

    def unpack(self, result: Any) -> list[torch.Tensor]:
        return [result] if self.container is None else [r for r in result if r is not None]

    def pack(self, results: list[Any]) -> Any:
        for index in self.gaps:
            results.insert(index, None)
        return results[0] if self.container is None else self.container(results)


@functools.lru_cache(maxsize=4096)
def name_of(function: Function) -> str:
    """`add` for `torch.add`, `Tensor.add_` and `Tensor.__add__`; a property's own name."""
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        name = getattr(function.__self__, "__name__", "")  # type: ignore[attr-defined]
    return name.partition(".")[0].strip("_")


def take_apart(item: Any, tensors: list[Any], numbers: list[Number], integer: str = "int") -> Form:
    """The form of an argument. Its tensors and numbers are appended to the lists."""
    if type(item) in _SETTINGS:
        return ("fixed", item)
    if isinstance(item, torch.Tensor):
        tensors.append(item)
        return "tensor"
    if isinstance(item, _INTEGERS):
        numbers.append(int(item))
        return integer
    if isinstance(item, _FLOATS):
        numbers.append(float(item))
        return "float"
    if isinstance(item, _SEQUENCES):
        kind = "tuple" if isinstance(item, tuple) else "list"
        return (kind, *[take_apart(part, tensors, numbers, integer) for part in item])
    if isinstance(item, slice):
        parts = (item.start, item.stop, item.step)
        return ("slice", *[take_apart(part, tensors, numbers) for part in parts])
    raise Opaque


def take_call_apart(
    name: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Form, list[Any], tuple[Number, ...]]:
    tensors: list[Any] = []
    numbers: list[Number] = []
    positional = take_apart(args, tensors, numbers, "index" if name == "getitem" else "int")
    named = take_apart(tuple(kwargs.values()), tensors, numbers) if kwargs else ("tuple",)
    return (positional, named, tuple(kwargs)), tensors, tuple(numbers)


def call(function: Function, form: Form, tensors: Sequence[Any], numbers: Sequence[Any]) -> Any:
    """Calls a function on the arguments that `take_call_apart` took apart, or on others."""
    leaves = iter(tensors), iter(numbers)
    args, named = _put_together(form[0], *leaves), _put_together(form[1], *leaves)
    return function(*args, **dict(zip(form[2], named, strict=True)))


def _put_together(form: Form, tensors: Iterator[Any], numbers: Iterator[Any]) -> Any:
    if isinstance(form, str):
        return next(tensors if form == "tensor" else numbers)
    if form[0] == "fixed":
        return form[1]
    parts = [_put_together(part, tensors, numbers) for part in form[1:]]
    return slice(*parts) if form[0] == "slice" else tuple(parts) if form[0] == "tuple" else parts


def number_kinds(form: Form) -> Iterator[str]:
    """For each number of a call: "int", "index" or "float"."""

    def kinds(part: Form) -> Iterator[str]:
        if isinstance(part, str):
            yield from () if part == "tensor" else (part,)
        elif part[0] != "fixed":
            for child in part[1:]:
                yield from kinds(child)

    yield from kinds(form[0])
    yield from kinds(form[1])


class _Spy(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.seen: list[Any] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


@functools.lru_cache(maxsize=16384)
def effect_of(
    function: Function, form: Form, layouts: tuple[Layout, ...], numbers: tuple[Number, ...]
) -> Effect | None:
    """`None` unless the call can wait: it gives tensors whose sizes do not depend on data."""
    name = name_of(function)
    if name.startswith("as_strided") or name in ("requires_grad", "set", "share_memory"):
        return None
    spy = _Spy()
    try:
        with one_tracer(), torch.inference_mode(False), torch.no_grad(), FakeTensorMode():
            tensors = [layout.empty() for layout in layouts]
            with spy:
                # PyTorch would unroll the layer, and read a packed sequence's sizes.
                result = call(
                    recurrent_shapes if name in RECURRENT else function, form, tensors, numbers
                )
            container = None if isinstance(result, torch.Tensor) else type(result)
            results = list(result) if isinstance(result, tuple | list) else [result]
            gaps = tuple(index for index, item in enumerate(results) if item is None)
            results = [item for item in results if item is not None]
            result_layouts = tuple(Layout.of(tensor) for tensor in results)
    except Exception:
        # If the call itself is at fault, the real one raises the real error.
        return None
    changed = [i for i, tensor in enumerate(tensors) if version_of(tensor)]
    if changed and not (len(changed) == 1 and result is tensors[changed[0]]):
        return None
    if changed and (result_layouts[0] != layouts[changed[0]] or _reshapes_in_place(spy.seen)):
        return None
    if not results or any(map(_is_random, spy.seen)):
        return None
    aliases = tuple(
        next((i for i, tensor in enumerate(tensors) if share_memory(r, tensor)), None)
        for r in results
    )
    operators = {operator.overloadpacket.__name__ for operator in spy.seen}
    types = [(len(layout.shape), layout.dtype) for layout in (*layouts, result_layouts[0])]
    return Effect(
        function,
        form,
        name,
        result_layouts,
        aliases,
        changed[0] if changed else None,
        container,
        gaps,
        bool(operators & _PRODUCTS)
        or name in ("einsum", "embedding_bag", "matmul", *RECURRENT)
        or "attention" in name,
        f"{name}{form}{types}",
    )


def share_memory(first: torch.Tensor, second: torch.Tensor | None) -> bool:
    return bool(is_alias_of(first, second))


def _is_random(operator: Any) -> bool:
    # Attention has the tag for its dropout, which is off in evaluation mode.
    return torch.Tag.nondeterministic_seeded in operator.tags and "attention" not in str(operator)


def _reshapes_in_place(operators: list[Any]) -> bool:
    return any(torch.Tag.inplace_view in operator.tags for operator in operators)
