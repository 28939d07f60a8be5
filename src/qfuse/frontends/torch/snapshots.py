"""Tells which attributes of a model a call has changed, and puts them back."""

import sys
import types
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from qfuse.frontends.torch.copying import is_weight
from qfuse.torch_internals import buffers_of, children_of, parameters_of, version_of

# Stands for the value of an attribute that is not set.
ABSENT = type("Absent", (), {})()
# A recurrent layer lists its parameters anew whenever one was replaced.
_BOOKKEEPING = frozenset({*vars(nn.Module()), "_flat_weights", "_flat_weight_refs"})
_SCALARS = (type(None), bool, int, float, str)


class Namespace(dict[str, Any]):
    """Attributes that count as those of the module that holds this."""


@dataclass(frozen=True)
class Attribute:
    """An attribute of a module, or of an object that a module holds. `name` is qualified."""

    name: str
    key: str
    holder: dict[str, Any] = field(compare=False, repr=False)

    def get(self) -> Any:
        return self.holder.get(self.key, ABSENT)

    def set(self, value: Any) -> None:
        if value is ABSENT:
            self.holder.pop(self.key, None)
        else:
            self.holder[self.key] = value

    def fill(self, value: Any) -> None:
        """Like `set`, but a container stays the same object, since a hook may hold it too."""
        present = self.get()
        if type(present) is type(value) and isinstance(value, dict | list | deque):
            _refill(present, _items(value))
        else:
            self.set(value)


class Snapshot:
    """All that can be reached from a model's attributes, as it is now.

    Without `elements` it copies no tensor, and so also serves while the model is traced.
    """

    def __init__(self, model: nn.Module, *, elements: bool = True) -> None:
        self._elements = elements
        self._holders: list[tuple[str, dict[str, Any], dict[str, Any]]] = []
        self._contents: list[tuple[Attribute, _Container | _Tensor | _Array]] = []
        self._registries: list[_Container] = []
        self._owners: set[int] = set()
        self._add_owner("", model)

    def changed(self) -> list[Attribute]:
        """The attributes that were set, or whose tensors or containers were written to."""
        replaced = [
            Attribute(prefix + key, key, holder)
            for prefix, holder, before in self._holders
            for key in {**before, **holder}
            if key not in _BOOKKEEPING
            if not is_same(holder.get(key, ABSENT), before.get(key, ABSENT))
        ]
        written = [attribute for attribute, content in self._contents if content.has_changed()]
        return list(dict.fromkeys([*replaced, *written]))

    def restore(self) -> None:
        for _, holder, before in self._holders:
            holder.clear()
            holder.update(before)
        for content in (*self._registries, *(content for _, content in self._contents)):
            if content.has_changed():
                content.restore()

    def changed_weights(self) -> list[str]:
        """The parameters that were written to, and are too large to have been copied."""
        tensors = [(a.name, c) for a, c in self._contents if isinstance(c, _Tensor)]
        return [name for name, tensor in tensors if tensor.copy is None and tensor.has_changed()]

    def _add_owner(self, prefix: str, owner: Any) -> None:
        if id(owner) in self._owners:
            return
        self._owners.add(id(owner))
        holders = [owner if isinstance(owner, Namespace) else vars(owner)]
        if isinstance(owner, nn.Module):
            holders += [parameters_of(owner), buffers_of(owner)]
            for name, child in owner.named_children():
                self._add(Attribute(prefix + name, name, children_of(owner)), prefix + name, child)
        for holder in holders:
            self._holders.append((prefix, holder, dict(holder)))
            for key, item in holder.items():
                if isinstance(item, Namespace):
                    self._add_owner(prefix, item)
                elif key in _BOOKKEEPING and isinstance(item, dict):
                    # A model may install hooks in its first call, and note that it has.
                    self._registries.append(_Container(item))
                elif key not in _BOOKKEEPING:
                    self._add(Attribute(prefix + key, key, holder), prefix + key, item)

    def _add(self, attribute: Attribute, path: str, item: Any, outer: tuple[int, ...] = ()) -> None:
        if isinstance(item, torch.Tensor):
            self._contents.append((attribute, _Tensor(item, self._elements)))
        elif isinstance(item, np.ndarray):
            self._contents.append((attribute, _Array(item)))
        elif _is_owner(item):
            self._add_owner(f"{path}.", item)
        elif isinstance(item, dict | list | deque | set | tuple) and id(item) not in outer:
            if not isinstance(item, tuple):
                self._contents.append((attribute, _Container(item)))
            for key, child in item.items() if isinstance(item, dict) else enumerate(item):
                if not isinstance(child, _SCALARS):
                    self._add(attribute, f"{path}.{key}", child, (*outer, id(item)))


def is_same(first: Any, second: Any) -> bool:
    """The same object, or equal plain values."""
    if first is second:
        return True
    return type(first) is type(second) and isinstance(first, _SCALARS) and bool(first == second)


def _is_owner(item: Any) -> bool:
    """Whether it is a module or an object of the model's own, and not a logger, a lock or code."""
    if isinstance(item, nn.Module | types.SimpleNamespace):
        return not isinstance(item, torch.jit.ScriptModule)
    package = str(type(item).__module__).partition(".")[0]
    foreign = package in sys.stdlib_module_names or package in ("torch", "qfuse")
    is_object = not isinstance(item, dict | type) and type(getattr(item, "__dict__", 0)) is dict
    return is_object and not foreign


class _Container:
    def __init__(self, container: Any) -> None:
        self.container, self.items = container, _items(container)

    def has_changed(self) -> bool:
        now = _items(self.container)
        return len(now) != len(self.items) or not all(map(is_same, now, self.items))

    def restore(self) -> None:
        _refill(self.container, self.items)


def _refill(container: Any, items: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        container.update(zip(items[: len(items) // 2], items[len(items) // 2 :], strict=True))
    else:
        (container.update if isinstance(container, set) else container.extend)(items)


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


class _Tensor:
    """A write through `.data` leaves the version as it was, so the elements are compared too."""

    def __init__(self, tensor: torch.Tensor, elements: bool) -> None:
        self.tensor, self.version = tensor, _version(tensor)
        self.copy: torch.Tensor | None = None
        if not elements:
            return
        is_dense = tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_meta)
        if is_dense and not is_weight(tensor):
            self.data, self.copy = tensor.data, tensor.detach().clone()

    def has_changed(self) -> bool:
        tensor, copy = self.tensor, self.copy
        if _version(tensor) != self.version:
            return True
        if copy is None or (copy.dtype == tensor.dtype and torch.equal(copy, tensor)):
            return False
        return copy.shape != tensor.shape or not ((copy == tensor) | copy.isnan()).all()

    def restore(self) -> None:
        if self.copy is not None:
            # An expanded view takes each of its elements once.
            own = tuple(slice(None if stride else 1) for stride in self.data.stride())
            self.data[own] = self.copy[own]
            self.tensor.data = self.data
            self.version = _version(self.tensor)


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else version_of(tensor)


class _Array:
    def __init__(self, array: Any) -> None:
        self.array, self.copy = array, array.copy()

    def has_changed(self) -> bool:
        return bool(self.array.tobytes() != self.copy.tobytes())

    def restore(self) -> None:
        self.array[...] = self.copy
