"""The layers that a sentence-transformers model adds to its transformer, read from its files."""

import collections
import json
import pkgutil
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from qfuse.errors import QfuseError

# The older files have a flag for each mode, and concatenate the results in this order.
_POOLING_FLAGS = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}


class SentenceFiles:
    """`modules` has each stage's kind and folder. It is empty unless the model pools its tokens."""

    def __init__(self, name: str) -> None:
        self.name = name
        listed = [
            (m["type"].rpartition(".")[2], m["path"]) for m in self.read("modules.json") or ()
        ]
        self.modules = listed if "Pooling" in dict(listed) else []

    def find(self, file: str, folder: str = "") -> Path | None:
        import huggingface_hub

        if Path(self.name).is_dir():
            return path if (path := Path(self.name, folder, file)).is_file() else None
        try:
            return Path(huggingface_hub.hf_hub_download(self.name, file, subfolder=folder or None))
        except huggingface_hub.errors.EntryNotFoundError:
            return None

    def read(self, file: str, folder: str = "") -> Any:
        path = self.find(file, folder)
        return json.loads(path.read_bytes()) if path else {}

    def text_settings(self) -> dict[str, Any]:
        """What the model's authors set, by the names of `TextSettings`."""
        own = self.read("sentence_bert_config.json", self.modules[0][1])
        general = self.read("config_sentence_transformers.json")
        settings = {
            "max_length": own.get("max_seq_length"),
            "lower_case": own.get("do_lower_case"),
            "prompt": (general.get("prompts") or {}).get(general.get("default_prompt_name")),
        }
        return {key: value for key, value in settings.items() if value}


class Pooler(nn.Module):
    """As a transformer's forward hook, it turns the result into the sentence's embedding.

    `prompt_tokens` counts the tokens that stand before each text's own.
    """

    def __init__(self, files: SentenceFiles, prompt_tokens: int) -> None:
        super().__init__()
        _, (kind, folder), *rest = files.modules
        if kind != "Pooling":
            raise _unknown(files, kind)
        pooling = files.read("config.json", folder)
        flagged = [
            mode for flag, mode in _POOLING_FLAGS.items() if pooling.get(f"pooling_mode_{flag}")
        ]
        modes = pooling.get("pooling_mode") or flagged or "mean"
        self.modes = [modes] if isinstance(modes, str) else modes
        if unknown := set(self.modes) - set(_POOLING_FLAGS.values()):
            raise _unknown(files, f"{unknown.pop()} pooling")
        self.skipped = 0 if pooling.get("include_prompt", True) else prompt_tokens
        self.width = files.read("config_sentence_transformers.json").get("truncate_dim")
        self.layers = nn.Sequential(*(_layer(files, *module) for module in rest))

    def forward(self, module: Any, args: Any, kwargs: Any, result: Any) -> dict[str, torch.Tensor]:
        tokens = result[0]
        mask = kwargs.get("attention_mask", args[1] if len(args) > 1 else None)
        if mask is None:
            mask = torch.ones(tokens.shape[:2], dtype=torch.int64)
        pooled = [_pool(mode, tokens, mask, self.skipped) for mode in self.modes]
        embedding = self.layers(torch.cat(pooled, 1))[:, : self.width]
        return {"sentence_embedding": embedding, "last_hidden_state": tokens}


def add_pooling(transformer: Any, files: SentenceFiles, prompt_tokens: int) -> None:
    """With a hook instead of a wrapper, the layers keep the names that recipes know them by."""
    transformer.sentence = Pooler(files, prompt_tokens).to(transformer.dtype)
    transformer.register_forward_hook(transformer.sentence, with_kwargs=True)


def _pool(mode: str, tokens: torch.Tensor, mask: torch.Tensor, skipped: int) -> torch.Tensor:
    """Positions count the tokens that the mask keeps, from 1, so padding may be on either side."""
    positions = (mask.cumsum(1) * mask).unsqueeze(2)
    chosen = positions > skipped
    if mode == "max":
        return tokens.masked_fill(~chosen, -torch.inf).amax(1)
    if mode == "cls":
        chosen = positions == skipped + 1
    elif mode == "lasttoken":
        chosen = positions == mask.sum(1)[:, None, None]
    weights = (positions * chosen if mode == "weightedmean" else chosen).to(tokens.dtype)
    total = weights.sum(1).clamp(min=1)
    return (tokens * weights).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


class _Normalize(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return nn.functional.normalize(x)


def _layer(files: SentenceFiles, kind: str, folder: str) -> nn.Module:
    if kind in ("Normalize", "Dropout"):
        return _Normalize() if kind == "Normalize" else nn.Identity()
    config = files.read("config.json", folder)
    activation = config.get("activation_function", "torch.nn.Tanh")
    if kind == "LayerNorm":
        parts: dict[str, nn.Module] = {"norm": nn.LayerNorm(config["dimension"])}
    elif kind == "Dense" and activation.startswith("torch.nn.") and not config.get("use_residual"):
        linear = nn.Linear(config["in_features"], config["out_features"], config.get("bias", True))
        parts = {"linear": linear, "activation": pkgutil.resolve_name(activation)()}
    else:
        raise _unknown(files, kind)
    layer = nn.Sequential(collections.OrderedDict(parts))
    if path := files.find("model.safetensors", folder):
        layer.load_state_dict(safetensors.torch.load_file(path))
    else:
        path = files.find("pytorch_model.bin", folder)
        layer.load_state_dict(torch.load(str(path), "cpu", weights_only=True))
    return layer


def _unknown(files: SentenceFiles, kind: str) -> QfuseError:
    return QfuseError(
        f"{files.name} has a {kind} stage that the command line cannot rebuild. Load it with "
        "sentence-transformers, and pass it to qfuse.quantize with call=."
    )
