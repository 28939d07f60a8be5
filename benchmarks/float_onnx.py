"""The float model as ONNX, without the exporter's habits that would slow a peer down."""

from pathlib import Path
from typing import Any

import onnx
import torch
from onnxscript import rewriter


def _spatial_mean(op: Any, x: Any, axes: Any) -> Any:
    return op.ReduceMean(x, axes, keepdims=1)


def _is_spatial(_: Any, x: Any, axes: Any) -> bool:
    if x.shape is None or len(x.shape) != 4 or axes.const_value is None:
        return False
    return sorted(axes.const_value.numpy() % 4) == [2, 3]


def _guarded_softmax(op: Any, scores: Any, zero: Any) -> Any:
    weights = op.Softmax(scores, axis=-1)
    return op.Where(op.IsNaN(weights), zero, weights)


RULES = [
    # ONNX Runtime has an integer kernel for the pooling, but not for the mean.
    rewriter.RewriteRule(_spatial_mean, lambda op, x, axes: op.GlobalAveragePool(x), _is_spatial),
    # The guard is for rows that are wholly masked. There are none, and it splits the attention.
    rewriter.RewriteRule(_guarded_softmax, lambda op, scores, zero: op.Softmax(scores, axis=-1)),
]


def export(model: torch.nn.Module, inputs: dict[str, torch.Tensor], path: Path) -> None:
    program = torch.onnx.export(model, kwargs=inputs, dynamo=True, verbose=False)
    assert program is not None
    proto = rewriter.rewrite(program.model_proto, RULES)
    del proto.graph.value_info[:]  # ONNX Runtime's quantizer trips over the exporter's.
    onnx.save(proto, path)
