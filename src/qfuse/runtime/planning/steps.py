"""A kernel call, and its arguments as the bytes of the struct that `arguments.h` declares."""

import functools
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from qfuse import _native
from qfuse.ir import Dim, Node
from qfuse.runtime.planning.views import View

# By a struct's field names: numbers, sizes, lists of those, views for pointers, and nested structs.
# A field that is absent, or None, is zero.
Fields: TypeAlias = Mapping[str, Any]


def code(name: str) -> int:
    """The number of a type, function or operation in C."""
    return _native.CONSTANTS[name.upper()]


@dataclass(frozen=True, slots=True)
class Step:
    """`variant` names the kernel in profiles. A chain has `stages`, each after its link."""

    node: Node
    kernel: str
    fields: Fields
    variant: str = ""
    macs: Dim = 0
    stages: tuple[tuple[Fields, "Step"], ...] = ()

    @property
    def layout(self) -> "Layout":
        if not self.stages:
            return LAYOUTS[self.kernel]
        return _chain_layout(*[name for _, step in self.stages for name in ("link", step.kernel)])

    def flatten(self) -> "Arguments":
        following = [fields for link, step in self.stages for fields in (link, step.fields)]
        return self.layout.flatten(self.fields, *following)


class Arguments(NamedTuple):
    """A step's fields in the struct's order, and for each pointer its index among them."""

    values: list[Any]
    pointers: list[tuple[int, View]]


class Layout:
    """One kernel's struct, and any that follow it, flattened."""

    def __init__(self, kernel: str, *following: str) -> None:
        self.offsets: list[int] = []
        self._format, self._end = ["="], 0
        self._places = []
        for name in (kernel, *following):
            start = self._end
            self._places.append(self._describe(name, start))
            self._add("", start + _native.STRUCTS[name][0], 0)
        self.number = _native.CONSTANTS[f"KERNEL_{kernel}"]
        self.struct = struct.Struct("".join(self._format))

    def flatten(self, *structs: Fields) -> Arguments:
        arguments = Arguments([0] * len(self.offsets), [])
        for places, fields in zip(self._places, structs, strict=True):
            _fill(places, fields, *arguments)
        return arguments

    def offset_of(self, path: Sequence[str]) -> int:
        """In bytes, of a field inside the kernel's nested structs."""
        place: Any = self._places[0]
        for name in path:
            place = place[name]
        offset: int = self.offsets[place]
        return offset

    def _add(self, letters: str, offset: int, size: int) -> None:
        self._format.append("x" * (offset - self._end) + letters)
        self._end = offset + size

    def _describe(self, name: str, start: int) -> dict[str, Any]:
        places: dict[str, Any] = {}
        for field, kind, offset, count in _native.STRUCTS[name][1]:
            if kind in _native.STRUCTS:
                places[field] = self._describe(kind, start + offset)
                continue
            letter, size = ("f", 4) if kind == "float" else ("q", 8)
            places[field] = len(self.offsets)
            self.offsets += range(start + offset, start + offset + size * count, size)
            self._add(letter * count, start + offset, size * count)
        return places


@functools.lru_cache(maxsize=64)
def _chain_layout(*following: str) -> Layout:
    return Layout("chain", *following)


def _fill(
    places: dict[str, Any], fields: Fields, values: list[Any], pointers: list[tuple[int, View]]
) -> None:
    for name, value in fields.items():
        kind = type(value)
        if kind is dict:
            _fill(places[name], value, values, pointers)
        elif kind is View:
            pointers.append((places[name], value))
        elif kind is list:
            values[places[name] : places[name] + len(value)] = value
        elif value is not None:
            values[places[name]] = value


LAYOUTS = {name: Layout(name) for name in _native.STRUCTS if f"KERNEL_{name}" in _native.CONSTANTS}
