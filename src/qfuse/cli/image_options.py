"""How the command line's options, and what a model states of its input, prepare a photo."""

from dataclasses import replace
from enum import StrEnum
from typing import Any, NamedTuple

from qfuse.cli.feeding import parse_sizes
from qfuse.cli.preprocessing import ImageSettings
from qfuse.errors import QfuseError


class ChannelOrder(StrEnum):
    RGB = "rgb"
    BGR = "bgr"


class Fit(StrEnum):
    COVER = "cover"
    INSIDE = "inside"
    STRETCH = "stretch"


class ImageOptions(NamedTuple):
    size: str | None
    mean: str | None
    std: str | None
    channel_order: ChannelOrder | None
    fit: Fit | None

    def settings(
        self, own: dict[str, Any] | None, shape: tuple[int | None, ...] | None, dtype: str
    ) -> ImageSettings:
        """The options, over the model's own settings or stated input, over the usual ones."""
        stated = shape[1:] if shape and len(shape) == 4 else (None,) * 3
        last = stated[2] in (1, 3) and stated[0] not in (1, 3)
        channels, *sizes = (stated[2], *stated[:2]) if last else stated
        base = ImageSettings(**own) if own else _usual(channels, dtype)
        sides = [side for side in sizes if side]
        if self.size:
            sides = parse_sizes(self.size, "--image-size", "224 or 240x320")
            sides *= 2 if len(sides) == 1 else 1
        elif len(sides) != 2:
            sides = list(base.size)
        margins = zip(sides, base.resize, base.size, strict=False)
        mean, std = (
            given * (channels or 1) if len(given) == 1 else given
            for given in (_numbers(self.mean, "--mean"), _numbers(self.std, "--std"))
        )
        return replace(
            base,
            size=sides,
            resize=sides if self.fit else [n * wide // old for n, wide, old in margins],
            fit=str(self.fit or base.fit),
            mean=mean or base.mean,
            std=std or base.std,
            channel_order=str(self.channel_order or base.channel_order),
            channels_last=last,
        )


def _usual(channels: int | None, dtype: str) -> ImageSettings:
    """A model that takes bytes takes the pixels as they are."""
    if dtype == "uint8":
        count = channels or 3
        return ImageSettings(mean=[0.0] * count, std=[1 / 255] * count, dtype=dtype)
    return ImageSettings(mean=[0.0], std=[1.0]) if channels == 1 else ImageSettings()


def describe(image: ImageSettings) -> str:
    colours = "grey" if len(image.mean) == 1 else image.channel_order.upper()
    scaling = "as bytes" if image.dtype == "uint8" else f"less {image.mean}, over {image.std}"
    return f"Photos become {'×'.join(map(str, image.size))}, {scaling}, in {colours}."


def _numbers(text: str | None, option: str) -> list[float]:
    try:
        return [float(number) for number in text.split(",")] if text else []
    except ValueError:
        raise QfuseError(f"{option} takes numbers such as 0.5,0.5,0.5, not {text!r}.") from None
