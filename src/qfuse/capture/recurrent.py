"""Keeps the sequence length of LSTMs, GRUs and plain RNNs free while a model is traced.

PyTorch finds their results' shapes by unrolling them, which fixes the length and is slow.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def _shapes_only(x: torch.Tensor, state: Any, *rest: Any) -> tuple[torch.Tensor, ...]:
    *_, bidirectional, _ = rest
    states = state if isinstance(state, list | tuple) else [state]
    features = states[0].shape[-1] * (2 if bidirectional else 1)
    return x.new_empty((*x.shape[:2], features)), *(s.new_empty(s.shape) for s in states)


@contextlib.contextmanager
def whole_recurrent_layers() -> Iterator[None]:
    layers = [getattr(torch.ops.aten, n).input for n in ("lstm", "gru", "rnn_tanh", "rnn_relu")]
    kernels = [dict(layer.py_kernels) for layer in layers]
    try:
        for layer in layers:
            layer.py_kernels[_COMPOSITE] = _shapes_only
            layer._dispatch_cache.clear()
        yield
    finally:
        for layer, original in zip(layers, kernels, strict=True):
            layer.py_kernels.clear()
            layer.py_kernels.update(original)
            layer._dispatch_cache.clear()
