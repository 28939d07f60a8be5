"""What a call costs at a size that the model has never seen: `python -m benchmarks.shapes`."""

import itertools
import random
import re
import statistics
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import qfuse.runtime
from benchmarks.case import DEFAULT_CACHE
from benchmarks.timing import apart, seconds

THREADS, TIMED, SURVEYED = 2, 40, 10_000
Sizes = tuple[int, ...]


class Subject(NamedTuple):
    """`timed` are typical sizes, and `many` are so small that thousands of them are quick."""

    source: str
    timed: Sequence[Sizes]
    many: Sequence[Sizes] = ()


def _grid(*axes: range) -> list[Sizes]:
    return list(itertools.product(*axes))


SUBJECTS = {
    "ResNet-18": Subject(
        "timm/resnet18.a1_in1k",
        _grid(range(1, 2), range(3, 4), range(160, 256), range(160, 256)),
        _grid(range(1, 2), range(3, 4), range(1, 101), range(1, 101)),
    ),
    "MiniLM-L6": Subject(
        "sentence-transformers/all-MiniLM-L6-v2", _grid(range(1, 2), range(2, 128))
    ),
    "SmolLM2-135M": Subject(
        "HuggingFaceTB/SmolLM2-135M-Instruct", _grid(range(1, 2), range(2, 48))
    ),
}


def _inputs(sizes: Sizes) -> np.ndarray:
    rng = np.random.default_rng(0)
    return (
        rng.standard_normal(sizes, np.float32)
        if len(sizes) == 4
        else rng.integers(1000, size=sizes)
    )


def _quantized(subject: Subject, cache: Path) -> Path:
    """Accuracy plays no part here, so calibration is brief."""
    path = cache / f"shapes-{subject.source.split('/')[1]}.qf"
    if not path.exists():
        import timm
        import torch
        import transformers

        model: Any
        if subject.source.startswith("timm/"):
            model = timm.create_model(f"hf_hub:{subject.source}", pretrained=True)
        elif "Instruct" in subject.source:
            model = transformers.AutoModelForCausalLM.from_pretrained(
                subject.source, dtype=torch.float32
            )
            model.config.use_cache = False
        else:
            model = transformers.AutoModel.from_pretrained(subject.source)
        recipe = qfuse.Recipe(error_feedback=False, activation_bits=8)
        cache.mkdir(parents=True, exist_ok=True)
        qfuse.quantize(model.eval(), [_inputs(subject.timed[-1])], recipe=recipe).save(path)
    return path


def _resident_mb() -> float:
    return int(re.findall(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def _first_and_repeated(run: Callable[[], object]) -> tuple[float, float]:
    return seconds(run), statistics.median(seconds(run) for _ in range(3))


def main(cache: Path) -> None:
    # In another process, or the resident memory would count PyTorch and the float models.
    paths = {name: apart(_quantized, subject, cache) for name, subject in SUBJECTS.items()}
    for name, subject in SUBJECTS.items():
        model = qfuse.runtime.load(paths[name], threads=THREADS)
        model(_inputs(subject.timed[-1]))
        unseen = random.Random(0).sample(subject.timed[:-1], TIMED)
        times = [_first_and_repeated(partial(model, _inputs(sizes))) for sizes in unseen]
        extra = statistics.median(first - again for first, again in times)
        usual = statistics.median(again for _, again in times)
        print(f"{name}: {usual * 1e3:.2f} ms repeated, {extra * 1e3:+.2f} ms at a new size")
        for count, sizes in enumerate(
            random.Random(0).sample(subject.many, min(SURVEYED, len(subject.many))), 1
        ):
            model(_inputs(sizes))
            if count in (100, 1000, SURVEYED):
                print(f"  resident after {count} shapes: {_resident_mb():.0f} MB")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else DEFAULT_CACHE)
