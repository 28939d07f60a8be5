"""`torch.cond` and `while_loop`: quantized inside, then run, saved and loaded."""

import numpy as np
import pytest
import torch
from support.checks import Net, assert_close, batch_norm, fusions, layers, noise
from torch import nn

import qfuse
import qfuse.runtime
from qfuse import QfuseWarning

SMALL = noise(8, 4, 5, 5).abs() / 100
LARGE = -noise(8, 4, 5, 5, seed=1).abs() * 100


@pytest.fixture(scope="module")
def prepared():
    """A model with two branches, and its prepared module that has seen only the first."""

    def forward(m, x):
        def first(x):
            return (m.norm(m.a(x)) + x).relu()

        return m.last(torch.cond(x.sum() > 0, first, lambda x: m.b(x).relu(), (x,)))

    torch.manual_seed(0)
    convs = {name: nn.Conv2d(4, 4, 1, bias=False) for name in ("a", "b", "last")}
    model = Net(forward, norm=batch_norm(4), **convs)
    prepared = qfuse.prepare(model, SMALL, recipe=qfuse.Recipe(keep_float=["last"]))
    prepared(SMALL)
    with pytest.warns(QfuseWarning, match="never reached the branch at b") as caught:
        partly = qfuse.convert(prepared)
    assert len(caught) == 1
    return model, prepared, partly


def test_a_branch_that_calibration_never_took_stays_in_float(prepared):
    model, _, partly = prepared
    (step,) = [step for step in layers(partly) if step["name"] == "b"]
    assert (step["precision"], step["engine"]) == ("float", "native")
    assert "never reached" in step["reason"]
    assert "b" in [finding.layer for finding in partly.lint()]
    assert_close(model, partly, LARGE, least_db=100)


def test_each_branch_is_fused_and_has_its_own_ranges(prepared, tmp_path):
    model, observing, _ = prepared
    observing(LARGE)
    quantized = qfuse.convert(observing)
    assert {"conv2d+batch_norm+add+relu", "conv2d+relu"} <= set(fusions(quantized))
    assert [s["precision"] for s in layers(quantized) if s["name"] in ("a", "b")] == ["int8"] * 2
    quantized.save(tmp_path / "model.qf")
    loaded = qfuse.runtime.load(tmp_path / "model.qf")
    for x in (SMALL, LARGE[:3]):
        assert_close(model, quantized, x)
        assert torch.equal(quantized(x), quantized.reference(x))
        np.testing.assert_array_equal(loaded(x.numpy()), quantized(x).numpy())


def test_a_loop_runs_its_body_in_int8_and_counts_exactly(tmp_path):
    def forward(m, x, limit):
        def body(count, x):
            return count + 0.5, m.linear(x).tanh() + x

        return torch.while_loop(lambda count, x: count < limit, body, (limit * 0, x))

    torch.manual_seed(0)
    model, x = Net(forward, linear=nn.Linear(8, 8)), noise(32, 8)
    quantized = qfuse.quantize(model, [(x, torch.tensor(2.0))], inputs=tuple)
    assert quantized.report().to_dict()["int8_mac_share"] == 1
    quantized.save(tmp_path / "model.qf")
    loaded = qfuse.load(tmp_path / "model.qf")
    for limit in torch.tensor([0.0, 0.5, 2.0]):
        assert_close(model, loaded, x, limit)
        assert torch.equal(loaded(x, limit)[1], quantized.reference(x, limit)[1])
    assert loaded(x, torch.tensor(300.0))[0] == 300
