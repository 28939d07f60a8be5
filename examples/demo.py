"""Quantizes a pretrained ResNet-18 and compares it with the float model.

    python examples/demo.py [FOLDER_OF_PHOTOS]

Without a network, it trains a small residual network on scikit-learn's digits instead.
"""

import argparse
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from PIL import Image
from rich.console import Console
from rich.table import Table
from torch import Tensor, nn

import qfuse

MODEL = "resnet18.a1_in1k"
PHOTOS = ["chelsea", "coffee", "astronaut", "rocket", "stereo_motorcycle", "camera", "clock"]
SHOWN, CALIBRATION_SIZE = 8, 100

console = Console(markup=False, highlight=False)


@dataclass
class Task:
    model: nn.Module
    calibration: Tensor
    examples: dict[str, Tensor]
    classes: Sequence[str]


def shipped_photos() -> dict[str, Image.Image]:
    from skimage import data

    arrays = {name: getattr(data, name)() for name in PHOTOS}
    arrays["stereo_motorcycle"] = arrays["stereo_motorcycle"][0]
    return {name: Image.fromarray(array).convert("RGB") for name, array in arrays.items()}


def photo_crops(count: int, seed: int = 0) -> list[Image.Image]:
    """Random 224×224 crops of the photos that scikit-image ships."""
    rng, photos = random.Random(seed), list(shipped_photos().values())
    crops = []
    for index in range(count):
        photo = photos[index % len(photos)]
        side = int(min(photo.size) * rng.uniform(0.4, 1))
        left, top = (rng.randint(0, length - side) for length in photo.size)
        crops.append(photo.resize((224, 224), box=(left, top, left + side, top + side)))
    return crops


def imagenet_task(model: nn.Module, folder: Path | None) -> Task:
    from timm.data import ImageNetInfo, create_transform, resolve_model_data_config

    from qfuse.cli.photos import find_photos, read_photo

    if folder is None:
        console.print("Calibrating on crops of the photos that scikit-image ships.")
        calibration, shown = photo_crops(CALIBRATION_SIZE), shipped_photos()
    else:
        paths = find_photos(folder)
        paths = random.Random(0).sample(paths, min(len(paths), CALIBRATION_SIZE))
        console.print(f"Calibrating on {len(paths)} photos from {folder}.")
        calibration = [read_photo(path) for path in paths]
        shown = {str(path.relative_to(folder)): read_photo(path) for path in paths[:SHOWN]}
    transform = create_transform(**resolve_model_data_config(model))
    return Task(
        model,
        torch.stack([transform(photo) for photo in calibration]),
        {name: transform(photo) for name, photo in shown.items()},
        [description.split(",")[0] for description in ImageNetInfo().label_descriptions()],
    )


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width))
        self.second = nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width))

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(x + self.second(self.first(x).relu()))


def digits_task() -> Task:
    from sklearn.datasets import load_digits

    torch.manual_seed(0)
    pixels, targets = load_digits(return_X_y=True)
    images = torch.tensor(pixels / 16, dtype=torch.float32).view(-1, 1, 8, 8)
    labels = torch.tensor(targets)
    stem = [nn.Conv2d(1, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)]
    model = nn.Sequential(*stem, Residual(32), Residual(32), *head)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(150):
        rows = torch.randint(SHOWN, len(images), (32,))
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
        optimizer.step()
    examples = {f"a {labels[row]}": images[row] for row in range(SHOWN)}
    return Task(model.eval(), images[-CALIBRATION_SIZE:], examples, "0123456789")


def choose_task(folder: Path | None) -> Task:
    import timm

    console.print(f"Loading timm/{MODEL}.")
    try:
        model = timm.create_model(MODEL, pretrained=True).eval()
    except Exception as error:  # The hub's clients have no common base for network faults.
        console.print(f"It cannot be downloaded ({type(error).__name__}): is there no network?")
        console.print("Training a small residual network on scikit-learn's digits instead.")
        return digits_task()
    return imagenet_task(model, folder)


def latency_ms(model: Callable[[Tensor], object], x: Tensor) -> float:
    time.sleep(0.3)  # The other model's idle threads spin for a while.
    times = []
    for _ in range(30):
        start = time.perf_counter()
        model(x)
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


@torch.no_grad()
def show(task: Task) -> None:
    quantized = qfuse.quantize(task.model, task.calibration.split(10))
    models = [task.model, quantized]

    fused = Table("steps", "operators in one step", "precision", title="What was fused")
    layers = quantized.report().to_dict()["layers"]
    kinds = Counter((" + ".join(layer["ops"]), layer["precision"]) for layer in layers)
    for kind, count in kinds.most_common():
        fused.add_row(str(count), *kind)

    predictions = Table("input", "float", "int8", title="Predictions")
    for name, x in task.examples.items():
        tops = [model(x[None])[0].softmax(0).max(0) for model in models]
        predictions.add_row(name, *(f"{task.classes[index]} {p:.0%}" for p, index in tops))

    cost = Table("", "float", "int8", title="Cost")
    latencies = [latency_ms(model, task.calibration[:1]) for model in models]
    cost.add_row("latency, batch 1", *(f"{latency:.2f} ms" for latency in latencies))
    with tempfile.TemporaryDirectory() as folder:
        files = Path(folder, "float.pt"), Path(folder, "int8.qf")
        torch.save(task.model.state_dict(), files[0])
        quantized.save(files[1])
        cost.add_row("file size", *(f"{file.stat().st_size / 1e6:.2f} MB" for file in files))
    console.print(fused, predictions, cost)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photos", nargs="?", type=Path, help="a folder of photos to calibrate on")
    try:
        show(choose_task(parser.parse_args().photos))
    except qfuse.QfuseError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
