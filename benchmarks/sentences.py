"""SentenceTransformer.encode through `call=`: python -m benchmarks.sentences FOLDER

FOLDER has calibration.tsv and evaluation.tsv, with a sentence in the first column of each line.
"""

import argparse
import statistics
from functools import partial
from pathlib import Path

import torch
from sentence_transformers import SentenceTransformer

import qfuse
from benchmarks.timing import seconds

MODEL, BATCH = "sentence-transformers/all-MiniLM-L6-v2", 16


def sentences(path: Path) -> list[str]:
    rows = [line.split("\t") for line in path.read_text(encoding="utf-8").splitlines()]
    return [row[0] for row in rows if row[0] != "sentence"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    calibration, texts = (
        sentences(arguments.folder / f"{name}.tsv") for name in ("calibration", "evaluation")
    )
    model = SentenceTransformer(MODEL, device="cpu").eval()
    batches = [calibration[start : start + BATCH] for start in range(0, len(calibration), BATCH)]
    quantized = qfuse.quantize(
        model, batches, call=lambda m, batch: m.encode(batch), threads=arguments.threads
    )
    cosines = (model.encode(texts) * quantized.encode(texts)).sum(1)
    print(f"Cosine on {len(texts)} sentences: mean {cosines.mean():.5f}, least {cosines.min():.4f}")
    turns = [
        [seconds(partial(m.encode, texts)) for m in (model, quantized)]
        for _ in range(arguments.turns)
    ]
    before, after = map(statistics.median, zip(*turns, strict=True))
    print(f"Float {before:.2f} s, quantized {after:.2f} s: {before / after:.2f} times as fast")


if __name__ == "__main__":
    main()
