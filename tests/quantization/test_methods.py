"""The accuracy methods through the public calls, each where it should matter."""

import copy
import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from support.snr import spread_snr_db
from torch import nn

import qfuse
from qfuse import Recipe, Rule
from qfuse.ops.weights import PAIR_LIMIT, as_rows, pair_peaks
from qfuse.quantization.accuracy.evaluator import Score

# Several tests compare with a recipe that is meant to do badly.
pytestmark = pytest.mark.filterwarnings("ignore:The quantized model is far")


def snr_db(model, q, x):
    with torch.no_grad():
        return spread_snr_db(model(x), q(x))


def methods(q):
    return q.graph.metadata["qfuse.methods"]


@functools.cache
def trained_depthwise_network():
    digits = load_digits()
    torch.manual_seed(0)
    order = torch.randperm(len(digits.target))
    x = torch.tensor(digits.images, dtype=torch.float32)[order, None] / 16
    y = torch.tensor(digits.target)[order]

    def unit(*shape, **options):
        return nn.Conv2d(*shape, bias=False, **options), nn.BatchNorm2d(shape[1]), nn.ReLU()

    model = nn.Sequential(
        *unit(1, 16, 3, padding=1), *unit(16, 16, 3, padding=1, groups=16), *unit(16, 32, 1),
        *unit(32, 32, 3, stride=2, padding=1, groups=32), *unit(32, 32, 1),
        nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(128, 10),
    )  # fmt: skip
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(120):
        batch = torch.randint(1300, (48,))
        optimizer.zero_grad()
        F.cross_entropy(model(x[batch]), y[batch]).backward()
        optimizer.step()
    return model.eval(), x[:100], x[1300:], y[1300:]


@torch.no_grad()
def rescaled(model, spread):
    """The same function, with channels that differ in size by up to `spread`."""
    model = copy.deepcopy(model)
    torch.manual_seed(1)
    for index in range(1, 12, 3):
        norm, reader = model[index], model[index + 2]
        factors = spread ** (torch.rand(norm.num_features) - 0.5)
        norm.weight *= factors
        norm.bias *= factors
        reader.weight /= factors.view((-1, 1, 1, 1) if reader.groups > 1 else (1, -1, 1, 1))
    return model


@pytest.mark.parametrize("spread", [100, 10_000])
def test_a_rescaled_depthwise_network_keeps_its_accuracy(spread):
    original, calibration, x, y = trained_depthwise_network()
    model = rescaled(original, spread)
    torch.testing.assert_close(model(x), original(x), atol=1e-3, rtol=1e-3)

    def accuracy(module):
        return (module(x).argmax(1) == y).float().mean()

    q = qfuse.quantize(model, calibration.split(20))
    plain = qfuse.quantize(
        model, calibration.split(20), recipe=Recipe(equalize=False, activation_bits=8)
    )
    assert accuracy(model) > 0.95
    assert accuracy(q) >= accuracy(model) - 0.005
    assert snr_db(model, q, x) > max(27, snr_db(model, plain, x) + 6)
    assert q.report().to_dict()["int8_mac_share"] == 1


@pytest.mark.parametrize("activation", [nn.ReLU6(), nn.SiLU(), nn.Hardswish()])
def test_equalisation_passes_any_activation(activation):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 16, 3), activation, nn.Conv2d(16, 8, 1)).eval()
    factors = torch.logspace(-2, 0.5, 16)
    with torch.no_grad():
        model[0].weight *= factors.view(-1, 1, 1, 1)
        model[0].bias *= factors
        model[2].weight /= factors.view(1, -1, 1, 1)
    data, x = torch.randn(2, 32, 3, 12, 12)
    spared = Recipe(rules=[Rule("0", equalize=False)], activation_bits=8)
    q, plain = qfuse.quantize(model, data), qfuse.quantize(model, data, recipe=spared)
    assert snr_db(model, q, x) > max(28, snr_db(model, plain, x) + 10)


def test_equalisation_leaves_room_for_a_channel_that_calibration_barely_saw():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(8, 8, 1, bias=False), nn.ReLU(), nn.Conv1d(8, 8, 1)).eval()
    model[0].weight.data = torch.eye(8)[..., None]
    data, x = torch.randn(2, 32, 8, 50)
    data[:, :2] = -1
    data[5, 1, 0] = 0.01
    assert snr_db(model, qfuse.quantize(model, data, recipe=Recipe(equalize=True)), x) > 30


def test_smoothing_moves_outlier_channels_into_the_weights():
    torch.manual_seed(0)
    model = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 32)).eval()
    with torch.no_grad():
        model[0].weight[:2], model[0].bias[2] = 60, 100
        model[1].weight[:, :3] /= 60
    data, x = torch.randn(2, 16, 20, 64)
    q, plain = (qfuse.quantize(model, data, recipe=Recipe(smooth=s)) for s in ("auto", False))
    assert snr_db(model, q, x) > max(28, snr_db(model, plain, x) + 10)


def test_rows_of_zeros_stay_exact_where_the_model_relies_on_it():
    class Cosine(nn.Linear):
        def forward(self, x):
            return F.normalize(super().forward(x), dim=-1)

    torch.manual_seed(0)
    model, x = Cosine(32, 32, bias=False).eval(), 1 + torch.randn(16, 10, 32)
    x[:, 7:] = 0
    q = qfuse.quantize(model, x, recipe=Recipe(per_token=True))
    assert not q(x)[:, 7:].any()
    assert snr_db(model, q, x) > 30


