import numpy as np
import pytest
from PIL import ExifTags, Image

from qfuse import QfuseError
from qfuse.cli.photos import find_photos, read_photo

COLOUR = np.random.default_rng(0).integers(0, 256, (6, 10, 3), np.uint8)
GREY = COLOUR[..., 0]


def reread(path, image, **options):
    image.save(path, **options)
    return np.asarray(read_photo(path))


@pytest.mark.parametrize("name", ["a.png", "a.BMP", "a.tiff", "a.ppm"])
def test_formats(tmp_path, name):
    assert np.array_equal(reread(tmp_path / name, Image.fromarray(COLOUR)), COLOUR)


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("a.png", GREY),
        ("a.png", GREY.astype(np.uint16) * 257),
        ("a.pgm", GREY.astype(np.uint16) * 257),
        ("a.tif", (GREY.astype(np.uint16) * 257).astype(">u2")),
        ("a.tif", GREY.astype(np.float32) / 255),
    ],
)
def test_grey_of_any_depth(tmp_path, name, pixels):
    assert np.array_equal(reread(tmp_path / name, Image.fromarray(pixels)), np.dstack([GREY] * 3))


def test_cmyk(tmp_path):
    inks = Image.fromarray(COLOUR).convert("CMYK")
    assert np.abs(reread(tmp_path / "a.jpg", inks, quality=100).astype(int) - COLOUR).max() <= 2


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparent_parts_are_white(tmp_path, mode):
    pixels = np.zeros((2, 2, 4), np.uint8)
    pixels[0, :, 3] = 255
    photo = reread(tmp_path / "a.png", Image.fromarray(pixels).convert(mode))
    assert photo[0].max() == 0
    assert photo[1].min() == 255


@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, -1)])
@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_a_rotated_photo_is_set_upright(tmp_path, name, orientation, turns):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored = Image.fromarray(np.rot90(COLOUR, turns))
    assert np.array_equal(reread(tmp_path / name, stored, exif=exif), COLOUR)


def test_pixels_of_an_unknown_range_are_an_error(tmp_path):
    with pytest.raises(QfuseError, match="not within 0 to 1"):
        reread(tmp_path / "a.tif", Image.fromarray(GREY.astype(np.float32)))


@pytest.mark.parametrize("length", [0, 100])
def test_a_cut_photo_is_named(tmp_path, length):
    path = tmp_path / "cut.png"
    Image.fromarray(COLOUR).save(path)
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(QfuseError, match=r"cut\.png cannot be read as a photo"):
        read_photo(path)


def test_a_folder_as_people_keep_it(tmp_path, capsys):
    wanted = ["B.JPG", "cats/old/a.jpeg", "dogs.png/c.webp"]
    for name in [*wanted, "Thumbs.db", "x.HEIC", "._B.JPG", ".trash/d.png", "__MACOSX/e.jpg"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "cats/circle").symlink_to(tmp_path)
    assert find_photos(tmp_path) == [tmp_path / name for name in wanted]
    assert ".db, .heic" in capsys.readouterr().err


def test_a_folder_without_photos_says_what_it_has(tmp_path):
    (tmp_path / "a.heic").touch()
    with pytest.raises(QfuseError, match=r"no photos.*only \.heic files"):
        find_photos(tmp_path)
