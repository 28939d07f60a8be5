import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import qfuse
from qfuse.cli import main

NETWORK = """
import torch
from torch import nn

def build():
    print("building")
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(8, 3))

def broken():
    raise ValueError("no weights")
"""
X = np.random.default_rng(0).standard_normal((10, 3, 16, 16), np.float32)
COLOURS = ["red", "green", "blue", "white"]


def network():
    names = {}
    exec(NETWORK, names)
    return names["build"]().eval()


def expected(x):
    return network()(torch.as_tensor(x)).detach().numpy()


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli")
    (folder / "cli_network.py").write_text(NETWORK)
    (folder / "classes.txt").write_text("ant\nbee\ncat\n")
    (folder / "photos").mkdir()
    for colour in COLOURS:
        Image.new("RGB", (40, 30), colour).save(folder / f"photos/{colour}.png")
    np.save(folder / "x.npy", X)
    command = (
        "quantize cli_network.py:build -c photos -o m.qf --classes classes.txt --image-size 16"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(sys, "path", [*sys.path])
        with pytest.raises(SystemExit, match="0"):
            main([*command.split(), "--mean", "0.5,0.5,0.5", "--std", "0.25,0.25,0.25"])
    return folder


@pytest.fixture(autouse=True)
def files(prepared, tmp_path):
    shutil.copytree(prepared, tmp_path, dirs_exist_ok=True)


def test_a_photo_gets_the_float_models_classes(cli):
    (result,) = cli("run", "m.qf", "photos/red.png", "--json")
    red = np.tile(np.float32([2, -2, -2])[:, None, None], (1, 1, 16, 16))
    scores = dict(
        zip(["ant", "bee", "cat"], torch.tensor(expected(red)[0]).softmax(0).tolist(), strict=True)
    )
    assert {c["name"]: c["score"] for c in result["classes"]} == pytest.approx(scores, abs=0.01)
    assert max(scores, key=scores.get) in cli("run", "m.qf", "photos/red.png", "--top", 1).out
    assert [Path(r["input"]).stem for r in cli("run", "m.qf", "photos", "--json")] == sorted(
        COLOURS
    )


def save_program(**options):
    torch.export.save(torch.export.export(network(), (torch.tensor(X[:4]),), **options), "n.pt2")


@pytest.mark.parametrize(
    ("source", "save"),
    [
        ("cli_network:build", lambda: None),
        ("n.pt2", save_program),
        ("n.pt2", lambda: save_program(dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))),
        ("n.pt", lambda: torch.jit.script(network()).save("n.pt")),
    ],
    ids=["factory", "fixed batch", "dynamic batch", "torchscript"],
)
def test_every_source_gives_the_float_result(cli, source, save):
    save()
    summary = cli("quantize", source, "-c", "x.npy", "-o", "a.qf", "--json")
    assert (summary["samples"], summary["torch_steps"]) == (10, 0)
    printed = cli("run", "a.qf", "x.npy", "-o", "y.npz", "--json")
    assert list(np.load("y.npz")) == ["output"]
    np.testing.assert_allclose(np.load("y.npz")["output"], expected(X), atol=0.01)
    assert [r["outputs"]["output"] for r in printed] == np.load("y.npz")["output"].tolist()


def test_one_sample_needs_no_batch_axis(cli):
    np.save("one.npy", X[3].astype(np.float64))
    (one,), every = (cli("run", "m.qf", name, "--json") for name in ("one.npy", "x.npy"))
    assert one["classes"] == every[3]["classes"]


def test_text(cli, tiny_bert):
    sentences = ["a good film", "not a very good film", "bad", "very very bad film", "not bad"]
    Path("s.csv").write_text("sentence;label\n" + "".join(f"{s};1\n" for s in sentences))
    cli("quantize", f"hf:{tiny_bert}", "-c", "s.csv", "-o", "t.qf")
    results = cli("run", "t.qf", "s.csv", "a bad film.", "--json")
    assert [result["input"] for result in results] == [*sentences, "a bad film."]
    classify = transformers.pipeline(
        "text-classification", str(tiny_bert), top_k=None, device="cpu"
    )
    for result in results:
        scores = {entry["label"]: entry["score"] for entry in classify([result["input"]])[0]}
        assert {c["name"]: c["score"] for c in result["classes"]} == pytest.approx(scores, abs=0.03)
    assert "missing.csv does not exist" in cli("run", "t.qf", "missing.csv", code=1).err
    assert "Give it text" in cli("run", "t.qf", "photos", code=1).err
    assert cli("bench", "t.qf", "bad", "--seconds", 0, "--json")["shapes"]["input_ids"] == [1, 3]


def test_a_recipe_is_used(cli):
    qfuse.Recipe(keep_float=["0"]).save("r.toml")
    arguments = "quantize", "cli_network:build", "-c", "x.npy", "-o", "a.qf", "--recipe", "r.toml"
    assert cli(*arguments, "--json")["int8_mac_share"] < 0.1


