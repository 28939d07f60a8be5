"""4-bit weights, from the recipe to the file."""

import numpy as np
import pytest
import torch
from support.checks import Net, noise, quantize
from support.snr import snr_db
from torch import nn
from torch.nn import functional as F

import qfuse
from qfuse.errors import QfuseError

NO_TRIALS = {"activation_bits": 8, "per_token": False, "range": "minmax", "equalize": False}
NO_TRIALS |= {"smooth": False, "bias_correction": True, "error_feedback": True}


def perceptron(inputs=200, hidden=333):
    """Its widths are no multiples of a group, and neighbouring inputs are alike."""
    torch.manual_seed(0)
    model = Net(
        lambda m, x: m.head(F.relu(m.body(x))),
        body=nn.Linear(inputs, hidden),
        head=nn.Linear(hidden, 70),
    )
    data = noise(600, inputs).cumsum(1) / 8
    return model, data[:512], data[512:]


def weight_bits(quantized):
    return {x.name: x.weight_bits for x in quantized.report().layers if x.weight_bits}


@pytest.mark.parametrize("group_size", ["auto", 96, 1024])
def test_a_file_takes_about_half_the_bytes_and_keeps_the_bits(group_size, tmp_path):
    model, data, unseen = perceptron()
    quantized = quantize(model, data, weight_bits=4, group_size=group_size, **NO_TRIALS)
    assert weight_bits(quantized) == {"body": 4, "head": 4}
    before = quantized(unseen)
    assert snr_db(model(unseen), before) > 20
    quantized.save(tmp_path / "4.qf")
    assert torch.equal(qfuse.load(tmp_path / "4.qf")(unseen), before)
    saved = (tmp_path / "4.qf").read_bytes()
    tensor_bytes = len(saved) - 8 - int.from_bytes(saved[:8], "little")
    assert tensor_bytes == pytest.approx(quantized.report().weight_bytes, abs=16)
    assert tensor_bytes < 0.65 * sum(parameter.numel() for parameter in model.parameters())


def test_error_feedback_gains_on_inputs_that_are_alike():
    model, data, unseen = perceptron(inputs=800, hidden=16)  # Wider than a covariance's block.
    plain, fed_back = (
        quantize(model, data, weight_bits=4, **NO_TRIALS | {"error_feedback": on})(unseen)
        for on in (False, True)
    )
    assert snr_db(model(unseen), fed_back) > snr_db(model(unseen), plain) + 3


def test_a_rule_sets_the_bits_of_some_layers():
    model, data, _ = perceptron()
    rule = qfuse.Rule(name="body", weight_bits=4, group_size=64)
    quantized = quantize(model, data, rules=[rule], **NO_TRIALS)
    assert weight_bits(quantized) == {"body": 4, "head": 8}
    assert "4 bits in groups of 64" in str(quantized.graphs["lowered"])


def test_convolutions_keep_8_bits_and_the_report_says_why():
    torch.manual_seed(0)
    model = Net(
        lambda m, x: m.head(F.relu(m.stem(x)).flatten(1)),
        stem=nn.Conv2d(3, 8, 3),
        head=nn.Linear(8 * 36, 10),
    )
    quantized = quantize(model, noise(16, 3, 8, 8), weight_bits=4)
    assert weight_bits(quantized) == {"stem": 8, "head": 4}
    assert any("stem keep 8 bits" in note for note in quantized.report().notes)


@pytest.mark.parametrize("table", [nn.Embedding, nn.EmbeddingBag])
def test_tables_beat_uniform_codes_with_a_float_scale_for_each_group(table, tmp_path):
    torch.manual_seed(0)
    model, ids = Net(lambda m, x: m.table(x), table=table(500, 96)), torch.arange(500)[:, None]
    quantized = quantize(model, ids[:8], weight_bits=4)
    assert weight_bits(quantized) == {"table": 4}
    groups = model.table.weight.detach().reshape(-1, 32)
    steps = groups.abs().amax(1, keepdim=True) / 7.5
    uniform = (torch.floor(groups / steps).clamp(-8, 7) + 0.5) * steps
    assert snr_db(model(ids), quantized(ids)) > snr_db(groups, uniform) + 1
    quantized.save(tmp_path / "table.qf")
    assert torch.equal(qfuse.load(tmp_path / "table.qf")(ids), quantized(ids))


@pytest.mark.parametrize("shape", [(1, 1), (3, 2), (1, 70), (70, 1)])
@pytest.mark.parametrize("value", [0.0, 0.7])
def test_weights_that_are_all_alike(shape, value):
    layer = nn.Linear(shape[1], shape[0])
    nn.init.constant_(layer.weight, value)
    model, data = Net(lambda m, x: m.layer(x), layer=layer), noise(64, shape[1]).clamp(-1, 1)
    result = quantize(model, data, weight_bits=4, **NO_TRIALS)(data)
    np.testing.assert_allclose(result, model(data).detach(), atol=0.15 * abs(value) + 0.01)


@pytest.mark.parametrize(
    ("setting", "remedy"),
    [
        ({"weight_bits": 3}, "8 or 4"),
        ({"weight_bits": 4.0}, "8 or 4"),
        ({"group_size": 48}, "multiple of 32"),
        ({"group_size": 0}, "multiple of 32"),
    ],
)
def test_settings_that_do_not_exist(setting, remedy):
    with pytest.raises(QfuseError, match=remedy):
        qfuse.Recipe(**setting)
    with pytest.raises(QfuseError, match=remedy):
        qfuse.Rule(name="head", **setting)
