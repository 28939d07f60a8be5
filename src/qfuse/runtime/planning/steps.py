"""A kernel call, and its arguments as the bytes of the struct that `arguments.h` declares."""

import struct
from collections.abc import Mapping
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
    """`variant` names the kernel in profiles."""

    node: Node
    kernel: str
    fields: Fields
    variant: str = ""
    macs: Dim = 0


class Arguments(NamedTuple):
    """A step's fields in the struct's order, and for each pointer its index among them."""

    values: list[Any]
    pointers: list[tuple[int, View]]


class Layout:
    """One kernel's struct, flattened."""

    def __init__(self, kernel: str) -> None:
        self.offsets: list[int] = []
        self._format = "="
        self._places = self._describe(kernel, 0)
        self.number = _native.CONSTANTS[f"KERNEL_{kernel}"]
        self.struct = struct.Struct(self._padded_to(_native.STRUCTS[kernel][0]))

    def flatten(self, fields: Fields) -> Arguments:
        arguments = Arguments([0] * len(self.offsets), [])
        _fill(self._places, fields, *arguments)
        return arguments

    def _padded_to(self, offset: int) -> str:
        return self._format + "x" * (offset - struct.calcsize(self._format))

    def _describe(self, name: str, start: int) -> dict[str, Any]:
        places: dict[str, Any] = {}
        for field, kind, offset, count in _native.STRUCTS[name][1]:
            if kind in _native.STRUCTS:
                places[field] = self._describe(kind, start + offset)
                continue
            places[field] = len(self.offsets)
            self.offsets += range(start + offset, start + offset + 8 * count, 8)
            self._format = (
                self._padded_to(start + offset) + ("f" if kind == "float" else "q") * count
            )
        return places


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
