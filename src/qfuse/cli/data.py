"""What a data argument names, and how it becomes batches for a model."""

from __future__ import annotations

import os
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from qfuse.cli import arrays, photos, recordings, texts
from qfuse.cli.arrays import Arrays
from qfuse.cli.messages import foreign
from qfuse.cli.preprocessing import image_settings, sound_settings, text_settings
from qfuse.errors import QfuseError

SAMPLES, BATCH_SIZE = 100, 8
_SUFFIXES = photos.SUFFIXES | arrays.SUFFIXES | recordings.SUFFIXES | texts.SUFFIXES
_TO_CONVERT = {".xlsx": "CSV", ".xls": "CSV", ".ods": "CSV", ".parquet": "CSV", ".heic": "JPEG"}
_TO_CONVERT |= dict.fromkeys((".m4a", ".aac", ".wma", ".webm", ".mp4"), "WAV")


@dataclass(frozen=True)
class Samples:
    names: list[str]
    take: Callable[[Sequence[int]], Arrays]
    """The batch of the samples at these positions."""
    are_batches: bool = False
    """Whether each sample is a whole call's arguments already."""

    def batches(self, size: int, limit: int, whole: bool = False) -> Iterator[Arrays]:
        """A seeded choice of at most `limit` samples. `whole` fills a short batch by repeating."""
        count, size = len(self.names), 1 if self.are_batches else size
        chosen = sorted(random.Random(0).sample(range(count), min(limit, count)))
        for start in range(0, len(chosen), size):
            rows = chosen[start : start + size]
            yield self.take(filled(rows, size) if whole else rows)


@dataclass(frozen=True)
class Data:
    """What can be found out before the model is loaded, so that bad data fails at once."""

    kind: Literal["photos", "texts", "arrays", "recordings"]
    items: Sequence[Any]

    @staticmethod
    def find(path: Path, columns: Sequence[str] = (), encoding: str | None = None) -> Data:
        suffix = path.suffix.lower()
        if path.is_dir():
            files = sorted(photos.visible_files(path))
            sounds = [file for file in files if file.suffix.lower() in recordings.SUFFIXES]
            if len(sounds) > sum(file.suffix.lower() in photos.SUFFIXES for file in files):
                return Data("recordings", list(map(recordings.check_recording, sounds)))
            return Data("photos", photos.find_photos(path))
        if not path.exists() and str(path) != "-":
            raise QfuseError(f"{path} does not exist.")
        if suffix in _TO_CONVERT:
            raise QfuseError(
                f"qfuse cannot read {suffix} files. Save {path} as {_TO_CONVERT[suffix]}."
            )
        if suffix in photos.SUFFIXES:
            return Data("photos", [path])
        if suffix in recordings.SUFFIXES:
            return Data("recordings", [recordings.check_recording(path)])
        if suffix in arrays.SUFFIXES:
            return Data("arrays", [path])
        return Data("texts", texts.read_texts(path, columns, encoding))

    @staticmethod
    def find_or_quote(
        argument: str, metadata: Mapping[str, Any], columns: Sequence[str], encoding: str | None
    ) -> Data:
        """For a model of text, an argument that is not a file's name is a sentence."""
        named = os.path.splitext(argument)[1].lower() in _SUFFIXES or argument == "-"
        if "text" not in metadata or named or os.path.exists(argument):
            return Data.find(Path(argument), columns, encoding)
        if not argument.strip():
            raise QfuseError("A sentence is empty.")
        return Data("texts", [(argument.strip(),)])

    def samples(
        self, metadata: Mapping[str, Any], parameters: Sequence[str], rank: int | None = None
    ) -> Samples:
        """`rank` is that of the model's first input.

        An array with one axis less is one sample, and one with an axis more holds batches.
        """
        items = self.items
        if self.kind == "texts":
            text = text_settings(metadata)
            names = [" | ".join(item) for item in items]
            return Samples(names, lambda rows: text.apply([items[row] for row in rows]))
        if self.kind == "photos":
            image = image_settings(metadata)

            def pixels(path: Path) -> np.ndarray:
                with foreign(f"{path} cannot be preprocessed"):
                    return image.apply(photos.read_photo(path))

            names = [str(path) for path in items]
            return Samples(names, lambda rows: (np.stack([pixels(items[row]) for row in rows]),))
        if self.kind == "recordings":
            return _recording_samples(items, metadata)
        return _array_samples(items[0], parameters, rank)


def filled(rows: Sequence[int], size: int) -> list[int]:
    return [rows[index % len(rows)] for index in range(size)]


def values(batch: Arrays) -> list[np.ndarray]:
    return list(batch.values() if isinstance(batch, dict) else batch)


def mapped(function: Callable[[np.ndarray], Any], batch: Arrays) -> Any:
    if isinstance(batch, dict):
        return {name: function(array) for name, array in batch.items()}
    return tuple(map(function, batch))


def _recording_samples(paths: Sequence[Path], metadata: Mapping[str, Any]) -> Samples:
    """Each window of each recording is a sample."""
    sound = sound_settings(metadata)
    parts = [
        (f"{path}[{index}]", window)
        for path in paths
        for index, window in enumerate(recordings.windows(path, sound.seconds))
    ]

    def features(rows: Sequence[int]) -> Arrays:
        return (np.stack([sound.apply(parts[row][1].read(sound.rate)) for row in rows]),)

    return Samples([name for name, _ in parts], features)


def _array_samples(path: Path, parameters: Sequence[str], rank: int | None) -> Samples:
    found = arrays.read_arrays(path, parameters)
    if values(found)[0].ndim + 1 == rank:
        found = mapped(lambda array: array[None], found)
    counts = [len(array) for array in values(found)]
    if len(set(counts)) > 1:
        raise QfuseError(
            f"The arrays in {path} hold {counts} samples. Their first axes must be equally long."
        )
    names = [f"{path}[{row}]" for row in range(counts[0])]
    if values(found)[0].ndim - 1 == rank:
        return Samples(names, lambda rows: mapped(lambda array: array[rows[0], ...], found), True)
    return Samples(names, lambda rows: mapped(lambda array: array[list(rows)], found))
