"""Turns photos, text and sound into a model's input, by the settings in its metadata."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from qfuse.cli.messages import foreign, note
from qfuse.cli.texts import Text
from qfuse.errors import QfuseError

if TYPE_CHECKING:
    from PIL.Image import Image

_MAX_SIDE = 16384


@dataclass(frozen=True)
class ImageSettings:
    """The defaults are ImageNet's usual ones."""

    size: Sequence[int] = (224, 224)
    """The model's height and width, cropped from the centre of the resized photo."""
    resize: Sequence[int] = (256, 256)
    fit: str = "cover"
    """Whether the photo covers `resize` or fits inside it, in proportion, or stretches to it."""
    interpolation: str = "bilinear"
    mean: Sequence[float] = (0.485, 0.456, 0.406)
    """Of pixels from 0 to 1. Three values for RGB, one for grey."""
    std: Sequence[float] = (0.229, 0.224, 0.225)
    crop_offset: str = "round"
    """How half a pixel is settled: torchvision uses `round`, and Hugging Face `floor`."""
    channel_order: str = "rgb"
    """The order in which the model takes the colours. `mean` and `std` are always for RGB."""
    channels_last: bool = False
    dtype: str = "float32"

    def __post_init__(self) -> None:
        for sides in (self.size, self.resize):
            if len(sides) != 2 or not all(0 < side <= _MAX_SIDE for side in sides):
                raise QfuseError(f"{sides} is not a height and a width from 1 to {_MAX_SIDE}.")
        if len(self.mean) not in (1, 3) or len(self.std) != len(self.mean) or min(self.std) <= 0:
            raise QfuseError(
                f"The mean {self.mean} and std {self.std} need three values each for RGB, or one "
                "each for grey, and std must be positive."
            )

    def apply(self, photo: Image) -> np.ndarray:
        """Channels, height and width, unless the channels are last."""
        from PIL.Image import Resampling

        height, width = self.resize
        if self.fit != "stretch":
            pick, slack = {"cover": (max, 1e-6), "inside": (min, 0.5)}[self.fit]
            scale = pick(height / photo.height, width / photo.width)
            height, width = (max(1, int(side * scale + slack)) for side in photo.size[::-1])
        if height * width > _MAX_SIDE**2:
            raise QfuseError(f"A photo of {photo.width}×{photo.height} is too narrow. Crop it.")
        photo = photo.convert("L" if len(self.mean) == 1 else "RGB")
        photo = photo.resize((width, height), Resampling[self.interpolation.upper()])
        pixels = (np.atleast_3d(np.asarray(photo)) / 255 - self.mean) / self.std
        for axis, side in enumerate(self.size):
            spare = pixels.shape[axis] - side
            if spare >= 0:
                offset = round(spare / 2) if self.crop_offset == "round" else spare // 2
                pixels = pixels.take(offset + np.arange(side), axis)
            else:  # A border of the mean colour.
                border = [(0, 0)] * 3
                border[axis] = (-spare // 2, (1 - spare) // 2)
                pixels = np.pad(pixels, border)
        pixels = pixels[..., :: {"rgb": 1, "bgr": -1}[self.channel_order]]
        pixels = pixels if self.channels_last else pixels.transpose(2, 0, 1)
        whole = {"float32": False, "uint8": True}[self.dtype]
        return np.ascontiguousarray(pixels.round().clip(0, 255) if whole else pixels, self.dtype)


@dataclass(frozen=True)
class TextSettings:
    tokenizer: str
    """The tokenizer, in the JSON of Hugging Face's `tokenizers`."""
    max_length: int
    pad_id: int
    inputs: Sequence[str]
    """Those of `input_ids`, `attention_mask` and `token_type_ids` that the model takes."""
    truncation_side: str = "right"
    padding_side: str = "right"
    pad_type_id: int = 0
    lower_case: bool = False
    prompt: str = ""
    """What stands before each text."""

    def apply(self, texts: Sequence[Text]) -> dict[str, np.ndarray]:
        """One batch, padded to its longest text."""
        encoded = self._encode(texts)
        for text, tokens in zip(texts, encoded, strict=True):
            if tokens.overflowing:
                note(f"Cutting {text[0][:30]!r}... to {self.max_length} tokens.")
        fields = {"input_ids": "ids", "token_type_ids": "type_ids"}
        return {
            name: np.array([getattr(e, fields.get(name, name)) for e in encoded], np.int64)
            for name in self.inputs
        }

    def prompt_tokens(self) -> int:
        """How many tokens stand before a text's own, if there is a prompt."""
        special = self._encode([("",)])[0].special_tokens_mask if self.prompt else []
        return len(special) - sum(special[-1:])

    def _encode(self, texts: Sequence[Text]) -> Any:
        prompted = [(self.prompt + first, *rest) for first, *rest in texts]
        if self.lower_case:
            prompted = [tuple(map(str.lower, text)) for text in prompted]
        with foreign("The text cannot be tokenized"):
            return self._tokenizer.encode_batch([t if len(t) == 2 else t[0] for t in prompted])

    @cached_property
    def _tokenizer(self) -> Any:
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_str(self.tokenizer)
        tokenizer.enable_truncation(self.max_length, direction=self.truncation_side)
        tokenizer.enable_padding(
            direction=self.padding_side, pad_id=self.pad_id, pad_type_id=self.pad_type_id
        )
        return tokenizer


@dataclass(frozen=True)
class SoundSettings:
    """A log-mel spectrogram of a fixed length, in the range that Whisper's is."""

    rate: int
    samples: int
    """How many fill the model's window."""
    hop: int
    filters: Sequence[Sequence[float]]
    """For each mel band, its weight of each frequency."""

    @property
    def seconds(self) -> float:
        return self.samples / self.rate

    def apply(self, sound: np.ndarray) -> np.ndarray:
        """Bands by frames. Silence fills the window."""
        filters = np.array(self.filters, np.float32)
        size = 2 * (filters.shape[1] - 1)
        sound = np.pad(sound[: self.samples], (0, max(self.samples - len(sound), 0)))
        frames = sliding_window_view(np.pad(sound, size // 2, "reflect"), size)[:: self.hop]
        taper = np.hanning(size + 1)[:-1].astype(np.float32)
        power = np.abs(np.fft.rfft(frames[:-1] * taper)) ** 2
        bels = np.log10(np.maximum(filters @ power.T, 1e-10))
        return np.asarray(np.maximum(bels, bels.max() - 8) / 4 + 1, np.float32)


def sound_settings(metadata: Mapping[str, Any]) -> SoundSettings:
    if "sound" not in metadata:
        raise QfuseError(
            "This model does not say how to preprocess a recording. qfuse knows that for Hugging "
            "Face models with Whisper's spectrogram. Give others a .npy or .npz file."
        )
    with foreign("The model's sound settings are damaged", "Quantize it again."):
        return SoundSettings(**metadata["sound"])


def image_settings(metadata: Mapping[str, Any]) -> ImageSettings:
    if "image" not in metadata:
        raise QfuseError(
            "This model does not say how to preprocess a photo. Give it "
            + ("text." if "text" in metadata else "a .npy or .npz file, or quantize it on photos.")
        )
    with foreign("The model's image settings are damaged", "Quantize it again."):
        return ImageSettings(**metadata["image"])


def text_settings(metadata: Mapping[str, Any]) -> TextSettings:
    if "text" not in metadata:
        raise QfuseError(
            "This model has no tokenizer, so it cannot read text. Give it "
            + (
                "photos."
                if "image" in metadata
                else "a .npy or .npz file, or quantize it with --tokenizer."
            )
        )
    with foreign("The model's text settings are damaged", "Quantize it again."):
        return TextSettings(**metadata["text"])
