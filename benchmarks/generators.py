"""qfuse and its peers as greedy text generators, each with its best settings."""

import time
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
from benchmarks.timing import apart
from qfuse.runtime.generation.speculation import MOST_GUESSES, Guesser, Pricer, Speculator


@dataclass(frozen=True)
class Generator:
    file: Path
    times: Callable[[Array, int], list[float]]
    """The seconds after which it knows each of so many new tokens, at one token a step."""
    logits: Callable[[Array], Array] | None
    """Of each position. None where another generator has the same file."""
    speculating: Callable[[Array, list[int]], list[float]] | None = None
    """The same with guesses. It is told the new tokens, so that all can guess as many."""


def _times(tokens: Callable[..., Iterator[int]], *arguments: Any) -> list[float]:
    start = time.perf_counter()
    return [time.perf_counter() - start for _ in tokens(*arguments)]


def ours(path: Path, threads: int) -> Generator:
    model = qfuse.runtime.load(path, threads=threads)

    def speculating(ids: Array, sequel: list[int]) -> Iterator[int]:
        speculator = Speculator(model.decoder())
        yield int(speculator.logits(ids[None]).argmax())
        for token in sequel[:-1]:
            yield int(speculator.next_logits(token).argmax())

    plain = partial(_times, partial(model.generate, speculate=False))
    return Generator(path, plain, qfuse_logits(path), partial(_times, speculating))


def ctranslate2_file(name: str, folder: Path) -> Path:
    from ctranslate2.converters import TransformersConverter

    def write(path: Path) -> None:
        TransformersConverter(name).convert(str(path), quantization="int8")

    return cached_file(folder / "ctranslate2", write) / "model.bin"


def ctranslate2_int8(name: str, tokenizer: Any, folder: Path, threads: int) -> Generator:
    file = ctranslate2_file(name, folder)

    def times(ids: Array, count: int) -> list[float]:
        prompt = tokenizer.convert_ids_to_tokens(ids.tolist())
        return apart(_ctranslate2_times, file, threads, prompt, count)

    return Generator(file, times, partial(apart, _ctranslate2_logits, file, threads))


@cache
def _ctranslate2(file: Path, threads: int) -> Any:
    import ctranslate2

    return ctranslate2.Generator(str(file.parent), compute_type="int8", intra_threads=threads)


def _ctranslate2_times(file: Path, threads: int, prompt: list[str], count: int) -> list[float]:
    model, times, start = _ctranslate2(file, threads), [], time.perf_counter()
    model.generate_batch(
        [prompt],
        max_length=count,
        min_length=count,
        include_prompt_in_result=False,
        callback=lambda step: times.append(time.perf_counter() - start),
    )
    return times


def _ctranslate2_logits(file: Path, threads: int, ids: Array) -> Array:
    return np.array(_ctranslate2(file, threads).forward_batch([ids.tolist()]))[0]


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
        for flash in (False, True):
            last, every = load(flash_attn=flash), load(flash_attn=flash, logits_all=True)
            forms[f"llama.cpp {kind}" + ", flash attention" * flash] = Generator(
                file,
                partial(_times, partial(tokens, last)),
                None if flash else partial(logits, every),
                partial(_times, partial(_llama_cpp_speculating, every)),
            )
    return forms


def _llama_cpp_speculating(llama: Any, ids: Array, sequel: list[int]) -> Iterator[int]:
    """With qfuse's way to guess, priced by llama.cpp's own times. It keeps every token's logits."""
    llama.reset()
    llama.eval(ids.tolist())
    guesser, pricer, guesses = Guesser(ids.tolist()), Pricer(), []
    for count, token in enumerate(sequel, 1):
        yield int(llama.scores[llama.n_tokens - len(guesses) - 1].argmax())
        guesser.append(token)
        if guesses[:1] == [token]:
            guesses.pop(0)
        elif count < len(sequel):
            llama.n_tokens -= len(guesses)
            guesses, start = guesser.guesses(MOST_GUESSES, pricer.price()), time.perf_counter()
            llama.eval([token, *guesses])
            pricer.record(len(guesses), time.perf_counter() - start)
