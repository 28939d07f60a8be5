"""Describes arguments and results as trees whose leaves are tensors."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from qfuse.errors import QfuseError, warn
from qfuse.ir import Branch, Fixed, Leaf, Parameter, Tree

_SCALARS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_PLAIN = (type(None), bool, int, float, str)


def describe(item: Any, leaves: list[Any]) -> Tree:
    """The tree of an argument or a result. Its tensors are appended to `leaves`."""
    if isinstance(item, (torch.Tensor, np.ndarray, *_SCALARS)):
        leaves.append(item)
        return Leaf(len(leaves) - 1, isinstance(item, _SCALARS))
    if isinstance(item, np.generic):
        return Fixed(item.item())
    cls = type(item)
    if cls in (tuple, list, torch.Size):
        kind = "list" if cls is list else "tuple"
        return Branch(kind, tuple(describe(child, leaves) for child in item))
    fields = _fields(item)
    if fields is None:
        return Fixed(item)
    keys = tuple(fields)
    children = tuple(describe(child, leaves) for child in fields.values())
    if cls is dict:
        return Branch("dict", children, keys)
    return Branch("record", children, keys, _Constructor(cls, keys))


def describe_result(result: Any, leaves: list[Any]) -> Tree:
    """Like `describe`, but an object that cannot be rebuilt, such as a cache, becomes `None`."""

    def clean(tree: Tree) -> Tree:
        if isinstance(tree, Branch):
            return dataclasses.replace(tree, children=tuple(map(clean, tree.children)))
        if isinstance(tree, Fixed) and not isinstance(tree.value, _PLAIN):
            warn(
                f"The model returns a {type(tree.value).__name__}, which a graph cannot hold: "
                "the quantized model gives None there. If it is a cache, pass use_cache=False. "
                "A language model's `generate` keeps a cache of its own either way."
            )
            return Fixed(None)
        return tree

    return clean(describe(result, leaves))


def bind(
    signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> inspect.BoundArguments:
    try:
        return signature.bind(*args, **kwargs)
    except TypeError as error:
        raise QfuseError(
            f"The batch does not fit forward({', '.join(signature.parameters)}): {error}. "
            "Pass inputs=, a function from a batch to the model's arguments."
        ) from None


def describe_call(
    forward: Callable[..., Any] | inspect.Signature,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    leaves: list[Any],
) -> tuple[Parameter, ...]:
    """Every parameter of `forward`, with the tree of what this call gives it."""
    signature = forward if isinstance(forward, inspect.Signature) else inspect.signature(forward)
    given = bind(signature, args, kwargs).arguments
    parameters = []
    for name, declared in signature.parameters.items():
        if declared.kind is declared.VAR_POSITIONAL:
            items = enumerate(given.get(name, ()))
            parameters += [Parameter(f"{name}{i}", describe(item, leaves)) for i, item in items]
        elif declared.kind is declared.VAR_KEYWORD:
            named = given.get(name, {}).items()
            parameters += [Parameter(key, describe(item, leaves), True) for key, item in named]
        else:
            tree = describe(given[name], leaves) if name in given else Fixed(declared.default)
            parameters.append(Parameter(name, tree, declared.kind is declared.KEYWORD_ONLY))
    return tuple(parameters)


def leaf_names(parameters: Sequence[Parameter]) -> list[str]:
    """A name for each tensor of a call, in the order of the leaves."""
    names: dict[int, str] = {}

    def visit(tree: Tree, name: str) -> None:
        if isinstance(tree, Leaf):
            names[tree.index] = name
        elif isinstance(tree, Branch):
            for key, child in zip(
                tree.keys or range(len(tree.children)), tree.children, strict=True
            ):
                visit(child, f"{name}_{key}")

    for parameter in parameters:
        visit(parameter.tree, parameter.name)
    return [names[index] for index in range(len(names))]


def _fields(item: Any) -> Mapping[Any, Any] | None:
    if isinstance(item, Mapping):
        return item
    if isinstance(item, tuple):
        names = getattr(item, "_fields", None) or getattr(item, "__match_args__", None)
        return dict(zip(names, item, strict=True)) if names else None
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        return {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
    if not callable(item) and any(isinstance(v, torch.Tensor) for v in _attributes(item).values()):
        return _attributes(item)
    return None


def _attributes(item: Any) -> Mapping[str, Any]:
    return getattr(item, "__dict__", {})


@dataclasses.dataclass(frozen=True)
class _Constructor:
    """Makes an instance from its fields. Unlike a closure, it can be pickled."""

    cls: Any
    keys: tuple[Any, ...]

    def __call__(self, children: list[Any]) -> Any:
        cls, fields = self.cls, dict(zip(self.keys, children, strict=True))
        if issubclass(cls, tuple):
            return cls._make(children) if hasattr(cls, "_make") else cls(children)
        if issubclass(cls, Mapping):
            return _mapping(cls, fields)
        instance = cls.__new__(cls)
        for key, child in fields.items():
            object.__setattr__(instance, key, child)
        return instance


def _mapping(cls: Any, fields: dict[Any, Any]) -> Any:
    try:
        return cls(**fields) if hasattr(cls, "__dataclass_fields__") else cls(fields)
    except TypeError:
        return fields
