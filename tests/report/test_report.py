"""The report of real models: one entry per step, honest shares, and measurements."""

import json
import warnings

import numpy as np
import pytest
import torch
from rich.console import Console
from support import specimens
from torch import nn

import qfuse
from qfuse.report import build_report


class Residual(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.stem = nn.Conv2d(3, width, 3, padding=1)
        self.conv = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.bn, self.relu, self.head = nn.BatchNorm2d(width), nn.ReLU(), nn.Linear(width, 5)

    def forward(self, x):
        x = self.relu(self.stem(x))
        x = self.relu(self.bn(self.conv(x)) + x)
        return self.head(x.mean((2, 3)).flatten(1))


def batches(*shape, count=4):
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(*shape, generator=generator) for _ in range(count)]


def quantized(model, data, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", qfuse.QfuseWarning)
        return qfuse.quantize(model.eval(), data, **options)


@pytest.fixture(scope="module")
def case():
    torch.manual_seed(0)
    model, data = Residual(), batches(2, 3, 10, 10)
    return model, data, quantized(model, data)


def by_name(report):
    return {layer["name"]: layer for layer in report.to_dict()["layers"]}


def test_one_entry_per_step(case):
    report = case[2].report().to_dict()
    layers = report["layers"]
    assert [layer["ops"] for layer in layers] == [
        ["quantize"],
        ["conv2d", "relu"],
        ["conv2d", "batch_norm", "add", "relu"],
        ["mean"],
        ["linear"],
    ]
    assert {(x["precision"], x["engine"], x["reason"]) for x in layers} == {
        ("int8", "native", None)
    }
    assert [layer["name"] for layer in layers[:3]] == ["input of stem", "stem", "conv"]
    assert [layer["inputs"] for layer in layers] == [[], [0], [1], [2], [3]]
    assert [layer["macs"] for layer in layers] == [0, 200 * 8 * 27, 200 * 8 * 72, 0, 2 * 5 * 8]
    assert report["int8_mac_share"] == 1
    assert json.loads(json.dumps(report, allow_nan=False)) == report


def test_the_table_prints_alike_with_rich(case):
    report, console = case[2].report(), Console(width=200)
    with console.capture() as captured:
        console.print(report)
    assert captured.get().split() == str(report).split()
    assert "conv2d+batch_norm+add+relu" in str(report)
    assert "In int8: 100%" in str(report)


def test_a_loaded_model_reports_the_same(case, tmp_path):
    case[2].save(tmp_path / "model.qf")
    report = qfuse.load(tmp_path / "model.qf").report().to_dict()
    assert report == case[2].report().to_dict()
    assert report["errors"]
    assert all(sum(observed["counts"]) for observed in report["ranges"])


def test_a_layer_kept_in_float_has_its_reason_and_its_share(case):
    report = quantized(*case[:2], recipe=qfuse.Recipe(keep_float=["stem"])).report()
    stem = by_name(report)["stem"]
    assert (stem["precision"], stem["engine"]) == ("float", "native")
    assert "recipe" in stem["reason"]
    assert report.int8_mac_share == pytest.approx(1 - 43200 / (43200 + 115200 + 80))


class Then(nn.Module):
    """A linear layer of 2 * 5 * 6 * 6 multiply-adds, then another layer."""

    def __init__(self, layer, shape):
        super().__init__()
        self.first, self.layer, self.shape = nn.Linear(6, 6), layer, shape

    def forward(self, x):
        y = self.layer(self.first(x).reshape(self.shape))
        return y[0] if isinstance(y, tuple) else y


COUNTED = pytest.mark.parametrize(
    ("layer", "shape", "macs"),
    [
        (nn.LSTM(6, 4, 2, bidirectional=True), (-1, 5, 6), 10 * 2 * 16 * (6 + 4 + 8 + 4)),
        (nn.GRU(6, 4, batch_first=True), (-1, 5, 6), 10 * 12 * (6 + 4)),
        (nn.Conv3d(1, 7, 2), (-1, 1, 5, 2, 3), 2 * 7 * (4 * 1 * 2) * 8),
        (nn.ConvTranspose3d(1, 7, 2), (-1, 1, 5, 2, 3), 60 * 7 * 8),
    ],
    ids=["lstm", "gru", "conv3d", "conv_transpose3d"],
)


class Modulated(nn.Module):
    """A layer whose weights depend on its input, so that PyTorch runs it."""

    def __init__(self, layer):
        super().__init__()
        self.inner = layer

    def forward(self, x):
        weights = {name: weight * x.mean() for name, weight in self.inner.named_parameters()}
        return torch.func.functional_call(self.inner, weights, (x,))


@COUNTED
def test_multiply_adds_of_recurrent_layers_and_volumes_count(layer, shape, macs):
    report = quantized(Then(layer, shape), batches(2, 5, 6)).report()
    assert sum(step.macs for step in report.layers) == 360 + macs
    assert report.int8_mac_share == 1


@COUNTED
def test_multiply_adds_in_pytorch_count(layer, shape, macs):
    report = quantized(Then(Modulated(layer), shape), batches(2, 5, 6)).report()
    (step,) = [step for step in report.layers if step.engine == "torch" and step.macs]
    assert (step.name, step.precision, step.macs) == ("layer.inner", "float", macs)
    assert step.reason
    assert report.int8_mac_share == pytest.approx(360 / (360 + macs))


def test_steps_inside_blocks_are_listed_and_joined():
    layers = build_report([specimens.build("branch_int8")]).layers
    inside = [(i, layer.block) for i, layer in enumerate(layers) if layer.ops == ["conv"]]
    assert [block for _, block in inside] == ["", "if true", "if false"]
    assert [layers[i].inputs for i, _ in inside[1:]] == [[inside[0][0]]] * 2
    assert [layers[i].block for i in layers[-1].inputs] == ["if true", "if false"]


def test_views_and_constants_of_a_plan_are_not_steps():
    ops = [layer.ops[0] for layer in build_report([specimens.build("encoder_int8")]).layers]
    assert ops.count("embedding") == 1
    assert not {"arange", "reshape", "permute", "slice"} & set(ops)


@pytest.mark.parametrize("name", specimens.SPECIMENS)
def test_whatever_is_not_native_int8_has_a_reason(name):
    for layer in build_report([specimens.build(name)]).layers:
        assert bool(layer.reason) == (layer.precision == "float")
        assert layer.precision == "float" or "int8" in name


def test_several_graphs_add_up():
    graphs = [specimens.build(name) for name in ("residual_int8", "residual_float")]
    for graph in graphs:
        graph.metadata["qfuse.sizes"] = [["n", 1], ["h", 8], ["w", 8]]
    report = build_report(graphs)
    assert report.int8_mac_share == 0.5
    assert {layer.block for layer in report.layers} == {"graph 1", "graph 2"}
    assert all(report.layers[i].block == x.block for x in report.layers for i in x.inputs)


@pytest.mark.parametrize(
    "damage",
    [{"notes": 3}, {"sizes": [["n", "2"]]}, {"errors": [{}]}, {"ranges": [{"layer": "a"}]}],
    ids=str,
)
def test_a_damaged_record_is_named(damage):
    graph = specimens.build("residual_int8")
    graph.metadata |= {f"qfuse.{topic}": entries for topic, entries in damage.items()}
    with pytest.raises(qfuse.QfuseError, match=f"record of {next(iter(damage))} is damaged"):
        build_report([graph])


def snr_db(expected, actual):
    signal = expected - expected.mean(1, keepdim=True)
    return 10 * np.log10(float(signal.square().sum() / (actual - expected).square().sum()))


def test_error_and_time_per_layer(case, tmp_path):
    model, data, q = case
    q.save(tmp_path / "model.qf")
    report = qfuse.load(tmp_path / "model.qf").report(model=model, data=data)
    with torch.no_grad():
        expected = snr_db(model(torch.cat(data)), q(torch.cat(data)))
    layers = by_name(report)
    assert layers["head"]["snr_db"] == pytest.approx(expected, abs=0.1)
    assert report.errors == {"output": pytest.approx(expected, abs=0.1)}
    assert all(25 < layers[name]["snr_db"] < 60 for name in ("stem", "conv"))
    assert all(layers[name]["seconds"] > 0 for name in ("stem", "conv", "head"))
    assert min(report.seconds, report.float_seconds) > 0


def test_the_error_points_at_the_layer_whose_range_is_wrong():
    torch.manual_seed(0)
    model = nn.Sequential(
        *[nn.Linear(16, 16), nn.Tanh()], nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 4)
    )
    q = quantized(model, batches(32, 16), recipe=qfuse.Recipe(keep_float=["0", "1"]))
    layers = by_name(q.report(model=model, data=[10 * x for x in batches(32, 16)]))
    assert layers["0"]["snr_db"] > 45
    assert layers["2"]["snr_db"] < 30


def test_equalised_channels_are_not_taken_for_error():
    torch.manual_seed(0)
    convs = [nn.Conv2d(3, 8, 1), nn.Conv2d(8, 8, 3, groups=8), nn.Conv2d(8, 4, 1)]
    factors = torch.logspace(-2, 1, 8)
    with torch.no_grad():
        convs[0].weight *= factors.view(-1, 1, 1, 1)
        convs[0].bias *= factors
        convs[1].weight /= factors.view(-1, 1, 1, 1)
    model = nn.Sequential(convs[0], nn.ReLU(), convs[1], nn.ReLU(), convs[2])
    data = batches(4, 3, 8, 8, count=8)
    q = quantized(model, data)
    assert q.graph.metadata["qfuse.factors"]
    assert by_name(q.report(model=model, data=data))["0"]["snr_db"] > 25


def test_measuring_needs_the_original_model_and_data(case):
    model, data, q = case
    with pytest.raises(qfuse.QfuseError, match="no layer like stem"):
        q.report(model=Residual(width=4).eval(), data=data)
    with pytest.raises(qfuse.QfuseError, match="both"):
        q.report(model=model)
    with pytest.raises(qfuse.QfuseError, match=r"no batch|empty"):
        q.report(model=model, data=[])
