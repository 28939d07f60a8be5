"""Hugging Face's own `generate`, on a quantized model.

This is the only file that builds on how `transformers` generates. It asks for no cache there: each
step gets the whole sequences, and qfuse's cache finds what it has computed of them already.
"""

import copy
import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import transformers
from torch import nn
from transformers import GenerationConfig, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput, Seq2SeqLMOutput

from qfuse.api.standing_in import GENERATOR, recorded_config
from qfuse.errors import QfuseError
from qfuse.frontends.torch.tensors import to_array
from qfuse.ir import Array, Graph
from qfuse.runtime.generation import Decoder, Speculator, cannot_generate, likeliest

# The arguments that need what a quantized model does not take or give.
_UNSUPPORTED = (
    "assistant_early_exit", "assistant_model", "cache", "decoder_inputs_embeds",
    "decoder_position_ids", "encoder_outputs", "inputs_embeds", "output_attentions",
    "output_hidden_states", "past_key_values", "position_ids", "prefill_chunk_size",
    "prompt_lookup_num_tokens", "return_token_timestamps", "token_type_ids",
)  # fmt: skip
_OWN_CACHE = {"use_cache": False, "cache_implementation": None, "cache_config": None}
_IDS = "generated ids"


def generation_config(settings: Any) -> Any:
    try:
        return GenerationConfig(**settings)
    except (TypeError, ValueError) as error:
        raise QfuseError(
            f"The model's generation settings are damaged ({error}). Quantize it again."
        ) from None


def describe(graph: Graph) -> Any:
    """A model without weights, whose `generate` is the float model's.

    An encoder-decoder's class may have its own, which reads the sizes of its layers.
    """
    fields: dict[str, Any] = recorded_config(graph) or {}
    if not fields.get("is_encoder_decoder"):
        return _Plain(PreTrainedConfig(vocab_size=graph.outputs[0].shape[-1]))
    name = graph.metadata.get(GENERATOR)
    kind = getattr(transformers, name, None) if isinstance(name, str) else None
    if not (isinstance(kind, type) and issubclass(kind, GenerationMixin)):
        raise cannot_generate(f"it has an encoder, and transformers has no class {name!r}")
    # A file must not choose kernels, which transformers would fetch.
    plain = {k: v for k, v in fields.items() if k[0] != "_" and not k.endswith("implementation")}
    model_class: Any = kind
    with torch.device("meta"):
        return model_class(model_class.config_class(**plain, attn_implementation="eager")).eval()


def generate(decoder: Decoder, described: Any, defaults: Any, /, *args: Any, **kwargs: Any) -> Any:
    speculate = kwargs.pop("speculate", True)
    # Each class has its own name for the first parameter. The second is always the settings.
    given = copy.deepcopy(args[1] if len(args) > 1 else kwargs.pop("generation_config", None))
    defaults = copy.deepcopy(defaults)
    settings = {k: v for c in (defaults, given) if c for k, v in vars(c).items() if v} | kwargs
    for name in _UNSUPPORTED:
        if settings.get(name) is not None and settings[name] is not False:
            raise QfuseError(f"A quantized model cannot generate with {name}. Leave that out.")
    tokens = {name: kwargs.get(name) for name in ("input_ids", "decoder_input_ids")}
    if described.main_input_name == "input_ids":
        tokens["The prompt"] = args[0] if args else kwargs.get("inputs")
    for name, ids in tokens.items():
        _check_ids(name, ids)
    for config in filter(None, (defaults, given)):
        vars(config).update(_OWN_CACHE)
    kwargs = {name: item for name, item in kwargs.items() if name not in _OWN_CACHE}
    base: Any = type(described)
    generator: Any = object.__new__(_generator_class(base))
    caches: Any = defaultdict(lambda: Speculator(decoder, speculate))
    vars(generator).update(vars(described), generation_config=defaults, _run=(decoder, caches))
    if len(args) > 1:
        return generator.generate(args[0], given, *args[2:], **kwargs)
    return generator.generate(*args, generation_config=given, **kwargs)