def test_running_needs_no_pytorch(cli):
    script = "import sys; sys.modules['torch'] = None; from qfuse.cli import main; main()"

    def without_torch(line):
        command = [sys.executable, "-c", script, *line.split()]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    assert without_torch("run m.qf photos").stdout == cli("run", "m.qf", "photos").out
    assert "median" in without_torch("bench m.qf --seconds 0").stdout
    refused = without_torch("quantize cli_network:build -c x.npy -o a.qf")
    assert refused.returncode == 1
    assert refused.stderr.startswith("Error: This needs torch")
    assert "[torch]" in refused.stderr


def test_bench(cli):
    result = cli("bench", "m.qf", "--seconds", 0, "--batch-size", 2, "--layers", "--json")
    assert list(result["shapes"].values()) == [[2, 3, 16, 16]]
    assert sum(layer["macs"] for layer in result["layers"]) == 2 * (14 * 14 * 8 * 27 + 8 * 3)
    out = cli("bench", "m.qf", "--seconds", 0, "--shape", "1x3x20x24", "--layers").out
    assert "[1, 3, 20, 24]" in out


def test_report(cli):
    layers = cli("report", "m.qf", "--html", "r.html", "--json")["layers"]
    assert ["conv2d", "batch_norm", "relu"] in [layer["ops"] for layer in layers]
    assert "<html" in Path("r.html").read_text()
    assert "conv2d" in cli("report", "m.qf").out
    measured = cli("report", "m.qf", "--model", "cli_network:build", "--data", "photos", "--json")
    assert measured["layers"] != layers


def test_export(cli):
    import onnxruntime

    assert cli("export", "m.qf", "-o", "m.onnx", "--json")["files"] == ["m.onnx"]
    session = onnxruntime.InferenceSession("m.onnx")
    (y,) = session.run(None, {session.get_inputs()[0].name: X / 2})
    np.testing.assert_allclose(y, expected(X / 2), atol=0.02)
    written = cli("export", "m.qf", "--format", "c", "-o", "c", "--name", "net", "--json")
    assert "c/net.h" in written["files"]
    assert "void net_run(" in Path("c/net.h").read_text()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("quantize resnet18 -c photos -o m.qf", "A model is timm:NAME"),
        ("quantize nowhere:build -c photos -o m.qf", "No module named 'nowhere'"),
        ("quantize cli_network:make -c photos -o m.qf", "has no 'make'"),
        ("quantize cli_network:broken -c photos -o m.qf", "ValueError: no weights"),
        ("quantize os:getcwd -c photos -o m.qf", "gave a str"),
        ("quantize weights.pt -c photos -o m.qf", "holds weights"),
        ("quantize classes.txt -c photos -o m.qf", "not a float model"),
        ("quantize hf:photos -c photos -o m.qf", "transformers cannot load"),
        ("quantize cli_network:build -c nothing -o m.qf", "nothing does not exist"),
        ("quantize cli_network:build -c classes.txt -o m.qf", "no tokenizer"),
        ("quantize cli_network:build -c nan.npy -o m.qf", "NaN"),
        ("quantize cli_network:build -c flat.npy -o m.qf", "float32[8, 16]"),
        ("quantize cli_network:build -c x.npy -o x.npy", "also an input"),
        ("quantize cli_network:build -c x.npy -o no/m.qf", "does not exist"),
        ("quantize cli_network:build -c x.npy -o photos", "is a folder"),
        ("quantize cli_network:build -c x.npy -o m.qf --recipe no.toml", "no.toml"),
        ("quantize cli_network:build -c photos -o m.qf --mean 0.5", "three values each"),
        ("quantize cli_network:build -c photos -o m.qf --image-size big", "positive sizes"),
        ("run missing.qf photos", "missing.qf"),
        ("run classes.txt photos", "classes.txt"),
        ("run m.qf missing.jpg", "missing.jpg does not exist"),
        ("run m.qf flat.npy", "shape"),
        ("run m.qf nan.npy", "NaN"),
        ("run m.qf x.npy -o y.txt", "y.npz"),
        ("bench m.qf --shape 1x4x16x16", "shape"),
        ("report m.qf --data photos", "needs --model"),
        ("report m.qf --html m.qf", "also an input"),
        ("export m.qf -o m.tflite", "--format c"),
        ("export m.qf -o m.qf --format onnx", "also an input"),
    ],
)
def test_bad_input_is_one_message_and_changes_no_file(cli, tmp_path, line, message):
    torch.save(network().state_dict(), "weights.pt")
    np.save("nan.npy", X * np.nan)
    np.save("flat.npy", X[:, 0, 0])
    before = {path: path.read_bytes() for path in tmp_path.glob("*.*")}
    result = cli(*line.split(), code=1)
    assert message in result.err.partition("Error: ")[2]
    assert not result.out
    assert {path: path.read_bytes() for path in tmp_path.glob("*.*")} == before


def test_usage(cli):
    assert "--calibration" in cli("quantize", "--help").out
    assert "--calibration" in cli("quantize", "timm:resnet18", code=2).err


def test_an_interrupt_has_its_own_exit_code(cli):
    Path("impatient.py").write_text("def build(): raise KeyboardInterrupt")
    cli("quantize", "impatient.py:build", "-c", "x.npy", "-o", "a.qf", code=130)
    assert not Path("a.qf").exists()
