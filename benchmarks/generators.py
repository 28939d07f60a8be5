"""qfuse and its peers as greedy text generators, each with its best settings."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

import qfuse.runtime
from benchmarks.case import cached_file
from benchmarks.data import Array
from benchmarks.divergence import qfuse_logits


@dataclass(frozen=True)
class Generator:
    file: Path
    tokens: Callable[[Array, int], Iterator[int]]
    """Yields so many new tokens after a prompt, each as soon as it is known."""
    logits: Callable[[Array], Array] | None
    """Of each position. None where another generator has the same file."""


def ours(path: Path, threads: int) -> Generator:
    return Generator(path, qfuse.runtime.load(path, threads=threads).generate, qfuse_logits(path))


def ctranslate2_file(name: str, folder: Path) -> Path:
    from ctranslate2.converters import TransformersConverter

    def write(path: Path) -> None:
        TransformersConverter(name).convert(str(path), quantization="int8")

    return cached_file(folder / "ctranslate2", write) / "model.bin"


def ctranslate2_int8(name: str, tokenizer: Any, folder: Path, threads: int) -> Generator:
    import ctranslate2

    file = ctranslate2_file(name, folder)
    model = ctranslate2.Generator(str(file.parent), compute_type="int8", intra_threads=threads)

    def tokens(ids: Array, count: int) -> Iterator[int]:
        prompt = tokenizer.convert_ids_to_tokens(ids.tolist())
        steps = model.generate_tokens(prompt, max_length=count, min_length=count)
        return (step.token_id for step in steps)

    return Generator(file, tokens, lambda ids: np.array(model.forward_batch([ids.tolist()]))[0])


def llama_cpp_forms(
    model: Any, tokenizer: Any, calibration: Array, folder: Path, threads: int
) -> dict[str, Generator]:
    """Each type of file, with flash attention and without: either may be the faster."""
    from llama_cpp import Llama, llama_get_logits_ith

    from benchmarks import llama_files

    def tokens(llama: Llama, ids: Array, count: int) -> Iterator[int]:
        llama.reset()
        fresh = ids.tolist()
        for _ in range(count):
            llama.eval(fresh)
            scores = np.ctypeslib.as_array(llama_get_logits_ith(llama.ctx, -1), (llama.n_vocab(),))
            fresh = [int(scores.argmax())]
            yield fresh[0]

    def logits(llama: Llama, ids: Array) -> Array:
        llama.reset()
        llama.eval(ids.tolist())
        return np.array(llama.scores[: len(ids)])

    half = cached_file(folder / "half.gguf", partial(llama_files.write_half, model, tokenizer))
    squares = cache(partial(llama_files.importance, model, calibration))
    forms = {}
    for kind in llama_files.TYPES:
        file = cached_file(
            folder / f"{kind}.gguf",
            lambda path, kind=kind: llama_files.quantize(half, kind, squares(), path),
        )
        load = partial(Llama, str(file), n_threads=threads, n_threads_batch=threads, verbose=False)
        judged = partial(logits, load(logits_all=True))
        forms[f"llama.cpp {kind}"] = Generator(file, partial(tokens, load()), judged)
        flash = partial(tokens, load(flash_attn=True))
        forms[f"llama.cpp {kind}, flash attention"] = Generator(file, flash, None)
    return forms
