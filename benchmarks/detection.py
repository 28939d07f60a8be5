"""How many of a float detector's boxes the quantized one finds, and how much faster it is.

python -m benchmarks.detection --data FOLDER [--size 320] [--threads 2]
"""

import argparse
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from PIL import Image, ImageOps

import qfuse
from benchmarks.data import Array, Split
from benchmarks.models import IMAGENET_MEAN, IMAGENET_STD
from benchmarks.timing import median_latencies

MODEL = "facebook/detr-resnet-50"
MIN_SCORE, MIN_OVERLAP = 0.7, 0.5


class Detections(NamedTuple):
    """Each box is (left, top, right, bottom)."""

    classes: Array
    boxes: Array


def photos(folder: Path, split: Split, count: int, size: int) -> list[torch.Tensor]:
    """Batches of one photo, from all over the list of classes."""
    paths = sorted((folder / "imagenet" / split).glob("*.jpg"))
    if not paths:
        raise SystemExit(f"There is no .jpg file in {folder / 'imagenet' / split}.")
    chosen = [paths[i * len(paths) // count] for i in range(count)] if count < len(paths) else paths
    images = [ImageOps.fit(Image.open(path).convert("RGB"), (size, size)) for path in chosen]
    pixels = (np.stack(images) / 255 - IMAGENET_MEAN) / IMAGENET_STD
    return list(torch.tensor(pixels, dtype=torch.float32).permute(0, 3, 1, 2).contiguous().split(1))


def detections(logits: Any, boxes: Any) -> Detections:
    """Of one photo. The last class stands for no object, and a box is a centre and a size."""
    scores, classes = torch.as_tensor(logits)[0].softmax(-1)[:, :-1].max(-1)
    centres, sizes = torch.as_tensor(boxes)[0].chunk(2, -1)
    corners = torch.cat([centres - sizes / 2, centres + sizes / 2], -1)
    return Detections(classes[scores >= MIN_SCORE].numpy(), corners[scores >= MIN_SCORE].numpy())


def matches(expected: Detections, actual: Detections) -> int:
    """How many expected boxes have one of their own with the same class and enough overlap."""
    a, b = expected.boxes[:, None], actual.boxes[None]
    sides = np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])
    shared = sides.clip(0).prod(-1)
    union = sum((box[..., 2:] - box[..., :2]).prod(-1) for box in (a, b)) - shared
    overlaps = shared / union * (expected.classes[:, None] == actual.classes)
    found = 0
    while overlaps.size and overlaps.max() >= MIN_OVERLAP:
        row, column = np.unravel_index(overlaps.argmax(), overlaps.shape)
        overlaps[row], overlaps[:, column] = 0, 0
        found += 1
    return found


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.detection", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder with imagenet/")
    parser.add_argument("--size", type=int, default=320, help="the photos' side, in pixels")
    parser.add_argument("--calibration", type=int, default=64, help="photos to calibrate on")
    parser.add_argument("--photos", type=int, default=100, help="other photos to judge on")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=7, help="of timing; 0 leaves it out")
    parser.add_argument("--file", type=Path, help="keeps the quantized model for the next run")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    model = transformers.AutoModelForObjectDetection.from_pretrained(MODEL).eval()
    if args.file and args.file.exists():
        quantized = qfuse.load(args.file, threads=args.threads)
    else:
        calibration = photos(args.data, "calibration", args.calibration, args.size)
        start = time.perf_counter()
        quantized = qfuse.quantize(model, calibration, threads=args.threads)
        print(f"Quantized in {time.perf_counter() - start:.0f} s")
        if args.file:
            quantized.save(args.file)

    unseen, totals = photos(args.data, "evaluation", args.photos, args.size), np.zeros(3, int)
    for photo in unseen:
        results = [module(photo) for module in (model, quantized)]
        expected, actual = (detections(result.logits, result.pred_boxes) for result in results)
        totals += matches(expected, actual), len(expected.boxes), len(actual.boxes)
    found, wanted, given = totals
    print(f"Found {found} of float's {wanted} boxes ({found / wanted:.1%}), and gave {given}")
    if args.turns:
        calls = {"float": lambda: model(unseen[0]), "qfuse": lambda: quantized(unseen[0])}
        slow, fast = median_latencies(calls, args.turns).values()
        print(f"PyTorch {slow * 1e3:.0f} ms, qfuse {fast * 1e3:.0f} ms: ratio {slow / fast:.2f}")


if __name__ == "__main__":
    main()
