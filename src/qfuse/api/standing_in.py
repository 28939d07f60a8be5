"""What lets a quantized module stand where its source stood: attributes and common arguments."""

import ast
import copy
import json
import sys
from collections.abc import Iterator
from typing import Any

from torch import nn

from qfuse.frontends.torch.script import ScriptedModule
from qfuse.ir import Branch, Fixed, Graph, Record
from qfuse.runtime.generation import GENERATION

# The metadata that names the class of transformers whose `generate` a model has.
GENERATOR = "qfuse.generator"
_LONGEST_LITERAL = 2**16
_OWN = frozenset(dir(nn.Module()))
# Hugging Face's models take these whether or not `forward` names them.
_FLAGS = frozenset({"return_dict", "use_cache", "output_attentions", "output_hidden_states"})


def record_attributes(graph: Graph, model: nn.Module) -> None:
    """Keeps the model's numbers, strings and containers of them, as Python literals.

    A Hugging Face model's generation settings are kept too.
    """
    changing = {slot.name.partition(".")[0] for slot in graph.state}
    literals = {
        name: repr(value)
        for name, value in _attributes(model)
        if not name.startswith("_") and name not in _OWN | changing and _is_literal(value)
    }
    if kept := {name: text for name, text in literals.items() if len(text) <= _LONGEST_LITERAL}:
        graph.metadata["qfuse.attributes"] = kept
    settings: Any = getattr(model, "generation_config", None)
    if hasattr(settings, "to_json_string"):
        graph.metadata[GENERATION] = json.loads(settings.to_json_string())
        library = [c for c in type(model).__mro__ if c.__module__.startswith("transformers.")]
        graph.metadata[GENERATOR] = (library or [type(model)])[0].__name__


def _attributes(model: nn.Module) -> Iterator[tuple[str, Any]]:
    if isinstance(model, ScriptedModule):
        yield from model.attributes.items()
    elif not type(model).__module__.startswith("qfuse."):
        for holder in (*reversed(type(model).__mro__), model):
            yield from vars(holder).items()


def _is_literal(value: Any) -> bool:
    if type(value) is dict:
        return all(map(_is_literal, value.items()))
    if type(value) in (list, tuple):
        return all(map(_is_literal, value))
    return type(value) in (type(None), bool, int, str) or (type(value) is float and value * 0 == 0)


def recorded_attribute(graph: Graph, name: str) -> Any:
    """Raises `AttributeError` if the model had none of that name."""
    try:
        return ast.literal_eval(graph.metadata["qfuse.attributes"][name][:_LONGEST_LITERAL])
    except (LookupError, MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
        raise AttributeError(
            f"The quantized model has no attribute {name!r}. It has the float model's numbers, "
            "strings and containers of them. For its methods too, quantize it with call=."
        ) from None


def reset_methods(graph: Graph) -> list[str]:
    """The names of the float model's methods that start a new stream."""
    names = graph.metadata.get("qfuse.resets")
    return list(map(str, names)) if isinstance(names, list) else []


def config_of(model: Any) -> Any:
    """A private copy of a Hugging Face model's configuration."""
    config = getattr(model, "config", None)
    return copy.deepcopy(config) if hasattr(config, "to_json_string") else config


def record_config(graph: Graph, config: Any) -> None:
    """Keeps a Hugging Face configuration's fields, and those that its class derives from them."""
    derived = {n: getattr(config, n, None) for n in ("num_labels", *config.attribute_map)}
    fields = json.loads(config.to_json_string(use_diff=False))
    graph.metadata["qfuse.config"] = {k: v for k, v in derived.items() if _is_literal(v)} | fields


def recorded_config(graph: Graph) -> Record | None:
    """A Hugging Face configuration's fields, as attributes."""
    fields = graph.metadata.get("qfuse.config")
    if not isinstance(fields, dict):
        return None
    config = Record(fields, _commit_hash=None)  # The pipelines of transformers 5.0 read it.
    if isinstance(labels := config.get("id2label"), dict):
        config["id2label"] = {int(k) if str(k).isdecimal() else k: v for k, v in labels.items()}
        config.setdefault("num_labels", len(labels))
    return config


def as_model_output(graph: Graph, record: Record) -> Any:
    """A file names no class, but a pipeline keeps only Hugging Face's own from becoming a dict."""
    generic = sys.modules.get("transformers.utils.generic")
    return generic.ModelOutput(record) if generic and "qfuse.config" in graph.metadata else record


def without_flags(graph: Graph, kwargs: dict[str, Any]) -> tuple[dict[str, Any], bool]:
    """The arguments without the flags that ask for nothing new, and whether to give a tuple."""
    config = graph.metadata.get("qfuse.config")
    if _FLAGS.isdisjoint(kwargs) or not isinstance(config, dict):
        return kwargs, False
    fixed = {p.name: p.tree.value for p in graph.signature.parameters if isinstance(p.tree, Fixed)}
    result = graph.signature.result
    is_record = isinstance(result, Branch) and result.kind == "record"

    def is_met(name: str, value: Any) -> bool:
        captured = config.get(name) if fixed.get(name) is None else fixed[name]
        if name == "return_dict":
            return is_record
        # A graph returns no cache in any case.
        return value is not None and (
            bool(value) == bool(captured) or (name, value) == ("use_cache", False)
        )

    met = {name for name in _FLAGS & kwargs.keys() if is_met(name, kwargs[name])}
    rest = {
        name: fixed[name] if name in met else value
        for name, value in kwargs.items()
        if name in fixed or name not in met
    }
    return rest, is_record and kwargs.get("return_dict") is False
