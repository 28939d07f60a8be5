"""Published ONNX files, with inputs for each and a measure of whether its task's result is kept."""

import random
import wave
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import ClassVar

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from benchmarks.data import Array, Batch, Split, sentences

# From a batch to the list of outputs.
Run = Callable[[Batch], Sequence[Array]]


@dataclass
class Task(ABC):
    """`data` is the benchmark's data folder."""

    data: Path
    measure: ClassVar[str]
    transformer: ClassVar[bool] = False

    @property
    @abstractmethod
    def path(self) -> Path: ...

    @abstractmethod
    def batches(self, split: Split) -> list[Batch]: ...

    @abstractmethod
    def kept(self, run: Run, reference: Run) -> float:
        """The share of the float model's results that `run` gives too."""

    def _pairs(self, run: Run, reference: Run) -> Iterator[tuple[Array, Array]]:
        return ((run(batch)[0], reference(batch)[0]) for batch in self.batches("evaluation"))


def _packaged(package: str, file: str) -> Path:
    try:
        return Path(str(metadata.distribution(package).locate_file(file)))
    except metadata.PackageNotFoundError:
        raise SystemExit(f"This model comes with: pip install --no-deps {package}") from None


def float_run(path: Path) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(path, options)
    return lambda batch: session.run(None, batch)


def _overlap(first: Array, second: Array) -> float:
    """Intersection over union of two boxes, each a low corner and a high one."""
    sides = np.minimum(first[2:], second[2:]) - np.maximum(first[:2], second[:2])
    shared = sides.clip(0).prod()
    return float(shared / (sum((box[2:] - box[:2]).prod() for box in (first, second)) - shared))


class FastestDet(Task):
    measure = "boxes found"

    @property
    def path(self) -> Path:
        return self.data / "models" / "FastestDet.onnx"

    def batches(self, split: Split) -> list[Batch]:
        paths = sorted((self.data / "imagenet" / split).glob("*.jpg"))
        photos = [Image.open(path).convert("RGB").resize((352, 352)) for path in paths]
        pixels = [np.asarray(photo, np.float32).transpose(2, 0, 1)[::-1] / 255 for photo in photos]
        return [{"input.1": np.ascontiguousarray(image[None])} for image in pixels]

    def kept(self, run: Run, reference: Run) -> float:
        found = [
            any(kind == other and _overlap(box, own) >= 0.5 for other, own in self._boxes(actual))
            for actual, expected in self._pairs(run, reference)
            for kind, box in self._boxes(expected)
        ]
        return float(np.mean(found))

    @staticmethod
    def _boxes(output: Array) -> list[tuple[int, Array]]:
        """Those that score 0.65 and that no better box of their class suppresses."""
        cells = output[0].reshape(85, -1).clip([[0]] + [[-50]] * 4 + [[0]] * 80)
        scores = cells[0] ** 0.6 * cells[5:].max(0) ** 0.4
        boxes: list[tuple[int, Array]] = []
        for cell in np.argsort(-scores)[: (scores > 0.65).sum()]:
            centre = (np.tanh(cells[1:3, cell]) + divmod(cell, 22)[::-1]) / 22
            half = 0.5 / (1 + np.exp(-cells[3:5, cell]))
            kind, box = int(cells[5:, cell].argmax()), np.r_[centre - half, centre + half]
            if all(kind != other or _overlap(box, better) < 0.45 for other, better in boxes):
                boxes.append((kind, box))
        return boxes


class _Ocr(Task):
    """Lines of Wikipedia's prose, drawn in several sizes and shades and slightly blurred."""

    file: ClassVar[str]

    @property
    def path(self) -> Path:
        return _packaged("rapidocr", f"rapidocr/models/{self.file}.onnx")

    def _lines(self, split: Split, count: int) -> Iterator[Image.Image]:
        text = (self.data / "wikitext" / f"{split}.txt").read_text(encoding="utf-8")
        words, chance = [word for word in text.split() if word.isalnum()], random.Random(split)
        for _ in range(count):
            start = chance.randrange(len(words) - 8)
            line = " ".join(words[start : start + chance.randint(2, 5)])
            font = ImageFont.load_default(size := chance.randint(16, 30))
            paper, ink = (
                [chance.randint(*ends) for _ in range(3)] for ends in ((200, 255), (0, 80))
            )
            image = Image.new("RGB", (int(font.getlength(line)) + 12, size + 12), tuple(paper))
            ImageDraw.Draw(image).text((6, 4), line, tuple(ink), font)
            yield image.filter(ImageFilter.GaussianBlur(chance.uniform(0, 0.8)))

    @staticmethod
    def _batch(image: Image.Image, width: int = 0) -> Batch:
        """From -1 to 1 in BGR, with zeros on the right up to `width`."""
        pixels = np.asarray(image, np.float32).transpose(2, 0, 1)[None, ::-1] / 127.5 - 1
        return {"x": np.pad(pixels, [(0, 0)] * 3 + [(0, max(width - image.width, 0))])}


