"""llama.cpp's files for a Hugging Face Llama, quantized with an importance matrix."""

import ctypes
import json
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
import torch

from benchmarks.data import Array

TYPES = {
    "Q8_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0,
    "Q4_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0,
    "IQ4_NL": llama_cpp.LLAMA_FTYPE_MOSTLY_IQ4_NL,
}


def _names(model: Any) -> Any:
    return gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)


def write_half(model: Any, tokenizer: Any, path: Path) -> None:
    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_token_merges([" ".join(pair) for pair in merges])
    names = _names(model)
    for name, parameter in model.named_parameters():
        weight = parameter.detach().numpy()
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # GGUF rotates neighbouring channels, and Hugging Face a head's two halves.
            halves = weight.reshape(-1, 2, config.head_dim // 2, config.hidden_size)
            weight = halves.swapaxes(1, 2).reshape(weight.shape)
        stored = weight.astype(np.float16) if weight.ndim == 2 else weight
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@torch.no_grad()
def importance(model: Any, ids: Array) -> dict[str, Array]:
    """The mean square of each input of each layer, which is what `llama-imatrix` records."""
    squares: dict[str, Array] = {}

    def record(name: str, _: Any, inputs: tuple[torch.Tensor]) -> None:
        squares[name] = squares.get(name, 0) + inputs[0].square().sum((0, 1)).numpy() / ids.size

    names = _names(model)
    hooks = [
        module.register_forward_pre_hook(partial(record, f"{names.get_name(name)}.weight"))
        for name, module in model.model.named_modules(prefix="model")
        if isinstance(module, torch.nn.Linear)
    ]
    for batch in torch.from_numpy(ids).split(8):
        model.model(batch, use_cache=False)
    for hook in hooks:
        hook.remove()
    return squares


def quantize(half: Path, kind: str, squares: dict[str, Array], path: Path) -> None:
    floats = ctypes.POINTER(ctypes.c_float)
    entries = [(name.encode(), a.ctypes.data_as(floats), a.size) for name, a in squares.items()]
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = TYPES[kind]
    # An empty entry ends the list.
    settings.imatrix = (llama_cpp.llama_model_imatrix_data * (len(entries) + 1))(*entries)
    if llama_cpp.llama_model_quantize(bytes(half), bytes(path), ctypes.byref(settings)):
        raise SystemExit(f"llama.cpp could not quantize {half} to {kind}.")