def test_per_token_scales_are_taken_up_only_where_static_ones_do_badly():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32, bias=False), nn.ReLU(), nn.Linear(32, 8, bias=False))
    model.eval().register_forward_hook(lambda module, args, y: F.normalize(y))
    even = torch.randn(64, 16)
    uneven = even * torch.logspace(-2, 1, 64)[:, None]
    for few in even, even[:4]:
        assert "quantize_rows" not in str(qfuse.quantize(model, few).graph)
    q = qfuse.quantize(model, uneven)
    assert "quantize_rows" in str(q.graph)
    static = qfuse.quantize(model, uneven, recipe=Recipe(per_token=False, activation_bits=8))
    assert snr_db(model, q, uneven) > snr_db(model, static, uneven) + 10


@pytest.mark.parametrize("method", ["bias_correction", "error_feedback"])
def test_weight_methods_help_where_inputs_are_alike(method):
    torch.manual_seed(0)
    model = nn.Linear(128, 32).eval()
    model.weight.data[:, 0] = 3  # It makes every scale coarse.
    data, x = 2 + torch.randn(2, 64, 10, 1) * 0.3 + torch.randn(2, 64, 10, 128) * 0.1
    off = {"bias_correction": False, "error_feedback": False, "per_token": False}
    plain = qfuse.quantize(model, data, recipe=Recipe(**off))
    q = qfuse.quantize(
        model, data, recipe=Recipe(**off, rules=[Rule(op="linear", **{method: True})])
    )
    assert snr_db(model, q, x) > snr_db(model, plain, x) + 6
    for node in q.graph.walk():
        if node.op == "linear":
            assert pair_peaks(as_rows(node.operands[1].data)).max() <= PAIR_LIMIT


def test_the_range_method_is_judged_by_the_output():
    class Squashed(nn.Conv1d):
        def forward(self, x):
            return super().forward(x).tanh()

    torch.manual_seed(0)
    squashed, linear = Squashed(1, 4, 1).eval(), nn.Conv1d(1, 4, 1).eval()
    data = torch.randn(64, 1, 2000)
    data[::12, 0, 0] = 200
    assert methods(qfuse.quantize(squashed, data))["range"] == "percentile"
    assert methods(qfuse.quantize(linear, data))["range"] != "percentile"


@pytest.mark.parametrize("equalize", [False, True])
def test_a_rule_sets_one_layers_range(equalize):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Conv1d(4, 4, 1) for _ in range(3))).eval()
    data = torch.randn(8, 4, 500)

    def scales(*rules):
        q = qfuse.quantize(
            model, data, recipe=Recipe(range="minmax", equalize=equalize, rules=rules)
        )
        return [node.operands[0].quant.scale for node in q.graph.walk() if node.op == "conv"]

    wide, narrow = scales(), scales(Rule("1", range="percentile", percentile=95))
    assert narrow[:2] == wide[:2]
    assert narrow[2] < 0.7 * wide[2]


def test_a_gain_must_exceed_the_luck_of_the_samples():
    errors = np.random.default_rng(0).lognormal(0, 1, (2, 1, 16))
    old = Score(errors[0], 1000)
    luckier = Score(errors[1] * errors[0].sum() / errors[1].sum() * 0.9, 1000)
    assert not luckier.beats(old)
    assert Score(0.9 * errors[0], 1000).beats(old)
    assert not old.beats(old)
    ruined = errors[0] + 3 * errors[0].sum() * (np.arange(16) == 0)
    assert old.beats(Score(ruined, 1000))
    assert not Score(errors[0], 2).beats(Score(ruined, 2))


def test_a_layer_called_twice_keeps_one_weight():
    torch.manual_seed(0)
    layer = nn.Linear(32, 32)
    model, data = nn.Sequential(layer, nn.ReLU(), layer).eval(), torch.randn(64, 32) + 1
    q = qfuse.quantize(model, data)
    first, second = (node.operands[1].data for node in q.graph.walk() if node.op == "linear")
    assert first is second
    assert snr_db(model, q, data) > 30


@pytest.mark.parametrize("fill", [0.0, 3.0, 1e-30, 1e20])
@pytest.mark.parametrize("count", [1, 8])
def test_constant_data_and_dead_channels(fill, count):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(2, 4, 1), nn.ReLU(), nn.Conv2d(4, 4, 1), nn.ReLU(), nn.Flatten(), nn.Linear(4, 3)
    ).eval()
    with torch.no_grad():
        model[0].weight[0], model[0].bias[0], model[2].weight[:, 1], model[2].bias[2] = (
            0,
            0,
            0,
            -1e3,
        )
    x = torch.full((count, 2, 1, 1), fill)
    for recipe in Recipe(), Recipe(equalize=True, range="mse", per_token=True):
        expected = model(x)
        actual = qfuse.quantize(model, x, recipe=recipe)(x)
        torch.testing.assert_close(
            actual, expected, rtol=0, atol=0.03 * expected.abs().max().item()
        )


def test_the_same_data_gives_the_same_model():
    model, calibration, x, _ = trained_depthwise_network()
    first, second = (qfuse.quantize(model, calibration.split(7), threads=n) for n in (1, 2))
    assert torch.equal(first(x), second(x))
