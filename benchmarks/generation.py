"""Tokens a second against float PyTorch: python -m benchmarks.generation NAME FILE.qf TEXT.txt"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

import qfuse

PROMPT, NEW, THREADS = 256, 64, 2


class Clock:
    """A streamer that notes when each token comes. The first `put` is the prompt."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def runners(name: str, path: Path, ids: torch.Tensor) -> dict[str, Callable[[Clock, int], Any]]:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    module, native = qfuse.load(path, threads=THREADS), qfuse.runtime.load(path, threads=THREADS)

    def through_transformers(generator: Any) -> Callable[[Clock, int], Any]:
        return lambda clock, count: generator.generate(
            ids, min_new_tokens=count, max_new_tokens=count, do_sample=False, streamer=clock
        )

    def natively(clock: Clock, count: int) -> None:
        clock.put(ids)
        for token in native.generate(ids.numpy(), count):
            clock.put(token)

    return {
        "qfuse.runtime": natively,
        "q.generate": through_transformers(module),
        "PyTorch float32": through_transformers(model),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="the float model on Hugging Face")
    parser.add_argument("model", type=Path, help="from `qfuse quantize hf:NAME`")
    parser.add_argument("text", type=Path, help="the prompt is its start")
    options = parser.parse_args()
    torch.set_num_threads(THREADS)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.name)
    text = options.text.read_text(encoding="utf-8")[: 16 * PROMPT]
    ids = tokenizer(text, return_tensors="pt").input_ids[:, :PROMPT]
    print("Tokens a second: prompt, generation")
    for label, run in runners(options.name, options.model, ids).items():
        run(Clock(), 2)
        run(clock := Clock(), NEW)
        start, first, *rest = clock.times
        rates = ids.shape[1] / (first - start), len(rest) / (rest[-1] - first)
        print(
            f"{label:16} {rates[0]:7.0f} {rates[1]:7.1f}  ({1 + len(rest)} new tokens)", flush=True
        )


if __name__ == "__main__":
    main()
