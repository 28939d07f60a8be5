"""The way in: any kind of PyTorch model, with one example call, to a graph."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from qfuse.errors import QfuseError, warn
from qfuse.frontends.torch import trees
from qfuse.frontends.torch.arguments import turn_cache_off, without_unread_keys, zero_defaults
from qfuse.frontends.torch.borrowing import borrowing_copy, few_tokens, is_large
from qfuse.frontends.torch.copying import PARALLEL, evaluation_copy
from qfuse.frontends.torch.errors import NotExportable, summary
from qfuse.frontends.torch.export.dynamic_shapes import capture_free, reproduces
from qfuse.frontends.torch.export.exporting import FlatModel
from qfuse.frontends.torch.export.programs import ProgramModule
from qfuse.frontends.torch.isolation import isolated
from qfuse.frontends.torch.replay import Replay
from qfuse.frontends.torch.script import ScriptedModule
from qfuse.frontends.torch.state import export_with_state, record_restarts, refuse_hidden_state
from qfuse.frontends.torch.tensors import copied
from qfuse.ir import Branch, Fixed, Graph
from qfuse.runtime.arguments import UNREAD_KEYS, ZERO_DEFAULTS
from qfuse.torch_internals import children_of


def capture(model: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None) -> Graph:
    """The float graph of `model(*args, **kwargs)`. The model and the arguments stay as they are.

    Raises `NotExportable` if the model runs, but only define-by-run can capture it.
    """
    with isolated():
        return _capture(runnable_copy(as_module(model)), args, kwargs)


def capture_borrowing(
    model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Graph | None:
    """The same for a large model of tokens, in little memory. `None` for any other model.

    The graph's constants are the model's own weights, so it serves only while they stay the same.
    """
    if not is_large(model) or (few := few_tokens(args, kwargs)) is None:
        return None
    with isolated():
        module = borrowing_copy(model, lambda copy: copy(*copied(few[0]), **copied(few[1])))
        try:
            return None if module is None else _capture(module, few[0], few[1], borrows=True)
        except (NotExportable, QfuseError):
            return None


def _capture(
    module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any] | None, borrows: bool = False
) -> Graph:
    call = trees.bind(signature_of(module), args, kwargs or {})
    turn_cache_off(module, call)
    unread = without_unread_keys(module, call)
    args, kwargs = (call.args, call.kwargs) if unread else (args, kwargs or {})
    flat = FlatModel(module, args, kwargs, call.signature, borrows)
    expected = _float_result(flat)
    refuse_hidden_state(flat, expected)
    graph = capture_free(flat, export_with_state)
    if graph.state:
        record_restarts(graph, flat)
    if unread:
        graph.metadata[UNREAD_KEYS] = unread
    if zeros := list(zero_defaults(module, call, graph)):
        graph.metadata[ZERO_DEFAULTS] = zeros
    _record_wider_outputs(graph, flat)
    _record_changed_defaults(graph, flat)
    if not reproduces(graph, flat, expected) and all(t.isfinite().all() for t in flat.examples):
        warn(
            "On the first batch, the captured graph does not give the float model's result. "
            f"{_likely_cause(module, flat.examples)} Compare the quantized model with it "
            "before you rely on it."
        )
    return graph


def as_module(model: Any) -> nn.Module:
    """Any kind of model as a module that runs eagerly, and whose `forward` has a signature."""
    if isinstance(model, ExportedProgram):
        return ProgramModule(model)
    if isinstance(model, torch.jit.ScriptModule):
        return ScriptedModule(model)
    if not isinstance(model, nn.Module):
        raise QfuseError(
            f"The model is a {type(model).__name__}. Pass an nn.Module, an ExportedProgram or a "
            "ScriptModule."
        )
    # `torch.compile` only wraps a module.
    original = children_of(model).get("_orig_mod")
    return model if original is None else original


def signature_of(model: Any) -> inspect.Signature:
    """The parameters of `forward`, also behind a wrapper that hands on whatever it gets."""
    module = as_module(model)
    if isinstance(module, PARALLEL):
        return signature_of(module.module)
    return inspect.signature(module.forward)


def _likely_cause(module: nn.Module, inputs: Sequence[torch.Tensor]) -> str:
    if any(getattr(part, "use_nested_tensor", False) for part in module.modules()):
        return (
            "Without gradients, nn.TransformerEncoder writes zeros at padded positions, while the "
            "graph computes them as in training; enable_nested_tensor=False makes them agree."
        )
    if any(tensor.dtype == torch.float64 for tensor in inputs):
        return (
            "The graph rounds float64 inputs to float32, which keeps 7 digits; subtract a large "
            "offset, such as a timestamp's, before the model."
        )
    return "The model may draw random numbers, or compute outside PyTorch's operators."


def runnable_copy(module: nn.Module) -> nn.Module:
    """A private copy in evaluation mode, with an interpreter in the place of each scripted part."""
    if isinstance(module, Replay):
        return module
    return evaluation_copy(module, dict(_interpreters(module)))


def _interpreters(module: nn.Module, path: str = "") -> Iterator[tuple[int, ScriptedModule]]:
    for name, child in module.named_children():
        if isinstance(child, torch.jit.ScriptModule):
            yield id(child), ScriptedModule(child, path=path + name)
        else:
            yield from _interpreters(child, f"{path}{name}.")


def _record_wider_outputs(graph: Graph, flat: FlatModel) -> None:
    """A half model may give float32 logits, which float16 might not even hold."""
    usual = getattr(torch, graph.signature.float_type)
    for index, dtype in enumerate(flat.output_types):
        if dtype in (torch.float32, torch.float64) and dtype.itemsize > usual.itemsize:
            graph.metadata.setdefault("qfuse.wider_outputs", []).append([index, dtype.itemsize])


def _record_changed_defaults(graph: Graph, flat: FlatModel) -> None:
    """A call that leaves such an argument out means something else to the float model."""
    declared = signature_of(flat.model).parameters
    for parameter in flat.call:
        name, tree = parameter.name, parameter.tree
        default = declared[name].default if name in declared else inspect.Parameter.empty
        if isinstance(tree, Fixed) and default is not inspect.Parameter.empty:
            changed = tree.value is not default and (
                hasattr(default, "shape") or tree.value != default
            )
            if changed:
                graph.metadata.setdefault("qfuse.changed_defaults", []).append(name)


def _float_result(flat: FlatModel) -> Any:
    try:
        return flat.run(flat.examples)
    except QfuseError:
        raise
    except Exception as error:
        given = ", ".join(f"{str(t.dtype)[6:]}{list(t.shape)}" for t in flat.examples)
        first = flat.call[0] if flat.call else None
        if first and isinstance(first.tree, Branch) and first.tree.kind == "dict":
            given += f" with the keys {list(first.tree.keys)}, given whole as {first.name!r}"
        raise QfuseError(
            f"The float model fails on a batch of {given or 'no tensors'}: {summary(error)}. "
            "Pass batches that it accepts, or inputs= to make them so."
        ) from error