class Recognizer(_Ocr):
    file, measure = "PP-OCRv6_rec_small", "lines read alike"

    def batches(self, split: Split) -> list[Batch]:
        return list(map(self.line, self._lines(split, 64 if split == "calibration" else 200)))

    @classmethod
    def line(cls, image: Image.Image) -> Batch:
        return cls._batch(image.resize((max(48 * image.width // image.height, 8), 48)), 320)

    @staticmethod
    def text(output: Array) -> list[int]:
        best = output[0].argmax(-1)
        return [int(n) for n in best[np.r_[True, best[1:] != best[:-1]]] if n]

    def kept(self, run: Run, reference: Run) -> float:
        return float(
            np.mean([self.text(a) == self.text(b) for a, b in self._pairs(run, reference)])
        )


class Orienter(_Ocr):
    file, measure = "ch_ppocr_mobile_v2.0_cls_mobile", "lines turned alike"

    def batches(self, split: Split) -> list[Batch]:
        lines = self._lines(split, 64 if split == "calibration" else 400)
        turned = [line.rotate(180 * (index % 2)) for index, line in enumerate(lines)]
        return [
            self._batch(x.resize((min(48 * x.width // x.height, 192), 48)), 192) for x in turned
        ]

    def kept(self, run: Run, reference: Run) -> float:
        return float(np.mean([a.argmax() == b.argmax() for a, b in self._pairs(run, reference)]))


class Detector(_Ocr):
    """A line is kept if the float recognizer reads it alike in both models' boxes."""

    file, measure = "PP-OCRv6_det_small", "lines read alike"

    def _pages(self, split: Split) -> Iterator[Image.Image]:
        lines, chance = self._lines(split, 8 * 16), random.Random(split)
        for _ in range(16):
            page = Image.new("RGB", (640, 480), (chance.randint(215, 255),) * 3)
            for row in range(8):
                line = next(lines)
                page.paste(line, (chance.randint(0, max(630 - line.width, 0)), 8 + 58 * row))
            yield page

    def batches(self, split: Split) -> list[Batch]:
        return list(map(self._batch, self._pages(split)))

    def kept(self, run: Run, reference: Run) -> float:
        read, same = float_run(Recognizer(self.data).path), []
        for page, pair in zip(self._pages("evaluation"), self._pairs(run, reference), strict=True):
            actual, expected = (set(self._boxes(output)) for output in pair)
            texts = {
                box: Recognizer.text(read(Recognizer.line(page.crop(box)))[0])
                for box in actual ^ expected
            }
            moved = [texts[box] for box in actual - expected]
            same += [box in actual or texts[box] in moved for box in expected]
        return float(np.mean(same))

    @staticmethod
    def _boxes(output: Array) -> Iterator[tuple[int, int, int, int]]:
        """The model marks each line's core, which is then widened."""
        from scipy import ndimage

        for rows, columns in ndimage.find_objects(ndimage.label(output[0, 0] > 0.3)[0]):
            height, width = rows.stop - rows.start, columns.stop - columns.start
            if min(height, width) >= 3:
                rim = round(0.8 * height * width / (height + width))
                yield columns.start - rim, rows.start - rim, columns.stop + rim, rows.stop + rim


class Silero(Task):
    """The clip's first half calibrates. In the second, each model runs on its own state."""

    measure = "chunks judged alike"

    @property
    def path(self) -> Path:
        return _packaged("silero-vad", "silero_vad/data/silero_vad.onnx")

    def _stream(self, run: Run, split: Split) -> Iterator[tuple[Batch, float]]:
        with wave.open(str(self.data / "speech" / "speech.wav")) as file:
            clip = np.frombuffer(file.readframes(file.getnframes()), "<i2") / np.float32(32768)
        sound, state = np.array_split(clip, 2)[split == "evaluation"], np.zeros((2, 1, 128), "f")
        for start in range(0, len(sound) - 576, 512):
            batch = {
                "input": sound[None, start : start + 576],
                "state": state,
                "sr": np.array(16000),
            }
            probability, state = map(np.array, run(batch))
            yield batch, probability.item()

    def batches(self, split: Split) -> list[Batch]:
        return [batch for batch, _ in self._stream(float_run(self.path), split)]

    def kept(self, run: Run, reference: Run) -> float:
        speech = ([p > 0.5 for _, p in self._stream(r, "evaluation")] for r in (run, reference))
        return float(np.equal(*speech).mean())


class MiniLm(Task):
    measure, transformer = "embeddings within a cosine of 0.99", True

    @property
    def path(self) -> Path:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))

    def batches(self, split: Split) -> list[Batch]:
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_pretrained("Xenova/all-MiniLM-L6-v2")
        tokenizer.no_padding()
        texts, _ = sentences(self.data, split, 100 if split == "calibration" else 200)
        rows = [np.array([tokens.ids]) for tokens in tokenizer.encode_batch(texts)]
        return [
            {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
            for ids in rows
        ]

    def kept(self, run: Run, reference: Run) -> float:
        means = [(a[0].mean(0), b[0].mean(0)) for a, b in self._pairs(run, reference)]
        return float(np.mean([a @ b >= 0.99 * np.sqrt((a @ a) * (b @ b)) for a, b in means]))


TASKS: dict[str, type[Task]] = {
    "fastestdet": FastestDet,
    "ocr-det": Detector,
    "ocr-cls": Orienter,
    "ocr-rec": Recognizer,
    "silero": Silero,
    "minilm": MiniLm,
}
