"""How close further networks stay to float, and how calibration's memory grows with the data.

    python -m benchmarks.fidelity networks --data FOLDER [--only gpt2,whisper]
    python -m benchmarks.fidelity memory --data FOLDER [--model resnet50]

Whisper's speech is read from the sentences by `espeak-ng`, which must be installed.
"""

import argparse
import io
import multiprocessing
import re
import subprocess
import time
import wave
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torchvision
import transformers
from scipy.signal import resample_poly

import qfuse
from benchmarks.case import Case, first_output, tensors
from benchmarks.compare import snr_db
from benchmarks.data import Array, Batch, Split, batches, sentences

CALIBRATION, EVALUATION = 100, 200


class Subject(NamedTuple):
    """`describe` compares the float outputs and the quantized ones in the network's own terms."""

    model: Any
    calibration: list[Batch]
    evaluation: list[Batch]
    describe: Callable[[list[Array], list[Array]], str] = lambda expected, actual: ""


def text_encoder(name: str, data: Path | None) -> Subject:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    calibration, evaluation = (
        [dict(tokenizer([text], return_tensors="np")) for text in sentences(data, *split)[0]]
        for split in (("calibration", CALIBRATION), ("evaluation", EVALUATION))
    )
    return Subject(transformers.AutoModel.from_pretrained(name), calibration, evaluation, cosines)


def cosines(expected: list[Array], actual: list[Array]) -> str:
    left, right = (torch.tensor(np.array([y[0].mean(0) for y in ys])) for ys in (expected, actual))
    found = torch.cosine_similarity(left, right)
    return f"cosine of the mean-pooled embedding {found.mean():.4f}, least {found.min():.4f}"


def mobile(name: str, data: Path | None) -> Subject:
    """Seeded random weights, with batch norm's statistics taken from the photos."""
    photos = Case("mobilenetv2", data)
    torch.manual_seed(0)
    model = torchvision.models.get_model(name)
    torch.optim.swa_utils.update_bn([torch.from_numpy(photos.calibration["x"])], model)
    return Subject(model, batches(photos.calibration, 1), batches(photos.evaluation, 1))


def gpt2(data: Path | None) -> Subject:
    name = "openai-community/gpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def windows(split: Split, count: int) -> list[Batch]:
        ids = np.array(tokenizer("\n".join(sentences(data, split, 256)[0]))["input_ids"])
        return batches({"input_ids": ids[: len(ids) // 64 * 64].reshape(-1, 64)[:count]}, 1)

    evaluation = windows("evaluation", 32)

    def describe(expected: list[Array], actual: list[Array]) -> str:
        targets = torch.from_numpy(np.concatenate([b["input_ids"][0, 1:] for b in evaluation]))
        logits = [torch.cat([torch.tensor(y[0, :-1]) for y in ys]) for ys in (expected, actual)]
        before, after = (torch.nn.functional.cross_entropy(y, targets).exp() for y in logits)
        agreement = (logits[0].argmax(1) == logits[1].argmax(1)).float().mean()
        return f"perplexity {after:.2f} against {before:.2f}; same next token {agreement:.1%}"

    model = transformers.AutoModelForCausalLM.from_pretrained(name, use_cache=False)
    return Subject(model, windows("calibration", 32), evaluation, describe)


def whisper(data: Path | None) -> Subject:
    name = "openai/whisper-tiny"
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)

    def speak(text: str) -> Batch:
        command = ["espeak-ng", "--stdout", "--stdin"]
        file = subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout
        with wave.open(io.BytesIO(file)) as speech:
            samples = np.frombuffer(speech.readframes(len(file)), np.int16)
            sound = resample_poly(samples / 2**15, 16000, speech.getframerate())
        return {"input_features": extractor(sound, sampling_rate=16000).input_features}

    def clips(split: Split, count: int) -> list[Batch]:
        texts = sentences(data, split, 4 * count)[0]
        return [speak(" ".join(texts[i : i + 4])) for i in range(0, len(texts), 4)]

    encoder = transformers.AutoModel.from_pretrained(name).get_encoder()
    return Subject(encoder, clips("calibration", 12), clips("evaluation", 8), cosines)


SUBJECTS: dict[str, Callable[[Path | None], Subject]] = {
    "minilm": lambda data: text_encoder("sentence-transformers/all-MiniLM-L6-v2", data),
    "bert": lambda data: text_encoder("google-bert/bert-base-uncased", data),
    "mobilenetv3": lambda data: mobile("mobilenet_v3_large", data),
    "efficientnet": lambda data: mobile("efficientnet_b0", data),
    "gpt2": gpt2,
    "whisper": whisper,
}


@torch.no_grad()
def measure(subject: Subject) -> str:
    model = subject.model.eval()
    q = qfuse.quantize(model, map(tensors, subject.calibration))
    expected, actual = (
        [first_output(module(**tensors(batch))) for batch in subject.evaluation]
        for module in (model, q)
    )
    rows = (np.concatenate([y.reshape(-1, y.shape[-1]) for y in ys]) for ys in (expected, actual))
    report = q.report().to_dict()
    figures = [
        f"SNR {snr_db(*rows):.1f} dB",
        f"{report['int8_mac_share']:.1%} of multiply-adds in int8",
        f"{sum(layer['engine'] != 'native' for layer in report['layers'])} steps need PyTorch",
        subject.describe(expected, actual),
    ]
    return "; ".join(filter(None, figures))


def calibration_cost(name: str, data: Path | None, count: int) -> str:
    """For a process of its own. The samples repeat, each time as a fresh copy."""
    case = Case(name, data)
    model, samples = case.model, batches(case.calibration, 1)
    stream = ({k: v.copy() for k, v in samples[i % len(samples)].items()} for i in range(count))
    start = time.process_time()
    qfuse.quantize(model, map(tensors, stream))
    peak_kib = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    return (
        f"peak {int(peak_kib) * 1024 / 1e6:.0f} MB, {time.process_time() - start:.0f} CPU seconds"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("command", choices=["networks", "memory"])
    parser.add_argument("--data", type=Path, help="a folder with imagenet/ and sst2/")
    parser.add_argument("--only", default=",".join(SUBJECTS), help="networks, with commas")
    parser.add_argument("--model", default="resnet50", help="the network to measure memory on")
    options = parser.parse_args()
    if options.command == "memory":
        for count in (100, 1000):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                cost = pool.apply(calibration_cost, (options.model, options.data, count))
            print(f"{options.model}, {count} samples: {cost}", flush=True)
        return
    if unknown := set(options.only.split(",")) - SUBJECTS.keys():
        parser.error(f"{min(unknown)!r} is not one of {', '.join(SUBJECTS)}")
    for name in options.only.split(","):
        print(f"{name}: {measure(SUBJECTS[name](options.data))}", flush=True)


if __name__ == "__main__":
    main()
