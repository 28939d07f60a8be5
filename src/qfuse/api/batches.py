"""How calibration data, in whatever form it comes, becomes calls of the model."""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from qfuse import compiler
from qfuse.api.arguments import check_inputs
from qfuse.errors import QfuseError, held_warnings
from qfuse.frontends.torch.arguments import is_input, runs, tensors_in
from qfuse.frontends.torch.borrowing import borrowing_copy, is_large
from qfuse.frontends.torch.errors import NotExportable
from qfuse.frontends.torch.isolation import one_tracer
from qfuse.frontends.torch.models import as_module, runnable_copy, signature_of
from qfuse.frontends.torch.tensors import dense, to_array
from qfuse.ir import Array, Graph
from qfuse.runtime.arguments import call_leaves
from qfuse.torch_internals import tree_map_only

_LABELS = ("labels", "label")
_TARGETS = ("y", "gt", "y_true", "ground_truth")
_TENSOR_ANNOTATIONS = (torch.Tensor, "Tensor", "torch.Tensor")
_LOOK_AHEAD = 8
_DECODING = {
    "min_new_tokens": 2, "max_length": 32, "max_new_tokens": None, "min_length": None,
    "num_beams": 1, "do_sample": False, "return_dict_in_generate": True,
}  # fmt: skip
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
        check_inputs(inputs)
        self.inputs = inputs
        self.model = model = as_module(model)
        self.parameters = list(signature_of(model).parameters.values())
        self.required = [
            p for p in self.parameters if p.default is p.empty and p.kind not in _VARIADIC
        ]
        weights = model.parameters()
        self.float_type = next((w.dtype for w in weights if w.is_floating_point()), torch.float32)
        self.notes: dict[str, None] = {}
        # By position, whether an item past the required ones is an input, and not a label.
        self._is_input: dict[int, bool] = {}
        self._takes_record: bool | None = None
        self._variadic_count = 0
        has_encoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
        self._decodes = has_encoder and hasattr(model, "generate")
        self._generator: torch.nn.Module | None = None

    def calls(self, data: Any) -> Iterator[Call]:
        for batch in batches_of(data):
            call = self.call(batch)
            if any(tensor.numel() for _, tensor in self.named_tensors(call)):
                yield self._with_decoder_inputs(call)

    def _with_decoder_inputs(self, call: Call) -> Call:
        """For an encoder-decoder that needs them, the tokens that the float model generates."""
        if not self._decodes:
            return call
        named = dict(zip((p.name for p in self.parameters), call.args, strict=False)) | call.kwargs
        if not named.keys().isdisjoint(("decoder_input_ids", "decoder_inputs_embeds", "labels")):
            return call
        with one_tracer(), held_warnings(), torch.no_grad():
            module = self._generator = self._generator or self._generating_copy(named)
            # Some make the decoder's inputs of the encoder's, and the others refuse to.
            with contextlib.suppress(ValueError):
                module(**named)
                return call
            generate: Any = module.generate
            ids = generate(**named, **_DECODING)["sequences"]
        self.notes["Calibration gave the decoder the tokens that the float model generates."] = None
        return Call(call.args, call.kwargs | {"decoder_input_ids": ids})

    def _generating_copy(self, named: dict[str, Any]) -> torch.nn.Module:
        first = tree_map_only(torch.Tensor, lambda t: t[:1] if t.dim() else t, named)

        def generate(module: Any) -> None:
            module.generate(**first, **_DECODING | {"max_length": 8})

        borrowed = borrowing_copy(self.model, generate) if is_large(self.model) else None
        return runnable_copy(self.model) if borrowed is None else borrowed

    def look_ahead(self, calls: Iterator[Call]) -> list[Call]:
        """The next call and, while they leave out an optional tensor, a few after it.

        The first call of a stream has no state to pass, and cannot show the model's whole work.
        """
        taken: list[Call] = []
        for call in itertools.islice(calls, _LOOK_AHEAD):
            rest = self.parameters[len(call.args) :]
            omits = any(p.default is None and p.name not in call.kwargs for p in rest)
            has_none = any(item is None for item in (*call.args, *call.kwargs.values()))
            if not (has_none or (omits and not taken)):
                return [*taken, call]
            # A loader may fill the same tensors again.
            taken.append(Call(*tree_map_only(torch.Tensor, torch.clone, tuple(call))))
        return taken

    def fullest(self, calls: Iterable[Call]) -> Call:
        """The first of the calls that pass the most tensors."""
        return max(calls, key=lambda call: len(list(self.named_tensors(call))))

    def call(self, batch: Any) -> Call:
        if self.inputs is not None:
            batch = self.inputs(batch)
        if isinstance(batch, Mapping) and self._is_one_argument(batch):
            call = self._from_sequence([dict(batch)])
        elif isinstance(batch, Mapping):
            call = Call((), dict(batch)) if self.inputs else self._from_mapping(batch)
        elif isinstance(batch, tuple | list) and not self._is_one_record(batch):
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

    def float_arrays(self, call: Call) -> Iterator[tuple[str, Array]]:
        """The float inputs but the masks, for a model whose graphs do not tell which are masks."""
        for name, tensor in self.named_tensors(Call(*map(self._on_cpu, call))):
            if tensor.is_floating_point() and "mask" not in name.lower():
                yield name, to_array(tensor)

    def named_tensors(self, call: Call) -> Iterator[tuple[str, torch.Tensor]]:
        names = [p.name for p in self.parameters if p.kind not in _VARIADIC]
        for index, argument in enumerate(call.args):
            yield from _tensors(names[index] if index < len(names) else f"#{index}", argument)
        for name, argument in call.kwargs.items():
            yield from _tensors(name, argument)

    def _from_sequence(self, items: Any) -> Call:
        count = len(self.required) or 1
        if len(items) > count and any(p.kind is p.VAR_POSITIONAL for p in self.parameters):
            count = self._variadic_count = self._variadic_count or self._fewest(items, count)
        if len(items) < count:
            names = ", ".join(p.name for p in self.required)
            raise QfuseError(
                f"The model needs {count} arguments ({names}), but a batch has {len(items)}. Make "
                f"each batch a tuple of them all, and the data a list of batches: [({names}), ...]."
            )
        while count < len(items) and self._fills_optional(items, count):
            count += 1
        if len(items) > count:
            self._note_dropped(f"the last {len(items) - count} of the {len(items)} items")
        named = [p.name for p in self.required if p.kind is p.KEYWORD_ONLY]
        positional = count - len(named)
        return Call(tuple(items[:positional]), dict(zip(named, items[positional:], strict=False)))

    def _fewest(self, items: Any, least: int) -> int:
        """How many items a `forward(*inputs)` needs in order to run."""
        with one_tracer(), held_warnings():
            module, given = runnable_copy(self.model), self._on_cpu(list(items))
            counts = range(least, len(items) + 1)
            return next((count for count in counts if runs(module, given[:count])), least)

    def _fills_optional(self, items: Any, index: int) -> bool:
        """Whether an item past the required ones is for the next parameter."""
        if index >= len(self.parameters) or any(p.kind is p.KEYWORD_ONLY for p in self.required):
            return False
        parameter, item = self.parameters[index], self._on_cpu(items[index])
        if parameter.default is not None or parameter.kind is parameter.KEYWORD_ONLY:
            return False
        if item is not None and index not in self._is_input:
            is_last = all(p.default is not None for p in self.parameters[index + 1 :])
            fills = not _looks_like_labels(item, parameter.name.lower(), is_last)
            # An encoder-decoder cannot be tried before its decoder has tokens.
            if fills and not (self._decodes and parameter.name.endswith(("_mask", "_ids"))):
                with one_tracer(), held_warnings():
                    given = self._on_cpu(list(items[: index + 1]))
                    fills = is_input(runnable_copy(self.model), given)
            self._is_input[index] = fills
            if fills:
                self.notes[
                    f"Calibration gave item {index + 1} of each batch to {parameter.name!r}."
                ] = None
        return item is None or self._is_input[index]

    def _is_one_argument(self, batch: Mapping[Any, Any]) -> bool:
        """Whether `forward` takes the mapping itself, as in `forward(features)`."""
        first = next(iter(self.required or self.parameters), None)
        if first is None or len(self.required) > 1 or first.kind in _VARIADIC:
            return False
        # Without a required parameter, any that a key names shows that the keys are names.
        names = {first.name} if self.required else {p.name for p in self.parameters}
        return names.isdisjoint(batch) and first.annotation not in _TENSOR_ANNOTATIONS

    def _is_one_record(self, batch: Any) -> bool:
        """Whether `forward` takes a named tuple itself, and not its first field."""
        if not hasattr(batch, "_fields") or len(self.required) != 1:
            return False
        if self._takes_record is None:
            with one_tracer(), held_warnings():
                module, given = runnable_copy(self.model), self._on_cpu(batch)
                self._takes_record = not runs(module, given[:1]) and runs(module, [given])
        return self._takes_record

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
        if isinstance(item, tuple) and hasattr(item, "_fields"):
            return type(item)(*map(self._on_cpu, item))
        if type(item) in (tuple, list):
            return type(item)(map(self._on_cpu, item))
        return {k: self._on_cpu(v) for k, v in item.items()} if type(item) is dict else item


