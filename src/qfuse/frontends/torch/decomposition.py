"""Asks PyTorch how an operator that has no translation is made of simpler ones."""

import functools
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

from qfuse.frontends.torch.mutation import mutates_visibly
from qfuse.torch_internals import detect_fake_mode, is_composite, tree_flatten, tree_unflatten


@functools.cache
def _table() -> Any:
    return dict(torch.export.default_decompositions().items())


def decompose(op: Any, args: Any, kwargs: Any) -> tuple[fx.GraphModule, list[fx.Node]] | None:
    """A pure graph of the call, and the nodes among its arguments that it takes as inputs."""
    # Tracing takes a composite operator apart by itself.
    function = op if is_composite(op) else _table().get(op)
    if function is None:
        return None
    leaves, structure = tree_flatten((args, kwargs))
    inputs = list({leaf: None for leaf in leaves if isinstance(leaf, fx.Node)})

    def run(*traced: Any) -> Any:
        given = dict(zip(inputs, traced, strict=True))
        filled = [given[leaf] if isinstance(leaf, fx.Node) else leaf for leaf in leaves]
        args, kwargs = tree_unflatten(filled, structure)
        return function(*args, **kwargs)

    try:
        examples = [node.meta["val"] for node in inputs]
        with detect_fake_mode(examples):
            module = make_fx(run)(*examples)
    except Exception:
        # Whatever the cause, the operator can still run whole.
        return None
    return None if mutates_visibly(module) else (module, inputs)
