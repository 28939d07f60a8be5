"""One network on one data set. Whatever is slow to make is kept on disk."""

import hashlib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.data import Array, Batch, Split, batches, samples
from benchmarks.models import NETWORKS, Network

DEFAULT_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "qfuse-bench"
CALIBRATION_SIZE, SPEED_ONLY_SIZE = 100, 16


@dataclass
class Case:
    name: str
    data: Path | None = None
    cache: Path = DEFAULT_CACHE

    @property
    def network(self) -> Network:
        return NETWORKS[self.name]

    @cached_property
    def folder(self) -> Path:
        key = "built-in"
        if self.data is not None:
            key = hashlib.sha256(bytes(self.data.resolve())).hexdigest()[:8]
        folder = self.cache / key / self.name
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    @cached_property
    def model(self) -> Any:
        """The float PyTorch model."""
        import torch

        model = self.network.build()
        if self.network.library in ("torchvision", "own"):
            # Untrained statistics let activations die away, and denormals slow float kernels.
            for module in model.modules():
                if isinstance(module, torch.nn.BatchNorm2d):
                    module.momentum = 1.0
            with torch.no_grad():
                model.train()(**tensors(self.calibration))
        return model.eval()

    @cached_property
    def calibration(self) -> Batch:
        return _without_labels(self._samples("calibration", CALIBRATION_SIZE))

    @cached_property
    def evaluation(self) -> Batch:
        return _without_labels(self._samples("evaluation", self.network.evaluation_size))

    @cached_property
    def labels(self) -> Array | None:
        return self._samples("evaluation", self.network.evaluation_size).get("labels")

    @cached_property
    def float_outputs(self) -> Array:
        """The float model's logits on `evaluation`."""

        def write(path: Path) -> None:
            import torch

            with torch.inference_mode():
                outputs = [self.model(**tensors(batch)) for batch in batches(self.evaluation, 8)]
            np.save(path, np.concatenate([first_output(output) for output in outputs]))

        return np.asarray(np.load(self.file("float.npy", write)))

    def example(self, size: int) -> Batch:
        """One batch of `size` calibration samples."""
        return {k: v[np.arange(size) % len(v)] for k, v in self.calibration.items()}

    def hard_example(self, size: int) -> Batch:
        """Meant to be slow for qfuse: no padding, and noise at the extremes of the range."""
        rng = np.random.default_rng(0)

        def hard(name: str, array: Array) -> Array:
            if name == "attention_mask":
                return np.ones_like(array)
            values = [array.min(), array.max()] if array.dtype.kind == "f" else array[array > 0]
            return rng.choice(values, array.shape)

        return {name: hard(name, array) for name, array in self.example(size).items()}

    def onnx(self, batch: int) -> Path:
        """The float model with static shapes, which every peer starts from."""

        def write(path: Path) -> None:
            from benchmarks.float_onnx import export

            export(self.model, tensors(self.example(batch)), path)

        return self.file(f"float-b{batch}.onnx", write)

    def file(self, name: str, write: Callable[[Path], object]) -> Path:
        return cached_file(self.folder / name, write)

    def _samples(self, split: Split, count: int) -> Batch:
        def write(path: Path) -> None:
            size = count if self.network.judged else SPEED_ONLY_SIZE
            np.savez(path, allow_pickle=False, **samples(self.network, self.data, split, size))

        with np.load(self.file(f"{split}.npz", write)) as arrays:
            return dict(arrays)


def cached_file(path: Path, write: Callable[[Path], object]) -> Path:
    """It appears whole or not at all, so a run may be interrupted."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f"{os.getpid()}-{path.name}")
        write(draft)
        draft.replace(path)
    return path


def tensors(batch: Batch) -> dict[str, Any]:
    import torch

    return {name: torch.from_numpy(array) for name, array in batch.items()}


def first_output(output: Any) -> Array:
    """The logits, from a tensor, an array, a sequence or a Hugging Face output."""
    if isinstance(output, Mapping):
        output = next(iter(output.values()))
    elif isinstance(output, tuple | list):
        output = output[0]
    return np.asarray(output)


def _without_labels(batch: Batch) -> Batch:
    return {name: array for name, array in batch.items() if name != "labels"}
