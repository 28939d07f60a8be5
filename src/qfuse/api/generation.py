"""Hugging Face's own `generate`, on a quantized model.

This is the only file that builds on how `transformers` generates. It asks for no cache there: each
step gets the whole sequences, and qfuse's cache finds what it has computed of them already.
"""

import copy
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

from qfuse.errors import QfuseError
from qfuse.runtime.generation import Cache, Decoder

# The arguments that need what a quantized model does not take or give.
_UNSUPPORTED = (
    "assistant_early_exit", "assistant_model", "cache", "inputs_embeds", "output_attentions",
    "output_hidden_states", "past_key_values", "position_ids", "prefill_chunk_size",
    "prompt_lookup_num_tokens", "token_type_ids",
)  # fmt: skip
_OWN_CACHE = {"use_cache": False, "cache_implementation": None, "cache_config": None}


def generation_config(settings: Any) -> Any:
    try:
        return GenerationConfig(**settings)
    except (TypeError, ValueError) as error:
        raise QfuseError(
            f"The model's generation settings are damaged ({error}). Quantize it again."
        ) from None


def generate(
    decoder: Decoder,
    defaults: Any,
    inputs: Any = None,
    generation_config: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    defaults, given = copy.copy(defaults), copy.copy(generation_config)
    settings = {k: v for c in (defaults, given) if c for k, v in vars(c).items() if v} | kwargs
    for name in _UNSUPPORTED:
        if settings.get(name) is not None and settings[name] is not False:
            raise QfuseError(f"A quantized model cannot generate with {name}. Leave that out.")
    for config in filter(None, (defaults, given)):
        vars(config).update(_OWN_CACHE)
    kwargs = {name: item for name, item in kwargs.items() if name not in _OWN_CACHE}
    generator: Any = _Generator(decoder, defaults)
    return generator.generate(inputs, given, *args, **kwargs)


class _Generator(PreTrainedModel, GenerationMixin):  # type: ignore[misc]
    """Serves one call of `generate`."""

    device, dtype = torch.device("cpu"), torch.float32

    def __init__(self, decoder: Decoder, defaults: Any) -> None:
        super().__init__(PreTrainedConfig(vocab_size=decoder.step.graph.outputs[0].shape[-1]))
        self.generation_config = defaults
        self.caches: dict[int, Cache] = defaultdict(lambda: Cache(decoder))

    def forward(self, input_ids: Any, attention_mask: Any = None, **flags: Any) -> Any:
        """Padding is left out, so the rows that have as much of it run together."""
        ids = input_ids.cpu().numpy()
        real = np.ones(ids.shape, bool) if attention_mask is None else attention_mask.cpu().numpy()
        if real.shape != ids.shape or not real.any(1).all():
            raise QfuseError(
                "Each prompt needs at least one token, and attention_mask the shape of input_ids."
            )
        padding, logits = (real == 0).sum(1), {}
        for count in np.unique(padding):
            (rows,) = np.nonzero(padding == count)
            tokens = ids[rows][real[rows] != 0].reshape(len(rows), -1)
            logits |= dict(zip(rows, self.caches[count].logits(tokens), strict=True))
        stacked: Any = torch.from_numpy(np.stack([logits[row] for row in range(len(ids))]))
        return CausalLMOutput(logits=stacked[:, None])
