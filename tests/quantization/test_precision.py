"""Precision goes where it is needed: placement, conditioned inputs, 16 bits and refitting."""

import itertools

import numpy as np
import pytest
import torch
from support.checks import Net
from support.snr import spread_snr_db
from torch import nn

import qfuse
from qfuse import Recipe, Rule
from qfuse.ops.weights import PAIR_LIMIT, as_rows, pair_peaks
from qfuse.passes import journal

pytestmark = pytest.mark.filterwarnings("ignore:The input .* calibrat")


@pytest.fixture(autouse=True)
def seeded_and_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def quantize(model, data, **settings):
    return qfuse.quantize(model, data.split(8), recipe=Recipe(**settings), threads=1)


def upgrades(q):
    return [(entry["layer"], entry["precision"]) for entry in journal.read(q.graph, "precision")]


def convs(*channels):
    pairs = itertools.pairwise(channels)
    layers = [part for pair in pairs for part in (nn.Conv1d(*pair, 3, padding=1), nn.ReLU())]
    return nn.Sequential(*layers[:-1]).eval()


@pytest.mark.parametrize(
    "first",
    [
        lambda: nn.Conv1d(6, 12, 3),
        lambda: nn.Conv1d(6, 12, 3, groups=3, padding=1, padding_mode="reflect"),
        lambda: nn.Conv1d(6, 12, 3, padding=1),
        lambda: nn.ConvTranspose1d(6, 12, 4, stride=2),
    ],
)
def test_each_channel_of_a_raw_input_gets_its_own_scale(first):
    layer, spread = first(), torch.logspace(-3, 3, 6)[:, None]
    transposed = isinstance(layer, nn.ConvTranspose1d)
    by_input = layer.weight[None] if transposed else layer.weight.unflatten(0, (layer.groups, -1))
    by_input /= spread.view(1, 6, 1, 1) if transposed else spread.view(layer.groups, 1, -1, 1)
    model = nn.Sequential(layer, nn.ReLU(), nn.Conv1d(12, 4, 1)).eval()
    data, x = (torch.randn(2, 64, 6, 20) + 2) * spread
    q = quantize(model, data, activation_bits=8)
    assert spread_snr_db(model(x), q(x)) > 30
    assert q.report().to_dict()["int8_mac_share"] == 1


def test_a_column_that_calibration_saw_only_at_zero_still_counts():
    model, spread = nn.Linear(8, 4).eval(), torch.logspace(0, 4, 8)
    model.weight /= spread
    data, x = torch.rand(2, 64, 8) * spread
    data[:, 0], x[:, 0] = 0, 0.25
    assert spread_snr_db(model(x), quantize(model, data, per_token=False)(x)) > 30


@pytest.mark.parametrize(
    "head", [lambda y, x: y + x, lambda y, x: (y.tanh() + x) * 8, lambda y, x: x - y / 10]
)
def test_what_is_added_to_a_large_input_keeps_its_precision(head):
    model = Net(lambda m, x: head(m.net(x / 1000), x), net=convs(2, 8, 2))
    data, x = 1000 * torch.randn(2, 32, 2, 20)
    known = head(torch.zeros_like(x), x)
    assert spread_snr_db(model(x) - known, quantize(model, data)(x) - known) > 28


def test_a_head_that_decodes_with_a_grid_is_not_quantized():
    def forward(m, x):
        low, high = m.net(x).chunk(2, 1)
        return torch.cat([m.grid - low, m.grid + high], 1) * 8

    model = Net(forward, net=convs(3, 8, 2), grid=torch.arange(300.0))
    data, x = torch.randn(2, 16, 3, 300)
    q = quantize(model, data)
    assert spread_snr_db(model(x) - 8 * model.grid, q(x) - 8 * model.grid) > 28
    assert all(
        step["reason"] for step in q.report().to_dict()["layers"] if step["precision"] == "float"
    )


PRECISION = torch.eye(12) + 0.05


def mahalanobis(gap):
    return torch.einsum("bi,ij,bj->b", gap, PRECISION, gap)


@pytest.mark.parametrize(
    "score",
    [
        lambda y, x: (y - x).square().mean((1, 2)),
        lambda y, x: (x - y).abs(),
        lambda y, x: (y - 0.1).flatten(1).norm(dim=1),
        lambda y, x: y.square().mean((1, 2)) + (y - 0.1).abs().amax((1, 2)),
        lambda y, x: (y @ PRECISION * y).sum((1, 2)).sqrt(),
        lambda y, x: mahalanobis(y[:, 1] - 0.1),
    ],
)
@pytest.mark.parametrize("layers", ["linear", "convolutional"])
def test_an_anomaly_score_holds_far_outside_calibration(score, layers):
    linear = nn.Sequential(nn.Linear(12, 16), nn.ReLU(), nn.Linear(16, 12))
    model = Net(
        lambda m, x: score(m.net(x), x), net=linear if layers == "linear" else convs(4, 8, 4)
    )
    data, x = torch.randn(2, 32, 4, 12)
    x[:, 1, 5] += torch.linspace(0, 25, 32)
    assert spread_snr_db(model(x), quantize(model, data)(x)) > 30


