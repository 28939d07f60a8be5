"""Guesses the next tokens from the text so far, and computes their logits ahead of need.

A step's time goes into reading the weights, so a few further tokens cost little. Their logits are
used only if the guessed tokens are then chosen. Guesses thus change the time and never the result.
"""

import contextlib
import math
import statistics
import sys
import time
from collections import deque
from collections.abc import Iterable

import numpy as np

from qfuse.errors import QfuseError
from qfuse.ir import Array
from qfuse.runtime.generation.cache import Cache
from qfuse.runtime.generation.decoder import Decoder, Sources

# With more, a step would leave the kernels that stream their weights.
MOST_GUESSES = 4
# How often a text goes on as it did before, if its last 1, 2, ... tokens came then too.
_USUAL_CHANCES = (0.2, 0.4, 0.55, 0.65, 0.7, 0.85)
# Those count for so many trials, beside the text's own.
_USUAL_TRIALS = 6
# What a guess adds to a step's time, as a share: before any is timed, and at the least.
_USUAL_PRICE, _LOWEST_PRICE = 0.25, 0.1
# Earlier steps are forgotten, so guesses that were too slow get another try.
_TIMED_STEPS = 32


class Guesser:
    """Expects a text to go on as it did after the longest earlier match of its end."""

    def __init__(self, tokens: Iterable[int]) -> None:
        # As a string, it is searched in microseconds.
        self._text = "".join(map(_character, tokens))
        self._hits = [_USUAL_TRIALS * chance for chance in _USUAL_CHANCES]
        self._trials = [_USUAL_TRIALS for _ in _USUAL_CHANCES]

    def append(self, token: int) -> None:
        """Also learns whether it would have guessed it."""
        if found := _sequel(self._text):
            guess, match = found
            self._hits[match] += guess == _character(token)
            self._trials[match] += 1
        self._text += _character(token)

    def guesses(self, most: int, least_chance: float) -> list[int]:
        """The next tokens, as far as there is that chance that all are right."""
        guessed, chance = "", 1.0
        while len(guessed) < most and (found := _sequel(self._text + guessed)):
            guess, match = found
            chance *= self._hits[match] / self._trials[match]
            if chance < least_chance:
                break
            guessed += guess
        return [*map(ord, guessed)]


def _character(token: int) -> str:
    return chr(token % sys.maxunicode)


def _sequel(text: str) -> tuple[str, int] | None:
    """What followed the longest match of the text's end, and that match's length less one."""
    found = None
    for length in range(1, len(_USUAL_CHANCES) + 1):
        start = text.rfind(text[-length:], 0, -1)
        if start < 0:
            break
        found = text[start + length], length - 1
    return found


class Pricer:
    """Times steps. Where arithmetic limits them and not memory, few guesses pay."""

    def __init__(self) -> None:
        self._steps: deque[tuple[int, float]] = deque(maxlen=_TIMED_STEPS)

    def record(self, guesses: int, seconds: float) -> None:
        self._steps.append((guesses, seconds))

    def price(self) -> float:
        """The share of a step's time that a guess adds, and so the chance at which it pays."""
        plain = statistics.median_low([seconds for n, seconds in self._steps if not n] or [0])
        if not plain:
            return math.inf
        shares = [(seconds / plain - 1) / guesses for guesses, seconds in self._steps if guesses]
        return max(statistics.median([_USUAL_PRICE, *shares]), _LOWEST_PRICE)


class Speculator:
    """A `Cache` that `guesses`, while it is asked for one sequence token by token."""

    def __init__(self, decoder: Decoder, guesses: bool = True) -> None:
        if not isinstance(guesses, bool | np.bool_):
            raise QfuseError(f"speculate is {guesses!r}, but must be True or False.")
        self._cache = Cache(decoder)
        self._most = MOST_GUESSES if guesses and decoder.is_exact else 0
        self._guesser, self._pricer = Guesser([]), Pricer()
        self._sequence: list[int] = []
        # The guesses that the cache holds beyond the sequence, each with the logits after it.
        self._ahead: list[tuple[int, Array]] = []

    def logits(self, ids: Array, sources: Sources | None = None) -> Array:
        sequence = ids[0].tolist() if len(ids) == 1 else []
        if self._sequence and sequence[:-1] == self._sequence and self._cache.has_sources(sources):
            return self.next_logits(sequence[-1])
        self._sequence, self._ahead = [], []
        logits = self._cache.logits(ids, sources)
        if sequence:
            # A summary or a translation repeats words of its source.
            source = sources["input_ids"][0].tolist() if sources and "input_ids" in sources else []
            self._sequence, self._guesser = sequence, Guesser([*source, *sequence])
        return logits

    def next_logits(self, token: int) -> Array:
        self._guesser.append(token)
        if not self._ahead or self._ahead[0][0] != token:
            self._cache.forget(len(self._ahead))
            self._ahead = []
            guesses = self._guesser.guesses(
                min(self._most, self._cache.room - 1), self._pricer.price()
            )
            if not guesses:
                self._cache.prepare()  # That serves many steps, so it is not timed.
            tokens, start = [token, *guesses], time.perf_counter()
            self._ahead = [*zip(tokens, self._step(tokens), strict=False)]
            self._pricer.record(len(guesses), time.perf_counter() - start)
        self._sequence.append(token)
        return self._ahead.pop(0)[1]

    def _step(self, tokens: list[int]) -> Array:
        """The logits after each token, or only after the first. A guess must not be what fails."""
        if len(tokens) > 1:
            with contextlib.suppress(QfuseError):
                logits = self._cache.logits_along(tokens)
                # A later token's NaN would spoil the earlier ones, even with no weight.
                if np.isfinite(logits.max()):
                    return logits
                self._cache.forget(len(tokens))
        return self._cache.next_logits(tokens[0])[None]
