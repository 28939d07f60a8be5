"""Which of a model's submodules fuse, by the compiler's own patterns."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from qfuse import passes
from qfuse.api.batches import Call, Feeder
from qfuse.errors import QfuseError, held_warnings
from qfuse.frontends.torch import capture
from qfuse.frontends.torch.lazy import traced_graphs
from qfuse.frontends.torch.models import as_module
from qfuse.ir import Graph, Source

# A chain passes through these stages in order, and may skip any.
_STAGES = {
    **dict.fromkeys(["conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d", "linear"], 0),
    "batch_norm": 1,
    **dict.fromkeys(["relu", "relu6", "hardtanh"], 2),
}


def find_fusions(model: Any, example: Any) -> list[list[str]]:
    """The chains of submodules that fuse when the model runs on one batch, in execution order.

    For example `[["conv1", "bn1", "relu"], ["layer.conv", "layer.bn"]]`.
    """
    call = next(Feeder(model).calls([example]), None)
    if call is None:
        raise QfuseError("The example is empty. Pass one batch of real inputs.")
    with held_warnings():
        graphs = list(_graphs(model, call))
    sources = [source for graph in graphs for node in graph.walk() for source in node.sources]
    layers = _layers(sources)
    chains: dict[tuple[str, ...], None] = {}
    for graph in graphs:
        order = {id(s): i for i, s in enumerate(s for node in graph.walk() for s in node.sources)}
        found = [c for node in passes.fuse(graph).walk() for c in _chains(node.sources, layers)]
        for chain in sorted(found, key=lambda chain: order.get(id(chain[0]), len(order))):
            chains[tuple(source.module for source in chain)] = None
    return [list(chain) for chain in chains if not any(_is_part(chain, c) for c in chains)]


def _graphs(model: Any, call: Call) -> Iterator[Graph]:
    """The work that this call does, whatever its Python decides on the way."""
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        yield capture(model, *call)
        return
    yield from traced_graphs(as_module(model), call)


def _layers(sources: Sequence[Source]) -> set[str]:
    """The modules that are one operator. A function called in a larger module has no name.

    A batch norm may hold its activation as a submodule, as timm's does.
    """
    ops: dict[str, set[str]] = {}
    for source in sources:
        ops.setdefault(source.module, set()).add(source.op)
    parents = {
        name.rsplit(".", depth)[0] for name in ops for depth in range(1, name.count(".") + 1)
    }
    return {
        name
        for name, own in ops.items()
        if name and len(own & _STAGES.keys()) == 1 and (name not in parents or "batch_norm" in own)
    }


def _chains(sources: Sequence[Source], layers: set[str]) -> Iterator[list[Source]]:
    chain: list[Source] = []
    for source in sources:
        stage = _STAGES.get(source.op) if source.module in layers else None
        if stage is None or (chain and stage <= _STAGES[chain[-1].op]):
            yield from [chain] if len(chain) > 1 else []
            chain = []
        if stage is not None:
            chain.append(source)
    yield from [chain] if len(chain) > 1 else []


def _is_part(chain: tuple[str, ...], other: tuple[str, ...]) -> bool:
    starts = range(len(other) - len(chain) + 1)
    return chain != other and any(other[start : start + len(chain)] == chain for start in starts)
