"""Tries a model out, to learn which of its arguments it reads and which it can do without."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from qfuse.frontends.torch import trees
from qfuse.frontends.torch.eager import without_dynamo
from qfuse.frontends.torch.isolation import own_random_numbers
from qfuse.frontends.torch.replay import Replay
from qfuse.frontends.torch.snapshots import Snapshot
from qfuse.frontends.torch.tensors import same
from qfuse.ir import Graph, Size
from qfuse.ir.signature import leaves_in
from qfuse.ir.sizes import symbols_in
from qfuse.torch_internals import tree_leaves, tree_map_only


def tensors_in(item: Any) -> list[torch.Tensor]:
    leaves: list[Any] = []
    trees.describe(item, leaves)
    return [leaf for leaf in leaves if torch.is_tensor(leaf)]


def _outputs(module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The tensors that a private model gives, or `None` if it fails. It is left as it was."""
    snapshot = Snapshot(module)
    try:
        with torch.no_grad(), without_dynamo(), own_random_numbers():
            return [tensor.clone() for tensor in tensors_in(module(*args, **kwargs))]
    except Exception:
        # Models refuse an argument with every kind of exception.
        return None
    finally:
        snapshot.restore()


def _cloned(item: Any) -> Any:
    return tree_map_only(torch.Tensor, torch.clone, item)


class _Readers(TorchFunctionMode):
    def __init__(self) -> None:
        self.read: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.read.update(map(id, tree_leaves((args, kwargs))))
        return func(*args, **(kwargs or {}))


def runs(module: nn.Module, args: Sequence[Any]) -> bool:
    return _outputs(module, _cloned(list(args)), {}) is not None


def is_input(module: nn.Module, args: Sequence[Any]) -> bool:
    """Whether the model computes with its last argument, and not so as to give a loss."""
    given = _cloned(list(args))
    with _Readers() as readers:
        outputs = _outputs(module, given, {})
    if outputs is None or readers.read.isdisjoint(map(id, tensors_in(given[-1]))):
        return False
    without = _outputs(module, _cloned(list(args[:-1])), {})
    scalars = [sum(not tensor.dim() for tensor in result or ()) for result in (outputs, without)]
    return without is None or scalars[0] <= scalars[1]


class _Watched(dict[Any, Any]):
    """Notes the keys that are asked for. Whatever looks at the whole dict asks for all."""

    def __init__(self, items: Mapping[Any, Any]) -> None:
        super().__init__(items)
        self.unread = set(items)


def _watching(name: str, by_key: bool) -> Callable[..., Any]:
    def method(self: _Watched, *args: Any) -> Any:
        self.unread -= {args[0]} if by_key else set(self.unread)
        return getattr(dict, name)(self, *args)

    return method


for _name in ("__getitem__", "__contains__", "__delitem__", "get", "pop", "setdefault"):
    setattr(_Watched, _name, _watching(_name, by_key=True))
for _name in ("__iter__", "__len__", "__or__", "copy", "items", "keys", "popitem", "values"):
    setattr(_Watched, _name, _watching(_name, by_key=False))


def without_unread_keys(
    module: nn.Module, call: inspect.BoundArguments
) -> dict[str, list[str | int]]:
    """Takes out of the call's dicts what the model never asks for, such as labels. Names those."""
    declared = call.signature.parameters
    names = [
        name
        for name, item in call.arguments.items()
        if type(item) is dict and declared[name].kind is not inspect.Parameter.VAR_KEYWORD
    ]
    if not names or isinstance(module, Replay):
        return {}
    trial = call.signature.bind(*_cloned(call.args), **_cloned(call.kwargs))
    watched = {name: _Watched(trial.arguments[name]) for name in names}
    trial.arguments.update(watched)
    if _outputs(module, trial.args, trial.kwargs) is None:
        return {}
    unread = {}
    for name in names:
        items = call.arguments[name]
        if keys := [k for k in items if k in watched[name].unread and isinstance(k, str | int)]:
            unread[name] = keys
            call.arguments[name] = {key: item for key, item in items.items() if key not in keys}
    return unread


def turn_cache_off(module: nn.Module, call: inspect.BoundArguments) -> None:
    """Keeps a private Hugging Face model from filling a cache, which its graph could not return.

    Filling one may branch on the length. Without it, given positions could mean packed sequences,
    and a tuple of results would get shorter.
    """
    given = call.arguments | call.kwargs
    config: Any = getattr(module, "config", None)
    if not (hasattr(module, "generate") and getattr(config, "return_dict", False)):
        return
    if given.get("position_ids") is not None or given.get("return_dict") is False:
        return
    configs = {id(c): c for part in module.modules() if (c := getattr(part, "config", None))}
    caching = [c for c in configs.values() if getattr(c, "use_cache", None) is True]
    if caching and (expected := _outputs(module, _cloned(call.args), _cloned(call.kwargs))):
        for config in caching:
            config.use_cache = False
        actual = _outputs(module, _cloned(call.args), _cloned(call.kwargs))
        for config in caching:
            config.use_cache = not same(expected, actual)


def zero_defaults(module: nn.Module, call: inspect.BoundArguments, graph: Graph) -> Iterator[str]:
    """The float arguments for which `None` means zeros, as it does for most recurrent state."""
    for parameter in graph.signature.parameters[1:]:
        name, declared = parameter.name, call.signature.parameters.get(parameter.name)
        tensors = tensors_in(call.arguments.get(name))
        if declared is None or not (declared.default is None or declared.default is declared.empty):
            continue
        own = [graph.inputs[leaf.index] for leaf in leaves_in(parameter.tree)]
        others = {n for v in graph.inputs if v not in own for n in v.shape if isinstance(n, Size)}
        known = {size.symbol for size in others}
        is_sized = all(value.is_float and symbols_in(value.shape) <= known for value in own)
        if tensors and is_sized and _none_means_zeros(module, call, name):
            yield name


def _none_means_zeros(module: nn.Module, call: inspect.BoundArguments, name: str) -> bool:
    results = []
    for stand_in in (None, tree_map_only(torch.Tensor, torch.zeros_like, call.arguments[name])):
        trial = call.signature.bind(*_cloned(call.args), **_cloned(call.kwargs))
        trial.arguments[name] = stand_in
        results.append(_outputs(module, trial.args, trial.kwargs))
        if not results[-1]:
            return False
    return same(*results)
