"""Finds photos in a folder, and reads one as a viewer would show it."""

from __future__ import annotations

import io
import os
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from qfuse.cli.messages import foreign, note
from qfuse.errors import QfuseError

if TYPE_CHECKING:
    from PIL.Image import Image

_FORMATS = {
    "JPEG": [".jpg", ".jpeg", ".jpe", ".jfif"],
    "PNG": [".png"],
    "WEBP": [".webp"],
    "AVIF": [".avif"],
    "TIFF": [".tif", ".tiff"],
    "BMP": [".bmp"],
    "GIF": [".gif"],
    "PPM": [".ppm", ".pgm", ".pbm", ".pnm"],
}
SUFFIXES = frozenset(suffix for suffixes in _FORMATS.values() for suffix in suffixes)


def find_photos(folder: Path) -> list[Path]:
    """The photos in a folder and below it, sorted. Hidden files are left out."""
    if not folder.is_dir():
        raise QfuseError(f"{folder} is not a folder.")
    files = visible_files(folder)
    photos = sorted(path for path in files if path.suffix.lower() in SUFFIXES)
    strays = ", ".join(sorted({path.suffix.lower() or path.name for path in {*files} - {*photos}}))
    if not photos:
        found = f"only {strays} files" if strays else "no files"
        raise QfuseError(
            f"{folder} holds no photos ({', '.join(_FORMATS)}): it has {found}. "
            "Name a folder of photos or recordings, or one file of text or arrays."
        )
    if strays:
        note(f"Skipping {len(files) - len(photos)} file(s) in {folder}, not photos: {strays}.")
    return photos


def visible_files(folder: Path) -> list[Path]:
    """Those in a folder and below it."""
    files, visited = [], set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        real = os.path.realpath(parent)
        if real in visited:  # A link may lead in a circle.
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(filter(_is_visible, folders))
        files += [Path(parent, name) for name in filter(_is_visible, names)]
    return files


def read_photo(path: Path) -> Image:
    """Upright, 8-bit RGB, with white behind whatever is transparent."""
    from PIL import Image, ImageOps

    Image.init()
    formats = [name for name in _FORMATS if name in Image.OPEN]
    with (
        foreign(f"{path} cannot be read as a photo", "Remove it, or save it again."),
        Image.open(path, formats=formats) as file,
    ):
        photo = ImageOps.exif_transpose(file)
        if photo.mode == "F" or photo.mode.startswith("I"):
            photo = Image.fromarray(_eight_bits(np.asarray(photo), path))
        elif photo.mode == "CMYK" and photo.info.get("icc_profile"):
            photo = _through_profile(photo)
        elif photo.has_transparency_data:
            white = Image.new("RGBA", photo.size, "white")
            photo = Image.alpha_composite(white, photo.convert("RGBA"))
        return photo.convert("RGB")


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"


def _eight_bits(pixels: np.ndarray, path: Path) -> np.ndarray:
    """Pillow's own conversion clips deep grey at 255, which turns a photo white."""
    white = 1 if pixels.dtype.kind == "f" else 65535
    if not (pixels.min() >= 0 and pixels.max() <= white):
        raise QfuseError(
            f"The pixels of {path} run from {pixels.min()} to {pixels.max()}, not within 0 to "
            f"{white}. Save it with 8 or 16 bits, or preprocess it yourself and pass a .npy file."
        )
    return np.asarray(np.rint(pixels * (255 / white)), np.uint8)


def _through_profile(photo: Image) -> Image:
    from PIL import ImageCms

    inks = ImageCms.ImageCmsProfile(io.BytesIO(photo.info["icc_profile"]))
    if inks.profile.xcolor_space != "CMYK":  # Left over from before a conversion.
        return photo
    screen = ImageCms.createProfile("sRGB")
    return ImageCms.profileToProfile(photo, inks, screen, outputMode="RGB") or photo
