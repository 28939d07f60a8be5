"""`qfuse generate`."""

import sys
import time
from collections.abc import Mapping
from typing import Annotated, Any

import typer

from qfuse import runtime
from qfuse.cli.messages import foreign, note, print_json
from qfuse.cli.options import Json, ModelFile, Threads
from qfuse.cli.preprocessing import text_settings
from qfuse.errors import QfuseError

_SAMPLING = "Sampling, in place of the likeliest token"


def generate(
    model_file: ModelFile,
    prompt: Annotated[str, typer.Argument(help="A message or the start of a text; - reads it.")],
    max_new_tokens: Annotated[int, typer.Option(min=1, help="Stop after so many tokens.")] = 256,
    chat: Annotated[
        bool, typer.Option(help="Put the prompt in the model's chat template, if it has one.")
    ] = True,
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
    """Generate text with a quantized language model, and print it as it comes."""
    from tokenizers import Tokenizer
    from tokenizers.decoders import DecodeStream

    model = runtime.load(model_file, threads=threads)
    with foreign("The model's tokenizer is damaged", "Quantize it again."):
        tokenizer = Tokenizer.from_str(text_settings(model.metadata).tokenizer)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    ids = _encode(tokenizer, sys.stdin.read() if prompt == "-" else prompt, model.metadata, chat)
    tokens = model.generate(
        ids, max_new_tokens, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed
    )
    stream = DecodeStream([] if model.decoder().sources else ids, skip_special_tokens=True)
    text, times = "", [time.perf_counter()]
    try:
        for token in tokens:
            times.append(time.perf_counter())
            piece = stream.step(tokenizer, token) or ""
            text += piece
            if not as_json:
                print(piece, end="", flush=True)
    finally:
        if not as_json:
            print(flush=True)
    # The first token comes from the prompt's pass.
    first, count = times[1] - times[0], len(times) - 1
    rate = (count - 1) / (times[-1] - times[1]) if count > 1 else None
    if as_json:
        counts = {"prompt_tokens": len(ids), "new_tokens": count}
        print_json({"text": text, **counts, "prompt_seconds": first, "tokens_per_second": rate})
    else:
        speed = f", at {rate:.1f} tokens a second" if rate else ""
        note(f"Read {len(ids)} token(s) in {first:.2f} s, and generated {count}{speed}.")


def _encode(tokenizer: Any, prompt: str, metadata: Mapping[str, Any], chat: bool) -> list[int]:
    around = metadata.get("chat") if chat else None
    with foreign("The prompt cannot be tokenized"):
        # A template spells out its special tokens.
        text = prompt.join(around) if around else prompt
        ids: list[int] = tokenizer.encode(text, add_special_tokens=not around).ids
    if not ids:
        raise QfuseError("The prompt is empty. Give a message, or the start of a text.")
    return ids