def _check_ids(name: str, ids: Any) -> None:
    is_batch = isinstance(ids, torch.Tensor) and ids.ndim == 2 and ids.numel()
    if ids is not None and (not is_batch or ids.is_floating_point()):
        raise QfuseError(
            f"{name} must be a tensor of token ids, of shape [batch, length], and not empty. "
            'Call generate(**tokenizer(text, return_tensors="pt")) on some text.'
        )


class _Plain(PreTrainedModel, GenerationMixin):  # type: ignore[misc]
    """Generates as any decoder-only model does."""


@functools.cache
def _generator_class(base: type) -> type:
    return type(base.__name__, (_Generator, base), {})


class _Generator:
    """Serves one call of `generate`, in front of a model's class."""

    device, dtype = torch.device("cpu"), torch.float32
    main_input_name: str
    _run: tuple[Decoder, dict[Any, Speculator]]

    def get_encoder(self, modality: Any = None) -> nn.Module:
        return _Handover(self.main_input_name)

    def forward(
        self,
        input_ids: Any = None,
        attention_mask: Any = None,
        decoder_input_ids: Any = None,
        decoder_attention_mask: Any = None,
        encoder_outputs: Any = None,
        **rest: Any,
    ) -> Any:
        """Padding is left out, so the rows that have as much of it run together."""
        decoder, caches = self._run
        if not decoder.sources:
            arrays, masks = {_IDS: input_ids}, {_IDS: attention_mask}
        else:
            name = self.main_input_name
            source = encoder_outputs[0] if encoder_outputs else rest.get(name, input_ids)
            arrays, masks = {_IDS: decoder_input_ids, name: source}, {_IDS: decoder_attention_mask}
            if any(param.name == "attention_mask" for param in decoder.sources):
                ones = torch.ones(len(source), source.shape[-1], dtype=torch.int64)
                arrays["attention_mask"] = ones if attention_mask is None else attention_mask
            elif not source.is_floating_point():
                masks[name] = attention_mask
        # The loop brings the encoder's result, and reads the last position. Any other caller may
        # read each, as Whisper's test for silence does.
        places = arrays[_IDS].shape[1] if decoder.sources and not encoder_outputs else 1
        shape: Any = (len(arrays[_IDS]), places, decoder.step.graph.outputs[0].shape[-1])
        logits = np.zeros(shape, np.float32)
        for padding, rows, group in _unpadded(arrays, masks):
            ids = group.pop(_IDS)
            for back in range(min(places, ids.shape[1]), 0, -1):
                start = ids[:, : ids.shape[1] + 1 - back]
                logits[rows, -back] = caches[padding].logits(start, group)
        for row in logits[:, -1]:
            likeliest(row)
        result: Any = torch.from_numpy(logits)
        return Seq2SeqLMOutput(logits=result)


class _Handover(nn.Module):
    """Stands for the encoder, and passes its input on. The cache runs the real one."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def forward(self, **kwargs: Any) -> Any:
        return BaseModelOutput(last_hidden_state=kwargs[self.name])


def _unpadded(
    tensors: dict[str, Any], masks: dict[str, Any]
) -> Iterator[tuple[Any, list[int], dict[str, Array]]]:
    """For each amount of padding, the rows that have it, and their arrays without it."""
    arrays = {name: to_array(tensor) for name, tensor in tensors.items()}
    real = {name: to_array(mask) != 0 for name, mask in masks.items() if mask is not None}
    if any(mask.shape != arrays[k].shape or not mask.any(1).all() for k, mask in real.items()):
        raise QfuseError(
            "Each prompt needs at least one token, and attention_mask the shape of input_ids."
        )
    groups = defaultdict(list)
    for row in range(len(arrays[_IDS])):
        groups[tuple(np.count_nonzero(~mask[row]) for mask in real.values())].append(row)
    for padding, rows in groups.items():
        group = {name: array[rows] for name, array in arrays.items()}
        group |= {k: group[k][mask[rows]].reshape(len(rows), -1) for k, mask in real.items()}
        yield padding, rows, group
