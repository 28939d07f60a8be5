"""Saturation, times, and the share of the work that is in int8."""

import itertools

import pytest
import torch
from support.capturing import Function
from support.checks import noise
from torch import nn

import qfuse
from qfuse.report import timing


@pytest.mark.filterwarnings("ignore:The input")
def test_saturation_is_counted_and_found():
    model = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 4)).eval()
    recipe = qfuse.Recipe(activation_bits=8, per_token=False, equalize=False, range="minmax")
    data = [noise(256, 16, seed=seed).clamp(-1, 1) for seed in range(4)]
    q = qfuse.quantize(model, data, recipe=recipe)
    ordinary = q.report(model=model, data=[noise(256, 16, seed=9).clamp(-1, 1)])
    assert not ordinary.findings
    assert max(layer.saturated or 0 for layer in ordinary.layers) < 0.002

    x = 3 * noise(256, 16, seed=9)
    report = q.report(model=model, data=[x])
    shares = {layer.name: layer.saturated for layer in report.layers}
    largest = model[:2](torch.cat(data)).max()
    assert shares["input of 0"] == pytest.approx((x.abs() > 1).float().mean().item(), abs=0.01)
    assert shares["0"] == pytest.approx((model[:2](x) > largest).float().mean().item(), abs=0.01)
    assert [(f.code, f.layer) for f in report.findings][:2] == [
        ("saturated", "input of 0"),
        ("saturated", "0"),
    ]
    assert f"{shares['0']:.2%}" in str(report)


def test_a_time_is_the_median_after_a_warm_up(monkeypatch):
    clock, durations = [0.0], itertools.chain([9.0], itertools.cycle([1.0, 2.0, 2.0, 3.0, 70.0]))
    monkeypatch.setattr(timing, "time", type("Clock", (), {"perf_counter": lambda: clock[0]}))
    assert timing.median_seconds(lambda: clock.append(clock.pop() + next(durations))) == 2


def test_a_table_in_float_lowers_the_share():
    model = nn.Sequential(nn.EmbeddingBag(500, 16), nn.Linear(16, 8)).eval()
    q = qfuse.quantize(model, [torch.arange(24).view(4, 6)], recipe=qfuse.Recipe(keep_float=["0"]))
    assert q.report().int8_mac_share == pytest.approx(4 * 16 * 8 / (4 * 16 * 8 + 500 * 16))


def test_an_operator_of_unknown_cost_in_pytorch_lowers_the_share():
    model = Function(lambda m, x: torch.linalg.det(m.layer(x)), layer=nn.Linear(8, 8))
    q = qfuse.quantize(model, [noise(4, 8, 8)])
    assert q.report().int8_mac_share == pytest.approx(2048 / (2048 + 256))


def test_the_weights_count_the_same_once_they_are_packed(tmp_path):
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(6))).eval()
    qfuse.quantize(model, [noise(8, 256)]).save(tmp_path / "m.qf")
    q = qfuse.load(tmp_path / "m.qf")
    before = q.report().weight_bytes
    q(noise(8, 256))
    assert q.report().weight_bytes == before > 6 * 256 * 256
