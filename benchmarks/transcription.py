"""Whisper's words and speed, beside CTranslate2: python -m benchmarks.transcription NAME talk.wav

qfuse calibrates on the first 20 seconds. Everyone decodes greedily, in English, without timestamps.
"""

import re
from collections.abc import Callable
from difflib import SequenceMatcher
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any

import ctranslate2
import numpy as np
import torch
import typer
from rich.table import Table
from transformers import AutoModelForSpeechSeq2Seq, AutoProcessor

import qfuse.runtime
from benchmarks.__main__ import Cache, Requantize, Threads, Turns, console
from benchmarks.case import DEFAULT_CACHE, cached_file
from benchmarks.data import Array
from benchmarks.generators import ctranslate2_file
from benchmarks.timing import apart, median_latencies
from qfuse.cli.recordings import windows

CALIBRATION_SECONDS, MAX_TOKENS = 20, 224
TASK = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]


def features(processor: Any, path: Path, seconds: float) -> list[Array]:
    rate = processor.feature_extractor.sampling_rate
    sounds = (window.read(rate) for window in windows(path, seconds))
    return [processor(s, sampling_rate=rate, return_tensors="np").input_features for s in sounds]


def words(tokenizer: Any, ids: list[int]) -> list[str]:
    return re.findall(r"[\w']+", tokenizer.decode(ids, skip_special_tokens=True).lower())


def shared(expected: list[str], actual: list[str]) -> int:
    blocks = SequenceMatcher(None, expected, actual, autojunk=False).get_matching_blocks()
    return sum(block.size for block in blocks)


@cache
def _peer(folder: Path, threads: int, saved: Path) -> tuple[Any, Array]:
    model = ctranslate2.models.Whisper(str(folder), compute_type="int8", intra_threads=threads)
    return model, np.load(saved)


def with_peer(folder: Path, threads: int, saved: Path) -> list[list[int]]:
    """CTranslate2's tokens for each window of the `saved` features."""
    peer, parts = _peer(folder, threads, saved)
    options = {"beam_size": 1, "max_length": 2 * MAX_TOKENS}
    views = map(ctranslate2.StorageView.from_array, parts)
    return [peer.generate(view, [TASK], **options)[0].sequences_ids[0] for view in views]


def main(
    name: str,
    recording: Annotated[Path, typer.Argument(exists=True)],
    threads: Threads = 2,
    turns: Turns = 3,
    requantize: Requantize = False,
    cache: Cache = DEFAULT_CACHE,
) -> None:
    folder = cache / name.replace("/", "--")
    processor = AutoProcessor.from_pretrained(name)
    model = AutoModelForSpeechSeq2Seq.from_pretrained(name).eval()

    def write(path: Path) -> None:
        first = torch.from_numpy(features(processor, recording, CALIBRATION_SECONDS)[0])
        qfuse.quantize(model, [{"input_features": first}]).save(path)

    if requantize:
        (folder / "model.qf").unlink(missing_ok=True)
    ours = qfuse.runtime.load(cached_file(folder / "model.qf", write), threads=threads)
    parts = features(processor, recording, processor.feature_extractor.chunk_length)
    np.save(saved := folder / "features.npy", parts)
    converted = ctranslate2_file(name, folder).parent
    runners: dict[str, Callable[[], list[list[int]]]] = {
        "qfuse": lambda: [
            list(ours.generate(part, MAX_TOKENS, language="en", speculate=False)) for part in parts
        ],
        "CTranslate2 int8": partial(apart, with_peer, converted, threads, saved),
    }
    in_float = partial(model.generate, language="en", task="transcribe", max_new_tokens=MAX_TOKENS)
    expected = [
        words(processor.tokenizer, in_float(torch.from_numpy(p))[0].tolist()) for p in parts
    ]
    seconds = median_latencies(runners, turns)
    table = Table("runner", "seconds", "float's words, by window", "words", title=name, box=None)
    for label, run in runners.items():
        actual = [words(processor.tokenizer, ids) for ids in run()]
        kept = [f"{shared(e, a)}/{len(e)}" for e, a in zip(expected, actual, strict=True)]
        table.add_row(label, f"{seconds[label]:.2f}", "  ".join(kept), str(sum(map(len, actual))))
    console.print(table)


if __name__ == "__main__":
    typer.run(main)
