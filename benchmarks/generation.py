"""Tokens a second and divergence from float, beside llama.cpp and CTranslate2.

python -m benchmarks.generation NAME 8-bit.qf 4-bit.qf --calibration A.txt --text B.txt --text C.py
"""

import statistics
import time
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.table import Table
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import generators
from benchmarks.__main__ import Cache, Threads, console
from benchmarks.case import DEFAULT_CACHE
from benchmarks.data import Array
from benchmarks.divergence import CALIBRATION_WINDOWS, divergences, windows
from benchmarks.timing import PAUSE

NEW_TOKENS = 64


def rates(generator: generators.Generator, prompt: Array, other: Array) -> dict[str, float]:
    """Tokens a second: of the prompt up to the first new token, and of the later ones.

    `other` is a further prompt with its new tokens, for speculation.
    """
    time.sleep(PAUSE)
    first, *later = generator.times(prompt, NEW_TOKENS)
    if 1 + len(later) < NEW_TOKENS:
        raise SystemExit(f"{generator.file} ended its text early. Give another text.")
    found = {"prompt": len(prompt) / first, "generation": len(later) / (later[-1] - first)}
    if generator.speculating:
        first, *later = generator.speculating(other[:-NEW_TOKENS], other[-NEW_TOKENS:].tolist())
        found["speculating"] = len(later) / (later[-1] - first)
    return found


def main(
    name: Annotated[str, typer.Argument(help="The float model on Hugging Face, a Llama.")],
    files: Annotated[list[Path], typer.Argument(exists=True, help="qfuse's files of it.")],
    calibration: Annotated[Path, typer.Option(exists=True, help="For the importance matrix.")],
    text: Annotated[list[Path], typer.Option(exists=True, help="The first has the prompts.")],
    judged: Annotated[int, typer.Option(min=0, help="Windows of each text to judge on.")] = 8,
    turns: Annotated[int, typer.Option(min=0, help="How often each runner is timed.")] = 3,
    threads: Threads = 2,
    cache: Cache = DEFAULT_CACHE,
) -> None:
    folder = cache / name.replace("/", "--")
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    samples = windows(tokenizer, calibration, CALIBRATION_WINDOWS)
    runners = {f"qfuse {path.name}": generators.ours(path, threads) for path in files}
    runners |= generators.llama_cpp_forms(model, tokenizer, samples, folder, threads)
    runners["CTranslate2 int8"] = generators.ctranslate2_int8(name, tokenizer, folder, threads)

    columns = {"file MB": {k: f"{r.file.stat().st_size / 1e6:.1f}" for k, r in runners.items()}}
    if turns:
        prompts = windows(tokenizer, text[0], turns)
        length = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        ids = torch.from_numpy(prompts)
        texts = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **length)
        for runner in runners.values():
            runner.times(prompts[0, :16], 2)
        runs = [
            {label: rates(runner, prompts[0], other) for label, runner in runners.items()}
            for other in texts.numpy()
        ]
        for label in runners:
            for heading in runs[0][label]:
                rate = statistics.median(run[label][heading] for run in runs)
                columns.setdefault(heading, {})[label] = f"{rate:.1f}"
    rivals = {label: runner.logits for label, runner in runners.items() if runner.logits}
    for path in text if judged else []:
        found = divergences(model, windows(tokenizer, path, judged), rivals)
        columns[f"KL on {path.name}"] = {label: f"{kl:.3g}" for label, kl in found.items()}

    table = Table("runner", *columns, title=name, box=None)
    for label in runners:
        table.add_row(label, *(column.get(label, "") for column in columns.values()))
    console.print(table)


if __name__ == "__main__":
    typer.run(main)
