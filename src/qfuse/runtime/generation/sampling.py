"""The loop that generates one sequence, and its choice of each token."""

import math
from collections.abc import Callable, Iterator
from numbers import Integral, Real
from typing import Any

import numpy as np

from qfuse.errors import QfuseError
from qfuse.ir import Array
from qfuse.runtime.generation.decoder import Cache, Decoder


def generate(
    decoder: Decoder,
    ids: Any,
    max_new_tokens: int,
    temperature: float | None,
    top_k: int | None,
    top_p: float | None,
    seed: int | None,
) -> Iterator[int]:
    """Checks the arguments at once, and computes each token when it is asked for."""
    _require("max_new_tokens", max_new_tokens, Integral, "a whole number from 0")
    _require("temperature", temperature or 0, Real, "a number from 0")
    _require("top_k", top_k or 0, Integral, "a whole number from 0")
    _require("top_p", top_p or 0, Real, "a number from 0 to 1", highest=1)
    _require("seed", seed or 0, Integral, "a whole number from 0")
    prompt = _prompt(ids, decoder)
    if temperature is None:
        temperature = float(top_k is not None or top_p is not None)
    random = np.random.default_rng(seed)

    def choose(logits: Array) -> int:
        if not temperature:
            return int(logits.argmax())
        tokens, chances = candidates(logits, temperature, top_k, top_p)
        return int(random.choice(tokens, p=chances))

    return _tokens(decoder, prompt, max_new_tokens, choose)


def candidates(
    logits: Array, temperature: float, top_k: int | None, top_p: float | None
) -> tuple[Array, Array]:
    """The tokens that may be drawn, and their probabilities."""
    tokens = np.arange(len(logits))
    if top_k and top_k < len(logits):
        tokens = np.flatnonzero(logits >= np.partition(logits, -top_k)[-top_k])
    with np.errstate(over="ignore"):
        weights = np.exp((logits[tokens].astype(np.float64) - logits.max()) / temperature)
    if top_p is not None and top_p < 1:
        # The weights below this bound add up to less than the share that is left out.
        likely = np.flatnonzero(weights >= (1 - top_p) * weights.sum() / len(weights) / 2)
        order = likely[np.argsort(-weights[likely], kind="stable")]
        kept = order[: np.searchsorted(weights[order].cumsum(), top_p * weights.sum()) + 1]
        tokens, weights = tokens[kept], weights[kept]
    return tokens, weights / weights.sum()


def _tokens(
    decoder: Decoder, ids: Array, count: int, choose: Callable[[Array], int]
) -> Iterator[int]:
    cache, ends, sources = Cache(decoder), decoder.setting("eos_token_id"), None
    if decoder.sources:
        sources = {"input_ids": ids[None], "attention_mask": np.ones_like(ids)[None]}
        start = map(decoder.setting, ("decoder_start_token_id", "forced_bos_token_id"))
        ids = np.array([token for token in start if isinstance(token, int)], np.int64)
    for _ in range(count):
        token = choose(cache.logits(ids[None], sources)[0])
        yield token
        if token in (ends if isinstance(ends, list) else [ends]):
            return
        ids = np.append(ids, token)


def _prompt(ids: Any, decoder: Decoder) -> Array:
    reads_text = any(source.name == "input_ids" for source in decoder.sources)
    if decoder.sources and not (
        reads_text and type(decoder.setting("decoder_start_token_id")) is int
    ):
        raise QfuseError(
            "Without PyTorch, a model with an encoder generates only from text, and only if it "
            "names a decoder_start_token_id. Use qfuse.load(path).generate(...)."
        )
    try:
        prompt = np.asarray(ids)
    except (TypeError, ValueError):
        prompt = np.zeros(0)
    prompt = prompt[0] if prompt.ndim == 2 and len(prompt) == 1 else prompt
    if prompt.ndim != 1 or prompt.dtype.kind not in "iu" or not prompt.size:
        raise QfuseError(
            "The prompt must be one sequence of at least one token id, such as "
            "tokenizer.encode(text).ids. Call generate once for each prompt."
        )
    decoder.check_length(len(prompt))
    return prompt.astype(np.int64)


def _require(name: str, number: Any, kind: type, form: str, highest: float = math.inf) -> None:
    given: Any = number
    if not (isinstance(number, kind) and 0 <= given <= highest and given < math.inf):
        raise QfuseError(f"{name} is {number!r}, but must be {form}.")
