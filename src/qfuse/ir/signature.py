"""How a call's arguments become a graph's flat inputs, and its flat outputs a result."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from qfuse.errors import QfuseError
from qfuse.ir.sizes import Dim


@dataclass(frozen=True)
class Guard:
    """A size that must not be zero, and what that demands of the inputs, in words."""

    condition: Dim
    text: str


@dataclass(frozen=True)
class Leaf:
    """The graph's input or output of this index. A `scalar` is a Python number to the user."""

    index: int
    scalar: bool = False


@dataclass(frozen=True)
class Fixed:
    """What capture built into the graph: `None`, a number, a string, or a tensor's elements."""

    value: Any


@dataclass(frozen=True)
class Branch:
    """A container: a `tuple`, `list`, `dict`, or `record` for any class with named fields.

    `build` makes the original class from the children. It is never saved.
    """

    kind: str
    children: tuple[Tree, ...]
    keys: tuple[str | int, ...] = ()
    build: Callable[[list[Any]], Any] | None = field(default=None, compare=False)


Tree: TypeAlias = Leaf | Fixed | Branch


def leaves_in(tree: Tree) -> list[Leaf]:
    if isinstance(tree, Branch):
        return [leaf for child in tree.children for leaf in leaves_in(child)]
    return [tree] if isinstance(tree, Leaf) else []


class Record(dict[Any, Any]):
    """Stands in for an output class: a mapping whose fields are also attributes and numbered."""

    def __getattr__(self, name: str) -> Any:
        if name in self:
            return self[name]
        raise AttributeError(name)

    def __missing__(self, key: Any) -> Any:
        if isinstance(key, int | slice):
            return tuple(self.values())[key]
        raise KeyError(key)


@dataclass(frozen=True)
class Parameter:
    """A parameter of `forward`. One that capture left at its default has that as a `Fixed`."""

    name: str
    tree: Tree
    keyword_only: bool = False


@dataclass(frozen=True)
class Signature:
    """`float_type` is the dtype of the model's float tensors; the graph itself uses float32."""

    parameters: tuple[Parameter, ...]
    result: Tree
    float_type: str = "float32"

    @classmethod
    def plain(cls, names: Sequence[str], outputs: int) -> Signature:
        leaves = tuple(Leaf(i) for i in range(outputs))
        parameters = tuple(Parameter(name, Leaf(i)) for i, name in enumerate(names))
        return cls(parameters, leaves[0] if outputs == 1 else Branch("tuple", leaves))

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """The tensors of a call, in the order of the graph's inputs."""
        names = [p.name for p in self.parameters if not p.keyword_only]
        if len(args) > len(names):
            raise self._mismatch(f"Got {len(args)} positional arguments")
        given = dict(zip(names, args, strict=False))
        for name, argument in kwargs.items():
            if name in given:
                raise self._mismatch(f"Got the argument {name!r} twice")
            given[name] = argument
        leaves: dict[int, Any] = {}
        for parameter in self.parameters:
            if parameter.name in given:
                _flatten(parameter.tree, given.pop(parameter.name), parameter.name, leaves)
            elif not isinstance(parameter.tree, Fixed):
                raise self._mismatch(f"The argument {parameter.name!r} is missing")
        for name, argument in given.items():
            if argument is not None:
                raise self._mismatch(f"Got the unexpected argument {name!r}")
        return [leaves[index] for index in range(len(leaves))]

    def unflatten(self, outputs: Sequence[Any], *, classes: bool = True) -> Any:
        """The model's result. Without `classes`, a `Record` stands in for each output class."""
        return _unflatten(self.result, outputs, classes)

    def output_names(self) -> dict[int, str]:
        """By index, each flat output's path in the result: `output`, `output_1`, `logits`."""
        return dict(_leaf_names(self.result, ""))

    def _mismatch(self, problem: str) -> QfuseError:
        names = ", ".join(p.name for p in self.parameters if not isinstance(p.tree, Fixed))
        return QfuseError(
            f"{problem}, but the model was quantized for ({names}). "
            "Pass those, or quantize it again on batches like this call."
        )


def _flatten(tree: Tree, argument: Any, path: str, leaves: dict[int, Any]) -> None:
    if isinstance(tree, Leaf):
        leaves[tree.index] = argument
        return
    if isinstance(tree, Fixed):
        if isinstance(tree.value, tuple):
            argument = tuple(np.ravel(argument).tolist())
        if hasattr(argument, "shape") or argument != tree.value:
            raise QfuseError(
                f"The argument {path!r} was fixed at {tree.value!r} when the model was quantized. "
                "Pass that value, or quantize again on batches that have the new one."
            )
        return
    children = _children(tree, argument)
    if children is None:
        form = f"keys {list(tree.keys)}" if tree.keys else f"{len(tree.children)} items"
        raise QfuseError(
            f"The argument {path!r} must be a {tree.kind} with {form}, as in calibration."
        )
    for key, child, item in zip(
        tree.keys or range(len(children)), tree.children, children, strict=True
    ):
        _flatten(child, item, f"{path}[{key!r}]", leaves)


def _children(tree: Branch, argument: Any) -> Sequence[Any] | None:
    if isinstance(argument, Mapping):
        matches = set(argument) == set(tree.keys) and len(argument) == len(tree.children)
        return [argument[key] for key in tree.keys] if matches else None
    if isinstance(argument, tuple | list) and tree.kind != "dict":
        return argument if len(argument) == len(tree.children) else None
    if tree.kind == "record" and all(hasattr(argument, str(key)) for key in tree.keys):
        return [getattr(argument, str(key)) for key in tree.keys]
    return None


def _unflatten(tree: Tree, outputs: Sequence[Any], classes: bool) -> Any:
    if isinstance(tree, Leaf):
        return outputs[tree.index].item() if tree.scalar else outputs[tree.index]
    if isinstance(tree, Fixed):
        return tree.value
    children = [_unflatten(child, outputs, classes) for child in tree.children]
    if classes and tree.build is not None:
        return tree.build(children)
    if tree.kind in ("tuple", "list"):
        return tuple(children) if tree.kind == "tuple" else children
    return (dict if tree.kind == "dict" else Record)(zip(tree.keys, children, strict=True))


def _leaf_names(tree: Tree, path: str) -> Iterator[tuple[int, str]]:
    if isinstance(tree, Leaf):
        yield tree.index, path or "output"
    elif isinstance(tree, Branch):
        for key, child in zip(tree.keys or range(len(tree.children)), tree.children, strict=True):
            name = f"{path or 'output'}_{key}" if path or isinstance(key, int) else key
            yield from _leaf_names(child, name)
