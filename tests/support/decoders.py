"""Tiny language models with random weights."""

import functools

import torch
import transformers

import qfuse

VOCABULARY, CONTEXT = 96, 96
_SIZES = {
    "vocab_size": VOCABULARY, "max_position_embeddings": CONTEXT, "hidden_size": 32,
    "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
    # With these, the next token depends on all that came before.
    "initializer_range": 0.2, "tie_word_embeddings": False,
}  # fmt: skip


def token_ids(batch, length, seed=1):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(3, VOCABULARY, (batch, length), generator=generator)


def decoder(family, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **_SIZES | settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def quantized(model, masks=False):
    batches = [token_ids(4, 16, seed) for seed in (10, 11)]
    if masks:
        batches = [{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in batches]
    return qfuse.quantize(model, batches, recipe=qfuse.Recipe(activation_bits=8))


@functools.cache
def llama():
    """The float model and the quantized one, which takes a mask."""
    model = decoder("llama")
    return model, quantized(model, masks=True)


def word_tokenizer():
    """Its words are the numbers of their tokens."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["<pad>", "<s>", "</s>", *map(str, range(3, VOCABULARY))]
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<pad>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, padding_side="left", **special
    )
