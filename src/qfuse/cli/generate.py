"""`qfuse generate`."""

import functools
import os
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from qfuse import runtime
from qfuse.cli import recordings
from qfuse.cli.messages import foreign, note, print_json
from qfuse.cli.options import Encoding, Json, ModelFile, Threads
from qfuse.cli.preprocessing import sound_settings, text_settings
from qfuse.cli.texts import read_text
from qfuse.errors import QfuseError

_SAMPLING = "Sampling, in place of the likeliest token"
# A few steps of a 16-bit recording.
_SILENCE = 2e-4
_Tokens = Callable[[Any], Iterator[int]]


def generate(
    model_file: ModelFile,
    prompt: Annotated[
        str, typer.Argument(help="A message or the start of a text, which - reads; or a recording.")
    ],
    max_new_tokens: Annotated[int, typer.Option(min=1, help="Stop after so many tokens.")] = 256,
    chat: Annotated[
        bool, typer.Option(help="Put the prompt in the model's chat template, if it has one.")
    ] = True,
    language: Annotated[
        str | None, typer.Option(help="Of a recording, such as en.", show_default="detected")
    ] = None,
    speculate: Annotated[
        bool, typer.Option(help="Guess tokens ahead. That changes only the speed.")
    ] = True,
    encoding: Encoding = None,
    threads: Threads = None,
    as_json: Json = False,
    temperature: Annotated[
        float | None, typer.Option(min=0, help="Divides the logits.", rich_help_panel=_SAMPLING)
    ] = None,
    top_k: Annotated[
        int | None,
        typer.Option(min=1, help="Draw from so many tokens.", rich_help_panel=_SAMPLING),
    ] = None,
    top_p: Annotated[
        float | None,
        typer.Option(min=0, max=1, help="Draw from this much mass.", rich_help_panel=_SAMPLING),
    ] = None,
    seed: Annotated[
        int | None, typer.Option(min=0, help="Makes it repeatable.", rich_help_panel=_SAMPLING)
    ] = None,
) -> None:
    """Generate text, or transcribe a recording, and print it as it comes."""
    model = runtime.load(model_file, threads=threads)
    options: dict[str, Any] = {
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "seed": seed,
        "language": language,
        "speculate": speculate,
    }
    tokens = functools.partial(model.generate, max_new_tokens=max_new_tokens, **options)
    output = _Output(silent=as_json)
    try:
        if "transcript" in model.metadata:
            figures, summary = _transcribe(model, Path(prompt), tokens, output)
        else:
            text = read_text(Path("-"), encoding) if prompt == "-" else prompt
            figures, summary = _continue(model, text, chat, tokens, output)
    finally:
        if output.text and not as_json:
            print(flush=True)
    if as_json:
        counts = {"new_tokens": output.count, "tokens_per_second": output.rate}
        print_json({"text": output.text, **figures, **counts})
    else:
        speed = f", at {output.rate:.1f} tokens a second" if output.rate else ""
        note(f"{summary}, and generated {output.count} token(s){speed}.")


@dataclass
class _Output:
    """Prints tokens as they come, and times them."""

    silent: bool
    text: str = ""
    waits: list[float] = field(default_factory=list)
    """For the first token of each sequence, which comes from the prompt's pass."""
    steps: list[float] = field(default_factory=list)

    @property
    def count(self) -> int:
        return len(self.waits) + len(self.steps)

    @property
    def rate(self) -> float | None:
        return len(self.steps) / sum(self.steps) if self.steps else None

    def write(self, tokens: Iterator[int], tokenizer: Any, before: list[int]) -> int:
        """Returns the last token."""
        from tokenizers.decoders import DecodeStream

        stream, times = DecodeStream(before, skip_special_tokens=True), self.waits
        start = time.perf_counter()
        for token in tokens:
            times.append(time.perf_counter() - start)
            start, times = time.perf_counter(), self.steps
            piece = stream.step(tokenizer, token) or ""
            self.text += piece
            if not self.silent:
                print(piece, end="", flush=True)
        return token


def _continue(
    model: runtime.Model, prompt: str, chat: bool, tokens: _Tokens, output: _Output
) -> tuple[dict[str, Any], str]:
    if Path(prompt).suffix.lower() in recordings.SUFFIXES and os.path.isfile(prompt):
        raise QfuseError(f"{prompt} is a recording, but this model takes text. Give it a prompt.")
    tokenizer = _tokenizer(text_settings(model.metadata).tokenizer)
    ids = _encode(tokenizer, prompt, model.metadata, chat)
    output.write(tokens(ids), tokenizer, [] if model.decoder().sources else ids)
    figures = {"prompt_tokens": len(ids), "prompt_seconds": output.waits[0]}
    return figures, f"Read {len(ids)} token(s) in {output.waits[0]:.2f} s"


def _transcribe(
    model: runtime.Model, path: Path, tokens: _Tokens, output: _Output
) -> tuple[dict[str, Any], str]:
    """One window after another, each on its own."""
    if not os.path.isfile(path):
        raise QfuseError(f"This model transcribes speech, and {path} is no file. Name a WAV file.")
    tokenizer, settings = _tokenizer(model.metadata["transcript"]), sound_settings(model.metadata)
    heard = 0.0
    for window in recordings.windows(path, settings.seconds):
        sound = window.read(settings.rate)
        heard += len(sound) / settings.rate
        # Models make words up for silence.
        if sound.size and np.ptp(sound) > _SILENCE:
            last = output.write(tokens(settings.apply(sound)), tokenizer, [])
            if not model.decoder().ends_with(last):
                note(
                    f"\nWarning: The words up to {heard:.0f} s are cut off. Raise --max-new-tokens."
                )
    if not output.count:
        note(f"Warning: {path} is silent.")
    seconds = sum(output.waits + output.steps)
    figures = {"sound_seconds": heard, "seconds": seconds}
    return figures, f"Transcribed {heard:.1f} s of sound in {seconds:.2f} s"


def _tokenizer(description: str) -> Any:
    from tokenizers import Tokenizer

    with foreign("The model's tokenizer is damaged", "Quantize it again."):
        tokenizer = Tokenizer.from_str(description)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _encode(tokenizer: Any, prompt: str, metadata: Mapping[str, Any], chat: bool) -> list[int]:
    around = metadata.get("chat") if chat else None
    with foreign("The prompt cannot be tokenized"):
        # A template spells out its special tokens.
        text = prompt.join(around) if around else prompt
        ids: list[int] = tokenizer.encode(text, add_special_tokens=not around).ids
    if not ids or not (prompt.strip() if around else prompt):
        raise QfuseError("The prompt is empty. Give a message, or the start of a text.")
    return ids
