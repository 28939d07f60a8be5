"""The way in for a quantized model: tells its form, and captures it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx, nn
from torch.export import ExportedProgram

from qfuse.errors import QfuseError, held_warnings
from qfuse.frontends.quantized.pairs import arrange
from qfuse.frontends.torch.errors import NotExportable, summary
from qfuse.frontends.torch.export.dynamic_shapes import capture_free
from qfuse.frontends.torch.export.exporting import FlatModel
from qfuse.frontends.torch.isolation import isolated
from qfuse.frontends.torch.quantized.decomposed import DecomposedModel, all_nodes, quantizer_name
from qfuse.frontends.torch.quantized.grids import ROUNDS
from qfuse.frontends.torch.quantized.legacy import LegacyModel
from qfuse.frontends.torch.state import export_with_state
from qfuse.ir import Graph
from qfuse.torch_internals import tree_leaves

_LEGACY_MODULES = ("torch.ao.nn.quantized", "torch.ao.nn.intrinsic.quantized")
_NOT_QUANTIZED = (
    "The model is in no form that from_quantized takes: the result of torchao's convert_pt2e, or "
    "a model with quantized:: operators. For a float model, use qfuse.quantize."
)


def as_importable(model: Any) -> DecomposedModel | LegacyModel:
    """A float module that computes what the quantized model does."""
    if isinstance(model, ExportedProgram):
        model = model.module()
    if not isinstance(model, nn.Module):
        raise QfuseError(f"The model is a {type(model).__name__}. {_NOT_QUANTIZED}")
    if isinstance(model, torch.jit.ScriptModule):
        return LegacyModel(model)
    if isinstance(model, fx.GraphModule) and any(map(quantizer_name, all_nodes(model))):
        return DecomposedModel(model)
    if any(type(module).__module__.startswith(_LEGACY_MODULES) for module in model.modules()):
        return LegacyModel(_scripted(model))
    if any(hasattr(module, "calculate_qparams") for module in model.modules()):
        raise QfuseError("The model still has observers. Convert it first, as with convert_pt2e.")
    raise QfuseError(_NOT_QUANTIZED)


def _scripted(model: nn.Module) -> torch.jit.ScriptModule:
    try:
        with held_warnings():
            script: torch.jit.ScriptModule = torch.jit.script(model)
    except Exception as error:
        raise QfuseError(
            f"The model cannot be scripted ({summary(error)}). Pass the result of "
            "torch.jit.trace(model, example) instead."
        ) from error
    return script


class _Unrounded(FlatModel):
    """Capture checks sizes by comparing results, so there neither side rounds its activations.

    A sum that is off in its last bit may round to another code, and a deep model magnifies that.
    """

    def run(self, tensors: Sequence[torch.Tensor], calls: int = 1) -> Any:
        token = ROUNDS.set(False)
        try:
            return super().run(tensors, calls)
        finally:
            ROUNDS.reset(token)

    def is_coarse(self) -> bool:
        """Tracing has rounded the constants among the activations."""
        return True


def _capture(flat: _Unrounded) -> Graph:
    exported: list[Graph] = []

    def without_rounding(*arguments: Any) -> Graph:
        exported.append(export_with_state(*arguments))
        plain = exported[-1].copy()
        for node in plain.walk():
            if any(source.op == "snap" for source in node.sources):
                node.output.replace_with(node.operands[0])
        plain.body.prune()
        return plain

    guards = capture_free(flat, without_rounding).guards
    return dataclasses.replace(exported[-1], guards=guards)


def capture_quantized(
    model: DecomposedModel | LegacyModel, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Graph:
    """The graph with the model's own scales and weights, in quantize/dequantize form."""
    with isolated():
        expected = _run(_Unrounded(model, args, kwargs))
        if isinstance(model, DecomposedModel):
            model.any_batch = True
            model.any_batch = _takes_any_batch(_Unrounded(model, args, kwargs), expected)
        try:
            # Each run puts the model back as it was when it was wrapped, `any_batch` included.
            graph = _capture(_Unrounded(model, args, kwargs))
        except NotExportable as error:
            raise QfuseError(
                f"The model cannot be imported: {error} Quantize the float model instead."
            ) from error
    if not any(node.op == "quantize" for node in graph.walk()) and model.weights.is_empty:
        raise QfuseError(_NOT_QUANTIZED)
    arrange(graph)
    model.weights.restore(graph)
    return graph


def _run(flat: FlatModel) -> Any:
    try:
        return flat.run(flat.examples)
    except QfuseError:
        raise
    except Exception as error:
        raise QfuseError(
            f"The model fails on the example: {summary(error)}. Pass a batch that it accepts."
        ) from error


def _takes_any_batch(flat: FlatModel, expected: Any) -> bool:
    """Whether a graph that was exported for one batch size treats each sample alike."""
    try:
        doubled = flat.run([torch.cat([tensor, tensor]) for tensor in flat.examples])
        for twice, once in zip(tree_leaves(doubled), tree_leaves(expected), strict=True):
            if isinstance(once, torch.Tensor):
                margin = 1e-3 * float(once.float().abs().max())
                torch.testing.assert_close(twice, torch.cat([once, once]), rtol=0, atol=margin)
    except Exception:
        return False
    return True
