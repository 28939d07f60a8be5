"""Preprocessed samples, from a data folder or from what is installed.

A data folder holds `imagenet/{calibration,evaluation}/<class index>_*.jpg` and
`sst2/{calibration,evaluation}.tsv`, with the columns `sentence` and `label`.
"""

import csv
import itertools
import random
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from benchmarks.models import Network

Array = NDArray[Any]
Batch = dict[str, Array]
Split = Literal["calibration", "evaluation"]

IMAGE_SIZE, TOKENS = 224, 64
BUILT_IN = "crops of scikit-image's photos and generated sentences, without labels"


def samples(network: Network, folder: Path | None, split: Split, count: int) -> Batch:
    """At most `count` samples by the model's argument names, and `labels` where there are any."""
    if network.task == "images":
        images, labels = _photos(folder, split, count)
        pixels = (np.stack(images) / np.float32(255) - network.mean) / network.std
        name = "pixel_values" if network.library == "transformers" else "x"
        batch = {name: np.ascontiguousarray(pixels.transpose(0, 3, 1, 2), np.float32)}
    else:
        from transformers import AutoTokenizer

        texts, labels = sentences(folder, split, count)
        tokens = AutoTokenizer.from_pretrained(network.source)(
            texts, padding="max_length", truncation=True, max_length=TOKENS
        )
        batch = {name: np.array(tokens[name], np.int64) for name in ("input_ids", "attention_mask")}
    return batch | ({"labels": np.array(labels)} if labels else {})


def batches(arrays: Batch, size: int) -> list[Batch]:
    count = len(next(iter(arrays.values())))
    return [{k: v[i : i + size] for k, v in arrays.items()} for i in range(0, count, size)]


def _photos(folder: Path | None, split: Split, count: int) -> tuple[list[Array], list[int]]:
    from PIL import Image, ImageOps

    if folder is None:
        from examples.demo import photo_crops

        crops = photo_crops(min(count, 200), seed=int(split == "evaluation"))
        return [np.asarray(crop) for crop in crops], []
    paths = sorted((folder / "imagenet" / split).glob("*.jpg"))
    if not paths:
        raise SystemExit(f"There is no .jpg file in {folder / 'imagenet' / split}.")
    if len(paths) > count:  # Names sort by class, so take them from the whole list.
        paths = [paths[i * len(paths) // count] for i in range(count)]
    size = (IMAGE_SIZE, IMAGE_SIZE)
    images = [np.asarray(ImageOps.fit(Image.open(path).convert("RGB"), size)) for path in paths]
    return images, [int(path.name.split("_")[0]) for path in paths]


def sentences(folder: Path | None, split: Split, count: int) -> tuple[list[str], list[int]]:
    if folder is None:
        parts = itertools.product(
            ["the film is", "this sequel feels", "her first novel is", "the acting was", "it is"],
            ["", "never", "often", "a little too", "somehow"],
            ["moving", "dull", "clever", "a mess", "warm and funny", "hard to sit through"],
            [".", ", and the ending is superb .", ", though it drags for the last hour ."],
        )
        texts = [" ".join(words) for words in parts]
        random.Random(0).shuffle(texts)
        return (texts[:100] if split == "calibration" else texts[100:])[:count], []
    path = folder / "sst2" / f"{split}.tsv"
    if not path.is_file():
        raise SystemExit(f"{path} does not exist.")
    with path.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))[:count]
    return [row["sentence"] for row in rows], [int(row["label"]) for row in rows]
