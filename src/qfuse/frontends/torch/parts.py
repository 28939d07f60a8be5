"""Captures one submodule of a model whose own Python goes on calling it."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from qfuse.frontends.torch import trees
from qfuse.frontends.torch.errors import NotExportable
from qfuse.frontends.torch.models import capture
from qfuse.frontends.torch.replay import Replay
from qfuse.frontends.torch.snapshots import Snapshot
from qfuse.frontends.torch.tensors import copied, to_array
from qfuse.ir import Branch, Fixed, Graph, Source, Tree
from qfuse.torch_internals import hooks_of

_PLAIN = (type(None), bool, int, float, str)


def capture_part(
    model: nn.Module, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Graph:
    """The graph of one call of a submodule's `forward`, with the names that the model gives.

    Raises `NotExportable` if the code around it could tell the graph from the submodule.
    """
    part = model.get_submodule(name)
    with torch.inference_mode(False), torch.no_grad():
        _refuse_effects(model, part, (tuple(args), dict(kwargs)))
        graph = capture(_without_hooks(part), *copied((tuple(args), dict(kwargs))))
    if graph.state and not isinstance(part, Replay):
        # Its state stays in its attributes, where the model's other methods look for it.
        raise NotExportable(f"It keeps {graph.state[0].name!r} between calls.")
    # An interpreted script knows its qualified name.
    for node in () if isinstance(part, Replay) else graph.walk():
        node.sources = tuple(Source(s.op, f"{name}.{s.module}".strip(".")) for s in node.sources)
    return graph


def _refuse_effects(model: nn.Module, part: nn.Module, call: Any) -> None:
    """A graph takes and gives tensors in containers, and does nothing else."""
    given: list[Any] = []
    form = trees.describe(call, given)
    if objects := list(_objects(form)):
        raise NotExportable(f"It takes a {objects[0]}.")
    if not given:
        raise NotExportable("It takes no tensor.")
    start = Snapshot(model)
    try:
        args, kwargs = private = copy.deepcopy(copied(call))
        result = part.forward(*args, **kwargs)
        left: list[Any] = []
        if trees.describe(private, left) != form or any(map(_differ, given, left)):
            raise NotExportable("It changes its arguments.")
        if objects := list(_objects(trees.describe(result, []))):
            raise NotExportable(f"It returns a {objects[0]}.")
        # The first call may fill caches.
        settled, (args, kwargs) = Snapshot(model), copied(call)
        part.forward(*args, **kwargs)
        if (changed := settled.changed()) and not isinstance(part, Replay):
            raise NotExportable(f"It sets {changed[0].name!r}, which other code may read.")
    finally:
        start.restore()


def _objects(tree: Tree) -> Iterator[str]:
    if isinstance(tree, Branch):
        for child in tree.children:
            yield from _objects(child)
    elif isinstance(tree, Fixed) and not isinstance(tree.value, _PLAIN):
        yield type(tree.value).__name__


def _differ(before: Any, after: Any) -> bool:
    arrays = [to_array(torch.as_tensor(tensor)) for tensor in (before, after)]
    return arrays[0].shape != arrays[1].shape or arrays[0].tobytes() != arrays[1].tobytes()


def _without_hooks(part: nn.Module) -> nn.Module:
    """The submodule's own hooks go on running around the graph."""
    if not any(hooks_of(part)):
        return part
    bare = object.__new__(type(part))
    vars(bare).update(vars(part), _forward_hooks={}, _forward_pre_hooks={})
    return bare