def _looks_like_labels(item: Any, name: str, is_last: bool) -> bool:
    """Whether an item is unfit for the optional parameter of this name, even if the model runs."""
    tensors = tensors_in(item)
    if not tensors or name in _TARGETS or "label" in name or "target" in name:
        return True
    first = tensors[0]
    are_classes = first.dim() < 2 and not first.is_floating_point() and first.dtype != torch.bool
    if "mask" in name:
        return are_classes or bool(first.numel() and first.max() > 1)
    # One integer for each sample is a class, unless nothing else could be meant by the parameter.
    return are_classes and not is_last and "len" not in name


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


def refuse_other_arguments(graph: Graph, captured: Call, other: Call) -> None:
    """Raises `NotExportable` if the other call leaves out a tensor that the graph needs."""
    if len(tensors_in(tuple(other))) >= len(tensors_in(tuple(captured))):
        return
    with contextlib.suppress(QfuseError):
        if all(leaf is not None for leaf in call_leaves(graph, *other)):
            return
    raise NotExportable("Some batches leave out a tensor that others pass.")


def refuse_non_finite(
    tensors: Iterable[tuple[str, torch.Tensor]], batch: int, masks: Collection[str] | None = None
) -> None:
    floats = ((name, to_array(tensor)) for name, tensor in tensors if tensor.is_floating_point())
    compiler.refuse_non_finite(floats, batch, masks)
