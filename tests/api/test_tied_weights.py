"""A weight that several layers read is held once, and counted once, before and after a call."""

import pickle

import numpy as np
import pytest
import torch
from support.checks import noise
from torch import nn

import qfuse
from qfuse.export.onnx import model as onnx_model
from qfuse.ir.constants import distinct_constants

USES = 4
RECIPE = qfuse.Recipe(
    activation_bits=8, per_token=False, equalize=False, error_feedback=False, smooth=False
)
LAYERS = {
    "linear": (lambda: nn.Linear(96, 96), (8, 96)),
    "pointwise": (lambda: nn.Conv2d(96, 96, 1), (1, 96, 4, 4)),
    "winograd": (lambda: nn.Conv2d(64, 64, 3, padding=1), (1, 64, 24, 24)),
}


def repeated(name):
    torch.manual_seed(0)
    make, shape = LAYERS[name]
    x = noise(*shape)
    return qfuse.quantize(nn.Sequential(*[make(), nn.Tanh()] * USES).eval(), [x], recipe=RECIPE), x


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_that_runs_several_times_is_packed_once(name):
    q, x = repeated(name)
    before = q.report().weight_bytes, q.state_dict()["_extra_state"]
    assert torch.equal(q(x), q.reference(x))
    cache = q._model.executor.target.cache.values()
    packed = [entry.weights.array() for entry in cache if hasattr(entry, "weights")]
    assert len(packed) == USES
    assert all(np.shares_memory(packed[0], other) for other in packed)
    assert q.report().weight_bytes == before[0]
    assert torch.equal(q.state_dict()["_extra_state"], before[1])


def test_weights_that_differ_in_one_place_are_not_shared():
    torch.manual_seed(0)
    first, second, x = nn.Linear(96, 96), nn.Linear(96, 96), noise(8, 96)
    second.load_state_dict(first.state_dict())
    second.weight.data[50, 7] = 3
    model = nn.Sequential(first, nn.Tanh(), second).eval()
    with pytest.warns(qfuse.QfuseWarning):
        floats = qfuse.quantize(model, [x], recipe=qfuse.Recipe(keep_float=["*"]))
    torch.testing.assert_close(floats(x), model(x))


@pytest.mark.parametrize("slack", [0, -1])
def test_the_limit_of_an_onnx_file_is_the_same_after_a_call(slack, monkeypatch, tmp_path):
    q, x = repeated("linear")
    size = sum(array.nbytes for _, array in distinct_constants([q.graph]))
    assert 96 * 96 < size < 2 * 96 * 96
    q(x)
    monkeypatch.setattr(onnx_model, "LARGEST_FILE", size + slack)
    if slack:
        with pytest.raises(qfuse.QfuseError, match="at most 2 GB"):
            q.export_onnx(tmp_path / "m.onnx")
    else:
        q.export_onnx(tmp_path / "m.onnx")


def test_a_graph_can_be_pickled_after_a_call():
    q, x = repeated("linear")
    before = [array for _, array in distinct_constants([q.graph])]
    q(x)
    after = [array for _, array in distinct_constants([pickle.loads(pickle.dumps(q.graph))])]
    np.testing.assert_equal(after, before)
