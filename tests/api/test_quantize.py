"""`quantize`, `prepare` and `convert`: their promises, errors and warnings."""

import copy
import subprocess
import sys

import pytest
import torch
from support.checks import Net, assert_close, batch_norm, noise
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import qfuse
from qfuse import QfuseError, QfuseWarning

DATA = noise(20, 3, 6, 6)


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    body = nn.Conv2d(3, 8, 3), batch_norm(8), nn.ReLU(), nn.Flatten(), nn.Linear(128, 4)
    return nn.Sequential(*body).eval()


def test_the_same_data_gives_the_same_file_in_one_step_or_two(model, tmp_path):
    recipe = qfuse.Recipe(samples=6)
    qfuse.quantize(model, iter(DATA.split(8)), recipe=recipe).save(tmp_path / "one.qf")
    prepared = qfuse.prepare(model, DATA[:8], recipe=recipe)
    assert "observe(" in str(prepared.graph)
    for batch in DATA.split(8):
        torch.testing.assert_close(prepared(batch), model(batch))
        # Converting early takes nothing away from a later conversion.
        quantized = qfuse.convert(prepared)
    quantized.save(tmp_path / "two.qf")
    assert (tmp_path / "one.qf").read_bytes() == (tmp_path / "two.qf").read_bytes()


def test_a_loader_of_images_and_labels_at_batch_size_one(model, capfd):
    quantized = qfuse.quantize(model, DataLoader(TensorDataset(DATA, torch.arange(20))))
    assert_close(model, quantized, DATA)
    assert "dropped the last 1" in str(quantized.report())
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(("terminal", "progress"), [(True, None), (False, True)])
def test_progress_shows_on_a_terminal_or_on_request(model, capsys, monkeypatch, terminal, progress):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    qfuse.quantize(model, DATA.split(8), progress=progress)
    out, err = capsys.readouterr()
    assert "Calibrating" in err
    assert not out


def test_ctrl_c_during_calibration_leaves_the_model_as_it_was(model):
    model = copy.deepcopy(model).train()
    state, weight = copy.deepcopy(model.state_dict()), model[0].weight

    def interrupted():
        yield DATA
        raise KeyboardInterrupt

    def interrupt(*args):
        raise KeyboardInterrupt

    with pytest.warns(QfuseWarning), pytest.raises(KeyboardInterrupt):
        qfuse.quantize(model, interrupted(), progress=True)
    with (
        model[2].register_forward_hook(interrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        qfuse.quantize(model, DATA)
    assert all(module.training for module in model.modules())
    assert model[0].weight is weight
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model": nn.Linear}, "nn.Module"),
        ({"model": {"weight": DATA}}, "nn.Module"),
        ({"recipe": "recipe.toml"}, "Recipe.load"),
        ({"threads": 0}, "threads"),
        ({"threads": 1.5}, "threads"),
        ({"inputs": "image"}, "function"),
        ({"calibration": DATA[:, :2]}, r"fails on a batch of float32\[20, 2, 6, 6\]"),
        ({"calibration": DATA.to(torch.uint8)}, "uint8"),
        ({"calibration": [DATA, DATA[:, :2]]}, "batch 1.*shape"),
        ({"calibration": [DATA, DATA, DATA.long()]}, "batch 2.*int64"),
    ],
)
def test_bad_arguments(model, changes, cause):
    with pytest.raises(QfuseError, match=cause):
        qfuse.quantize(**{"model": model, "calibration": DATA, **changes})


def test_the_steps_in_the_wrong_order(model):
    with pytest.raises(QfuseError, match=r"qfuse\.prepare"):
        qfuse.convert(model)
    with pytest.raises(QfuseError, match="float model"):
        qfuse.quantize(qfuse.prepare(model, DATA), DATA)


def test_a_poor_result_is_measured_and_gets_a_remedy():
    # The second output is a small difference of large numbers.
    model = Net(lambda m, x, y: {"sum": x + y, "difference": x - y})
    x = noise(32, 16) * 100
    with pytest.warns(QfuseWarning, match="'difference'.* dB.*keep_float") as caught:
        qfuse.quantize(model, [(x, x + noise(32, 16, seed=1) / 100)], inputs=tuple)
    assert caught[0].filename == __file__


def test_the_module_never_changes_its_arguments():
    model = Net(lambda m, x: m.linear(x.mul_(2)), linear=nn.Linear(4, 4))
    x = noise(16, 4)
    with pytest.warns(QfuseWarning, match="in place|changes") as caught:
        quantized = qfuse.quantize(model, x)
    assert len(caught) == 1
    assert_close(model, quantized, x)
    assert torch.equal(x, noise(16, 4))


WITHOUT_TORCH = """
import sys
sys.modules["torch"] = None
import qfuse, qfuse.runtime
assert qfuse.Recipe(keep_float=["head"]) and qfuse.runtime.isas()
try:
    qfuse.quantize(object(), [])
except qfuse.QfuseError as error:
    print(error)
"""


def test_without_pytorch_the_package_imports_and_tells_what_to_install():
    result = subprocess.run([sys.executable, "-c", WITHOUT_TORCH], capture_output=True, text=True)
    assert "pip install" in result.stdout, result.stderr
    assert "[torch]" in result.stdout


def test_every_public_name_exists():
    assert all(callable(getattr(qfuse, name)) for name in qfuse.__all__)
    assert not hasattr(qfuse, "quantise")
