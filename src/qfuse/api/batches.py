"""How calibration data, in whatever form it comes, becomes calls of the model."""

import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from qfuse import compiler
from qfuse.errors import QfuseError
from qfuse.frontends.torch.models import as_module, signature_of
from qfuse.frontends.torch.tensors import dense, to_array

_LABELS = ("labels", "label")
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def batches_of(data: Any) -> Iterable[Any]:
    """A tensor, an array or a mapping is one batch. Anything else holds batches."""
    if isinstance(data, torch.Tensor | np.ndarray | Mapping):
        return [data]
    iterable = isinstance(data, Iterable) or hasattr(data, "__getitem__")
    if not iterable or isinstance(data, str | bytes):
        raise QfuseError(
            f"The data is of type {type(data).__name__}. Pass batches of the model's inputs: a "
            "tensor, a list of them, a DataLoader or a generator."
        )
    batches: Iterable[Any] = data
    return batches


class Feeder:
    """Fits batches to one model's `forward`. `notes` tells what it dropped from them."""

    def __init__(self, model: Any, inputs: Callable[[Any], Any] | None = None) -> None:
        if inputs is not None and not callable(inputs):
            raise QfuseError("`inputs` must be a function from a batch to the model's arguments.")
        self.inputs = inputs
        model = as_module(model)
        self.parameters = list(signature_of(model).parameters.values())
        self.required = [
            p for p in self.parameters if p.default is p.empty and p.kind not in _VARIADIC
        ]
        weights = model.parameters()
        self.float_type = next((w.dtype for w in weights if w.is_floating_point()), torch.float32)
        self.notes: dict[str, None] = {}

    def calls(self, data: Any) -> Iterator[Call]:
        for batch in batches_of(data):
            call = self.call(batch)
            if any(tensor.numel() for _, tensor in self.named_tensors(call)):
                yield call

    def call(self, batch: Any) -> Call:
        if self.inputs is not None:
            batch = self.inputs(batch)
        if isinstance(batch, Mapping):
            call = Call((), dict(batch)) if self.inputs else self._from_mapping(batch)
        elif isinstance(batch, tuple | list):
            call = Call(tuple(batch), {}) if self.inputs else self._from_sequence(batch)
        else:
            call = self._from_sequence([batch])
        call = Call(self._on_cpu(call.args), self._on_cpu(call.kwargs))
        if not any(self.named_tensors(call)):
            raise QfuseError(
                f"A batch of type {type(batch).__name__} gives the model no tensor. Make it a "
                "tensor, an array, or a sequence or mapping of them; or pass inputs=, a function "
                "from a batch to the model's arguments."
            )
        return call

    def named_tensors(self, call: Call) -> Iterator[tuple[str, torch.Tensor]]:
        names = [p.name for p in self.parameters if p.kind not in _VARIADIC]
        for index, argument in enumerate(call.args):
            yield from _tensors(names[index] if index < len(names) else f"#{index}", argument)
        for name, argument in call.kwargs.items():
            yield from _tensors(name, argument)

    def _from_sequence(self, items: Any) -> Call:
        count = len(self.required) or 1
        if len(items) < count:
            names = ", ".join(p.name for p in self.required)
            raise QfuseError(
                f"The model needs {count} arguments ({names}), but a batch has {len(items)}. Make "
                f"each batch a tuple of them all, and the data a list of batches: [({names}), ...]."
            )
        if len(items) > count:
            self._note_dropped(f"the last {len(items) - count} of the {len(items)} items")
        named = [p.name for p in self.required if p.kind is p.KEYWORD_ONLY]
        positional = count - len(named)
        return Call(tuple(items[:positional]), dict(zip(named, items[positional:], strict=False)))

    def _from_mapping(self, batch: Mapping[Any, Any]) -> Call:
        declared = {p.name for p in self.parameters if p.kind not in _VARIADIC}
        required = [p.name for p in self.required]
        takes_any = any(p.kind is p.VAR_KEYWORD for p in self.parameters)

        def is_taken(key: Any) -> bool:
            if key in _LABELS and key not in required:
                return False
            # Raw text beside its tokens would otherwise be built into the graph.
            return key in declared or (takes_any and not _is_text(batch[key]))

        kept = {key: item for key, item in batch.items() if is_taken(key)}
        if not kept or any(name not in kept for name in required):
            raise QfuseError(
                f"A batch has the keys {list(batch)}, but the model's forward takes "
                f"{required or sorted(declared)}. Rename them, or pass inputs=, a function from a "
                "batch to the model's arguments."
            )
        if dropped := [key for key in batch if key not in kept]:
            self._note_dropped(", ".join(map(repr, dropped)))
        return Call((), kept)

    def _note_dropped(self, what: str) -> None:
        self.notes[f"Calibration dropped {what} of each batch. To use all, pass inputs=."] = None

    def _on_cpu(self, item: Any) -> Any:
        if isinstance(item, np.ndarray) and item.dtype.kind in "biuf":
            # NumPy's default is float64, whatever the model's.
            tensor = torch.from_numpy(item.astype(item.dtype.newbyteorder("="), order="C"))
            return tensor.to(self.float_type) if tensor.is_floating_point() else tensor
        if isinstance(item, torch.Tensor):
            return dense(item.detach().cpu())
        if type(item) in (tuple, list):
            return type(item)(map(self._on_cpu, item))
        return {k: self._on_cpu(v) for k, v in item.items()} if type(item) is dict else item


def _is_text(item: Any) -> bool:
    return isinstance(item, list | tuple) and any(isinstance(part, str) for part in item)


def _tensors(name: str, item: Any) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(item, torch.Tensor):
        yield name, item
    elif isinstance(item, Mapping | tuple | list):
        for key, child in item.items() if isinstance(item, Mapping) else enumerate(item):
            yield from _tensors(f"{name}[{key!r}]", child)
    elif not callable(item):
        for key, child in getattr(item, "__dict__", {}).items():
            if isinstance(child, torch.Tensor):
                yield f"{name}.{key}", child


def refuse_non_finite(
    tensors: Iterable[tuple[str, torch.Tensor]], batch: int, masks: Collection[str] | None = None
) -> None:
    floats = ((name, to_array(tensor)) for name, tensor in tensors if tensor.is_floating_point())
    compiler.refuse_non_finite(floats, batch, masks)
