"""A language model's divergence from float, its file's size, and what quantizing it takes.

python -m benchmarks.divergence HuggingFaceTB/SmolLM2-135M-Instruct smol.qf \\
    --calibration calibration.txt --bits 4 --texts prose.txt code.py

Without `--calibration`, it judges the file as it is.
"""

import argparse
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import qfuse
from qfuse.cli.hubs import load_tokenizer

WINDOW, CALIBRATION_WINDOWS, BATCH = 256, 64, 8


def windows(tokenizer, path: Path, count: int) -> np.ndarray:
    """Token ids [count, WINDOW], spread evenly over a file's text."""
    ids = np.array(tokenizer(path.read_text(encoding="utf-8"), verbose=False).input_ids, np.int64)
    whole = ids[: len(ids) // WINDOW * WINDOW].reshape(-1, WINDOW)
    if not len(whole):
        sys.exit(f"{path} has fewer than {WINDOW} tokens.")
    return whole[np.unique(np.linspace(0, len(whole) - 1, count).astype(int))]


@torch.no_grad()
def divergences(model, ids: np.ndarray, rivals: dict[str, Callable]) -> dict[str, float]:
    """Each rival's mean KL divergence from the float model, in nats a token.

    A rival maps one window's ids to its logits [token, vocabulary].
    """
    totals = dict.fromkeys(rivals, 0.0)
    for window in ids:
        expected = model(torch.from_numpy(window)[None], use_cache=False).logits[0].log_softmax(-1)
        for name, logits_of in rivals.items():
            actual = torch.as_tensor(logits_of(window), dtype=torch.float32).log_softmax(-1)
            totals[name] += float((expected.exp() * (expected - actual)).sum())
    return {name: total / ids.size for name, total in totals.items()}


def qfuse_logits(path: Path) -> Callable:
    model = qfuse.runtime.load(path)

    def logits(ids: np.ndarray) -> np.ndarray:
        given = {"input_ids": ids[None], "attention_mask": np.ones_like(ids[None])}
        return model.executor.run([given[param.name] for param in model.graph.inputs])[0][0]

    return logits


def peak_megabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


def quantize(model, ids: np.ndarray, bits: int, path: Path) -> None:
    # llama.cpp's files hold a tokenizer too.
    text = load_tokenizer(model.name_or_path, ["input_ids"], model)
    # Loading peaks above what it keeps, so the mark is set back.
    Path("/proc/self/clear_refs").write_text("5")
    weights = sum(weight.nbytes for weight in model.parameters()) / 1e6
    loaded, start, busy = resident_megabytes(), time.perf_counter(), time.process_time()
    recipe = qfuse.Recipe(weight_bits=bits)
    quantized = qfuse.quantize(model, torch.from_numpy(ids).split(BATCH), recipe=recipe)
    quantized.metadata["text"] = text
    quantized.save(path)
    extra = peak_megabytes() - loaded
    print(f"Quantizing and saving: {time.perf_counter() - start:.0f} s", end=", ")
    print(f"{time.process_time() - busy:.0f} s of CPU time")
    print(
        f"Peak memory: {extra:.0f} MB above the loaded model, {extra / weights:.0%} of its weights"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="the float model's name or folder")
    parser.add_argument("file", type=Path, help="the quantized model")
    parser.add_argument("--calibration", type=Path, help="a text on which to quantize it first")
    parser.add_argument("--bits", type=int, choices=(8, 4), default=8)
    parser.add_argument("--texts", type=Path, nargs="*", default=[], help="texts to judge on")
    parser.add_argument("--windows", type=int, default=8, help=f"of {WINDOW} tokens in each text")
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).eval()
    model.config.use_cache = False
    if options.calibration:
        ids = windows(tokenizer, options.calibration, CALIBRATION_WINDOWS)
        quantize(model, ids, options.bits, options.file)
    print(f"File: {options.file.stat().st_size / 1e6:.1f} MB")
    rivals = {"qfuse": qfuse_logits(options.file)}
    for text in options.texts:
        found = divergences(model, windows(tokenizer, text, options.windows), rivals)
        print(f"KL divergence on {text.name}: {found['qfuse']:.4f}")


if __name__ == "__main__":
    main()
