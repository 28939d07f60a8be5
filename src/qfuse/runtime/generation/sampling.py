"""The loop that generates one sequence, and its choice of each token."""

import math
from collections.abc import Callable, Iterator
from numbers import Integral, Real
from typing import Any

import numpy as np

from qfuse.errors import QfuseError
from qfuse.ir import Array
from qfuse.runtime.generation.decoder import Decoder, Sources
from qfuse.runtime.generation.prompts import language_token, read_prompt, with_task
from qfuse.runtime.generation.speculation import Speculator


def generate(
    decoder: Decoder,
    ids: Any,
    max_new_tokens: int,
    temperature: float | None,
    top_k: int | None,
    top_p: float | None,
    seed: int | None,
    language: str | None,
    speculate: bool,
) -> Iterator[int]:
    """Checks the arguments at once, and computes each token when it is asked for."""
    _require("max_new_tokens", max_new_tokens, Integral, "a whole number from 0")
    optional: list[tuple[Any, ...]] = [
        ("temperature", temperature, Real, "a number from 0"),
        ("top_k", top_k, Integral, "a whole number from 0"),
        ("top_p", top_p, Real, "a number from 0 to 1", 1),
        ("seed", seed, Integral, "a whole number from 0"),
    ]
    for name, number, *rule in optional:
        if number is not None:
            _require(name, number, *rule)
    prompt, sources = read_prompt(ids, decoder)
    spoken = language_token(decoder, language)
    if temperature is None:
        temperature = float(top_k is not None or top_p is not None)
    random = np.random.default_rng(seed)

    def choose(logits: Array) -> int:
        best = likeliest(logits)
        if not temperature:
            return best
        tokens, chances = candidates(logits, temperature, int(top_k or 0), top_p)
        return int(random.choice(tokens, p=chances))

    cache = Speculator(decoder, speculate)
    return _tokens(decoder, cache, prompt, sources, spoken, max_new_tokens, choose)


def likeliest(logits: Array) -> int:
    """Raises if one token's logits cannot give probabilities."""
    best = int(logits.argmax())  # Or the first NaN.
    if not math.isfinite(logits[best]):
        raise QfuseError(
            f"The model gives {logits[best]} as a token's logit, so none can be chosen. Check "
            "that the float model takes this input, and quantize on inputs like it."
        )
    return best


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
    decoder: Decoder,
    cache: Speculator,
    ids: Array,
    sources: Sources | None,
    language: int | None,
    count: int,
    choose: Callable[[Array], int],
) -> Iterator[int]:
    ids = with_task(ids, decoder, lambda start: cache.logits(start[None], sources)[0], language)
    if not count:
        return
    logits = cache.logits(ids[None], sources)[0]
    never, not_first = (
        np.array([token for token in decoder.setting(name) or [] if token < len(logits)], np.int64)
        for name in ("suppress_tokens", "begin_suppress_tokens")
    )
    logits[not_first] = -np.inf
    for left in reversed(range(count)):
        if len(never):
            logits[never] = -np.inf
        token = choose(logits)
        yield token
        if not left or decoder.ends_with(token):
            return
        logits = cache.next_logits(token)[0]


def _require(name: str, number: Any, kind: type, form: str, highest: float = math.inf) -> None:
    given: Any = number
    if not (isinstance(number, kind) and 0 <= given <= highest and given < math.inf):
        raise QfuseError(f"{name} is {number!r}, but must be {form}.")
