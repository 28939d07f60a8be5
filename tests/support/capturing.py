"""Holds captured graphs to the float model's own output."""

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from qfuse import format as file
from qfuse import ops
from qfuse.frontends.torch import capture
from qfuse.frontends.torch.export.exporting import FlatModel, export
from qfuse.runtime import fallback


class Function(nn.Module):
    """A function of tensors as a model in evaluation mode, with any layers that it uses."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)
        self.takes_self = bool(layers)
        self.eval()

    def forward(self, *args):
        return self.function(self, *args) if self.takes_self else self.function(*args)


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape)))


def captured(model, *args, **kwargs):
    """The graph, verified, and checked against the model on the example."""
    graph = capture(model, args, kwargs)
    ops.verify(graph)
    assert_matches(graph, model, *args, **kwargs)
    return graph


def fixed_capture(model, tensors):
    """The graph for these sizes alone, which is much quicker to get."""
    flat = FlatModel(model, tensors, {})
    return export(flat, flat.examples, ())


def run(graph, *args, **kwargs):
    arrays = [tensor.detach().numpy() for tensor in graph.signature.flatten(args, kwargs)]
    outputs = ops.Interpreter(graph, fallback.run).run(arrays)
    return graph.signature.unflatten([torch.from_numpy(np.array(array)) for array in outputs])


def assert_matches(graph, model, *args, **kwargs):
    actual = run(graph, *args, **kwargs)
    if isinstance(model, torch.export.ExportedProgram):
        model = model.module()
    with torch.no_grad():
        expected = model(*(x.clone() if torch.is_tensor(x) else x for x in args), **kwargs)
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if theirs is None or isinstance(theirs, str):
            assert ours == theirs
        else:
            torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=2e-5, equal_nan=True)


def reloaded(graph):
    """The graph after a trip through the file format, which refuses what a file may not hold."""
    (copy,), _ = file.from_bytes(file.to_bytes([graph], {}), custom_operators=False)
    return copy


def operators(graph):
    return [node.op for node in graph.walk()]


def sources(graph):
    return [tuple(source) for node in graph.walk() for source in node.sources]