def offset_in_the_middle():
    """The third layer reads a small signal on a large pattern, which is then taken out again."""

    def forward(m, x):
        return m.last((m.third(m.second(m.first(x).relu()) + m.pattern) - m.response).relu())

    layers = {name: nn.Conv1d(8, 8, 1) for name in ("first", "second", "third", "last")}
    pattern = 30 * torch.randn(8, 16)
    model = Net(forward, **layers, pattern=pattern, response=torch.zeros(8, 16))
    # Weights that 8 bits hold exactly leave the activations as the only source of error.
    model.third.weight.copy_(torch.eye(8)[..., None])
    model.response += model.third(pattern) - model.third.bias[:, None]
    return model, *torch.randn(2, 64, 8, 16)


def test_a_poor_model_gets_16_bits_where_it_needs_them():
    model, data, x = offset_in_the_middle()
    with pytest.warns(qfuse.QfuseWarning, match="far from"):
        assert spread_snr_db(model(x), quantize(model, data, activation_bits=8)(x)) < 15
    q = quantize(model, data)
    assert spread_snr_db(model(x), q(x)) > 25
    bits = {step["name"]: step["activation_bits"] for step in q.report().to_dict()["layers"]}
    assert (bits["first"], bits["third"], bits["last"]) == (8, 16, 8)
    assert {precision for _, precision in upgrades(q)} == {"16 bits"}
    assert "16 bits" in str(q.report())


def test_a_detector_is_warned_of_sooner():
    net, data, _ = offset_in_the_middle()
    net.pattern /= 8
    net.response /= 8
    model = Net(lambda m, x: {"pred_boxes": m.net(x)}, net=net)
    with pytest.warns(qfuse.QfuseWarning, match="may lose boxes .* 'pred_boxes'"):
        quantize(model, data, activation_bits=8)


def test_a_good_model_gets_nothing():
    assert not upgrades(quantize(convs(4, 8, 4), torch.randn(64, 4, 16)))


def test_each_part_of_a_concatenated_output_is_judged_on_its_own_scale():
    small, data, x = offset_in_the_middle()
    large = nn.Conv1d(8, 8, 1)
    model = Net(
        lambda m, x: torch.cat([1000 * m.large(x), m.small(x)], 1).mT, large=large, small=small
    )
    assert spread_snr_db(model(x)[..., 8:], quantize(model, data)(x)[..., 8:]) > 25


def test_each_of_many_heads_is_judged_on_its_own_scale():
    small, data, x = offset_in_the_middle()
    heads = nn.ModuleList(nn.Conv1d(8, 1, 1) for _ in range(15))
    model = Net(
        lambda m, x: torch.cat([m.small(x), *(1000 * head(x) for head in m.heads)], 1),
        heads=heads,
        small=small,
    )
    assert spread_snr_db(model(x)[:, :8], quantize(model, data)(x)[:, :8]) > 24


@pytest.mark.parametrize("source", ["input", "constant", "bias"])
@pytest.mark.filterwarnings("ignore:The quantized model is far")
def test_differences_from_a_fixed_template_are_the_signal(source):
    template, (data, x) = 20 * torch.randn(32), torch.randn(2, 64, 1, 32)
    model = nn.Sequential(nn.Conv1d(1, 4, 1), nn.Conv1d(4, 16, 3), nn.Conv1d(16, 16, 3)).eval()
    if source == "input":
        data, x = data + template, x + template
    elif source == "constant":
        model = Net(lambda m, x: m.net[1:](m.net[0](x) + m.template), net=model, template=template)
    else:
        model[0].bias.normal_(0, 20)
    mean = model(data).mean(0)
    plain = quantize(model, data, activation_bits=8, equalize=False)
    before, after = (
        spread_snr_db(model(x) - mean, q(x) - mean) for q in (plain, quantize(model, data))
    )
    assert plain.report().to_dict()["errors"]["output"] == pytest.approx(before, abs=1.5)
    assert after > before + 6


def test_smoothing_keeps_the_zeros_of_a_sparse_input():
    """As in a transformer's feed-forward block, where a ReLU lets one unit in a hundred through."""
    model = nn.Sequential(nn.Linear(16, 512), nn.ReLU(), nn.Linear(512, 16)).eval()
    model[0].bias.copy_(torch.linspace(-3, -1, 512))
    model[2].bias.zero_()
    data, x = torch.randn(2, 32, 16, 16)
    q = quantize(model, data, keep_float=["0"], per_token=True, smooth=True, activation_bits=8)
    assert spread_snr_db(model(x), q(x)) > 38


def test_smoothing_still_centres_measurements_beside_flags():
    flags = nn.functional.one_hot(torch.randint(12, (768,)), 12)
    measured = torch.tensor([37, 1013, 120, 70]) + torch.randn(768, 4) * torch.tensor(
        [0.5, 8, 15, 10]
    )
    data, x = torch.cat([flags, measured], 1).split(512)
    model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 4)).eval()
    model[0].weight /= data.std(0)
    model[0].bias -= model[0].weight @ data.mean(0)
    q = quantize(model, data, per_token=True, activation_bits=8)
    assert spread_snr_db(model(x), q(x)) > 32


