"""What generation starts from: a prompt's tokens, or an encoder's input and its start tokens."""

from collections.abc import Callable
from typing import Any

import numpy as np

from qfuse.errors import QfuseError
from qfuse.ir import Array
from qfuse.runtime.generation.decoder import Decoder, Sources


def read_prompt(prompt: Any, decoder: Decoder) -> tuple[Array, Sources | None]:
    """The first tokens of the sequence, and the encoder's inputs if there is one."""
    if not decoder.sources:
        ids = _token_ids(prompt)
        decoder.check_length(len(ids))
        return ids, None
    if type(decoder.setting("decoder_start_token_id")) is not int:
        raise QfuseError(
            "Without PyTorch, a model with an encoder generates only if it names a "
            "decoder_start_token_id. Use qfuse.load(path).generate(...)."
        )
    start = map(decoder.setting, ("decoder_start_token_id", "forced_bos_token_id"))
    ids = np.array([token for token in start if isinstance(token, int)], np.int64)
    source = next(value for value in decoder.sources if value.name != "attention_mask")
    if source.name == "input_ids":
        given = _without_padding(_token_ids(prompt), decoder)[None]
        decoder.check_length(given.size)
    else:
        given = _array(prompt)
        given = given[None] if given.ndim < len(source.shape) else given
        if given.dtype.kind != "f" or given.ndim != len(source.shape) or len(given) != 1:
            raise QfuseError(
                f"This model generates from its {source.name}. Give one sample of them, as floats "
                f"of shape {list(source.shape[1:])}."
            )
    return ids, {source.name: given, "attention_mask": np.ones((1, given.shape[-1]), np.int64)}


def language_token(decoder: Decoder, language: str | None) -> int | None:
    """For a model of speech in many languages."""
    if language is None:
        return None
    known = {name.strip("<|>"): token for name, token in _languages(decoder).items()}
    if language not in known:
        choice = f"one of {', '.join(sorted(known))}" if known else "no language"
        raise QfuseError(f"The language is {language!r}, but this model takes {choice}.")
    return known[language]


def with_task(
    ids: Array, decoder: Decoder, logits: Callable[[Array], Array], language: int | None
) -> Array:
    """Asks a model of speech for the words alone, in the language that it hears unless told."""
    task = []
    if languages := list(_languages(decoder).values()):
        if language is None:
            language = languages[logits(ids)[languages].argmax()]
        task = [language, (decoder.setting("task_to_id") or {}).get("transcribe")]
    task.append(decoder.setting("no_timestamps_token_id"))
    return np.append(ids, np.array([token for token in task if token is not None], np.int64))


def _languages(decoder: Decoder) -> dict[str, int]:
    return dict(decoder.setting("lang_to_id") or {})


def _without_padding(ids: Array, decoder: Decoder) -> Array:
    """A tokenizer may have filled a source up at its end, and there is no mask to say so."""
    padding = decoder.setting("pad_token_id")
    last = np.flatnonzero(ids != padding).max(initial=0)
    # If the token that ends a text also pads it, the first of them belongs to the text.
    return ids[: last + 1 + decoder.ends_with(padding)]


def _array(given: Any) -> Array:
    try:
        return np.asarray(given)
    except (TypeError, ValueError):
        return np.zeros(0)


def _token_ids(ids: Any) -> Array:
    prompt = _array(ids)
    prompt = prompt[0] if prompt.ndim == 2 and len(prompt) == 1 else prompt
    if prompt.ndim != 1 or prompt.dtype.kind not in "iu" or not prompt.size:
        raise QfuseError(
            "The prompt must be one sequence of at least one token id, such as "
            "tokenizer.encode(text).ids. Call generate once for each prompt."
        )
    return prompt.astype(np.int64)
