"""The command line on ONNX files."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from PIL import Image
from support.onnx_models import expected, model, noise
from support.snr import spread_snr_db

import qfuse

FIRST = "(float[1,3,8,12] x) => (float[1,16,8,12] y) { y = Conv(x, w) }"
LAST = """({}[N,8,12,3] x) => (float[N,16,8,12] y) {{
    a = Cast<to = 1>(x)
    b = Transpose<perm = [0,3,1,2]>(a)
    y = Conv(b, w)
}}"""


@pytest.fixture
def photos(cli, tmp_path):
    (tmp_path / "photos").mkdir()
    pixels = np.random.default_rng(0).integers(256, size=(8, 8, 12, 3), dtype=np.uint8)
    for index, photo in enumerate(pixels):
        Image.fromarray(photo).resize((24, 16)).save(f"photos/{index}.png")
    return np.asarray(Image.open("photos/0.png").resize((12, 8), Image.Resampling.BILINEAR))[None]


@pytest.mark.parametrize(
    ("text", "options", "prepare"),
    [
        (
            FIRST,
            "--mean 0.1,0.2,0.3 --std 0.5 --channel-order bgr",
            lambda x: np.float32((x / 255 - [0.1, 0.2, 0.3]) / 0.5)[..., ::-1].transpose(
                0, 3, 1, 2
            ),
        ),
        (LAST.format("float"), "--mean 0 --std 1", lambda x: np.float32(x / 255)),
        (LAST.format("uint8"), "", lambda x: x),
    ],
    ids=["bgr", "channels last", "bytes"],
)
def test_photos_are_prepared_as_the_file_and_the_options_say(cli, photos, text, options, prepare):
    onnx.save(proto := model(text, w=(16, 3, 1, 1)), "m.onnx")
    cli("quantize", "m.onnx", "-c", "photos", "-o", "m.qf", "--fit", "stretch", *options.split())
    cli("run", "m.qf", "photos/0.png", "-o", "y.npz")
    assert spread_snr_db(expected(proto, prepare(photos))[0], np.load("y.npz")["output"]) > 30


def test_an_extra_axis_holds_whole_calls(cli):
    text = "(float[N,8] x, float[2,N,8] state, float gain) => (float[2,N,8] y)"
    body = "{ a = MatMul(x, w) b = Add(a, state) y = Mul(b, gain) }"
    onnx.save(proto := model(text + body, w=(8, 8)), "m.onnx")
    np.savez("calls.npz", x=noise(20, 3, 8), state=noise(20, 2, 3, 8), gain=np.ones(20))
    assert cli("quantize", "m.onnx", "-c", "calls.npz", "-o", "m.qf", "--json")["samples"] == 20
    call = noise(2, 8), noise(2, 2, 8), np.float32(1)
    assert spread_snr_db(expected(proto, *call)[0], qfuse.load("m.qf")(*call)) > 28


def test_every_command_works_without_pytorch(cli, photos):
    onnx.save(model(FIRST, w=(16, 3, 1, 1)), "m.onnx")
    lines = [
        "quantize m.onnx -c photos -o m.qf",
        "report m.qf --model m.onnx --data photos --html report.html",
        "export m.qf -o c --format c",
        "export m.qf -o qdq.onnx",
        "quantize qdq.onnx -c photos -o again.qf",
        "bench again.qf --seconds 0",
    ]
    script = f"""
import sys
sys.modules["torch"] = None
from qfuse.cli import main
for line in {lines}:
    try:
        main(line.split())
    except SystemExit as stop:
        assert not stop.code, line
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "qdq.onnx is quantized already" in result.stderr