def test_a_small_bright_spot_in_a_large_map_is_not_clipped():
    torch.manual_seed(2)
    first, second = nn.Conv2d(1, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1)
    model = nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), nn.Conv2d(8, 1, 1)).eval()
    sizes = torch.logspace(-1, 1, 8)
    first.weight *= sizes.view(-1, 1, 1, 1)
    first.bias *= sizes
    second.weight /= sizes.view(-1, 1, 1)
    data = 0.1 * torch.randn(64, 1, 128, 128)
    data[:, 0, 60, 60] = 1 + 4 * torch.rand(64)
    expected = model(data)
    errors = (quantize(model, data)(data) - expected).abs().flatten(1).amax(1)
    assert (errors < 0.15 * (expected - expected.mean()).abs().flatten(1).amax(1)).all()


@pytest.mark.filterwarnings("ignore:The quantized model is far")
def test_logits_are_judged_by_what_a_softmax_sees():
    """A huge term that all classes share adds much error, and changes no probability."""
    head = nn.Conv1d(8, 1, 1)
    model = Net(
        lambda m, x: {m.key: m.own(x).mean(2) + 1000 * m.head(x).mean(2)},
        own=convs(8, 8),
        head=head,
    )
    data, errors = torch.randn(64, 8, 16), {}
    for model.key in ("logits", "values"):
        (entry,) = journal.read(quantize(model, data, activation_bits=8).graph, "errors")
        errors[model.key] = entry["snr_db"]
    assert errors["logits"] > 25 > 0 > errors["values"]


@pytest.mark.parametrize(("goal", "share"), [(20, 1), (42, 0.3), (90, 0)])
@pytest.mark.filterwarnings("ignore:Nothing was quantized")
def test_min_snr_db_is_reached(goal, share, tmp_path):
    model, (data, x) = convs(8, 16, 16, 8), torch.randn(2, 64, 8, 32)
    q = quantize(model, data, min_snr_db=goal)
    assert spread_snr_db(model(x), q(x)) > goal - 1
    assert q.report().to_dict()["int8_mac_share"] >= share
    floats = [precision for _, precision in upgrades(q) if precision == "float"]
    assert str(q.report()).count("four bytes each") == len(floats)
    q.recipe.save(tmp_path / "recipe.toml")
    assert Recipe.load(tmp_path / "recipe.toml").min_snr_db == goal


@pytest.mark.filterwarnings("ignore:Nothing was quantized")
def test_min_snr_db_that_cannot_be_reached_is_told():
    model = Net(lambda m, x, y: x + y)
    data = [tuple(torch.randn(2, 8, 16)) for _ in range(4)]
    recipe = Recipe(min_snr_db=150, rules=[Rule("*", activation_bits=8)])
    with pytest.warns(qfuse.QfuseWarning, match=r"asks for 150 dB, but 'output' reaches only \d"):
        qfuse.quantize(model, data, recipe=recipe)


def test_min_snr_db_on_too_few_samples_is_told():
    with pytest.warns(qfuse.QfuseWarning, match="only 2 of the calibration samples"):
        quantize(convs(4, 8, 4), torch.randn(8, 4, 16), min_snr_db=20)


def test_a_large_table_is_the_last_to_stay_in_float_and_that_is_told():
    model = nn.Sequential(nn.Embedding(12000, 32), nn.Linear(32, 32), nn.Linear(32, 32)).eval()
    ids = torch.randint(12000, (64, 8))
    q = quantize(model, ids, min_snr_db=41)
    assert upgrades(q)
    assert ("0", "float") not in upgrades(q)
    with pytest.warns(qfuse.QfuseWarning, match="keeps 0 in float, which adds 1.2 MB"):
        quantize(model, ids, min_snr_db=55)


@pytest.mark.parametrize("goal", [0, -3, 200, float("nan"), True, "30"])
def test_a_bad_min_snr_db_is_refused(goal):
    with pytest.raises(qfuse.QfuseError, match="min_snr_db"):
        Recipe(min_snr_db=goal)


def test_refitting_corrects_the_error_of_earlier_layers():
    """The second layer's inputs are copies of two signals, so their noise can be averaged out."""
    model = nn.Sequential(nn.Conv1d(2, 32, 1, bias=False), nn.Conv1d(32, 4, 1)).eval()
    basis, _ = torch.linalg.qr(model[0].weight[..., 0])
    ignored = torch.randn(4, 32)
    model[1].weight += 2 * (ignored - ignored @ basis @ basis.T)[..., None]
    data, x = torch.randn(2, 64, 2, 100)
    q = quantize(model, data, activation_bits=8)
    plain = quantize(model, data, activation_bits=8, rules=[Rule("*", error_feedback=False)])
    assert spread_snr_db(model(x), q(x)) > spread_snr_db(model(x), plain(x)) + 6
    assert {"change": "refit=True", "taken": True}.items() <= q.report().to_dict()["trials"][
        -1
    ].items()
    for node in q.graph.walk():
        if node.op == "conv":
            assert np.all(pair_peaks(as_rows(node["weight"].data)) <= PAIR_LIMIT)
