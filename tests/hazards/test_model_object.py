"""The model is more than its arithmetic: modes, dtypes, hooks, ties, state and files."""

import copy
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from support.checks import Net, assert_close, batch_norm, checked, is_all_int8, noise, quantize
from torch import nn
from torch.nn.utils import parametrizations, prune

import qfuse
from qfuse import QfuseWarning


def assert_state(model, state):
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_a_model_in_training_mode_is_quantized_as_in_evaluation_and_left_so():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), batch_norm(4), nn.Dropout(), nn.Identity()).train()
    model[3].eval()
    state, x = copy.deepcopy(model.state_dict()), noise(8, 3, 6, 6)
    with pytest.warns(QfuseWarning, match="training mode") as caught:
        quantized = quantize(model, x)
    assert len(caught) == 1
    assert [module.training for module in model.modules()] == [True] * 4 + [False]
    assert_state(model, state)
    assert_close(model.eval(), quantized, x)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_float_types(dtype, tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), batch_norm(4), nn.ReLU()).eval().to(dtype)
    x = noise(8, 3, 6, 6).to(dtype)
    quantized = checked(model, x)
    assert is_all_int8(quantized)
    assert model[0].weight.dtype == quantized.dtype == dtype
    quantized.save(tmp_path / "model.qf")
    assert torch.equal(qfuse.load(tmp_path / "model.qf")(x), quantized(x))


def test_hooks_are_part_of_the_model():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 4)).eval()
    model[0].register_forward_hook(lambda module, args, result: result.relu() * 3)
    model[1].register_forward_pre_hook(lambda module, args: (args[0].flip(1),))
    model.register_forward_hook(lambda module, args, result: -result)
    checked(model, noise(16, 8))
    assert [len(module._forward_hooks) for module in model.modules()] == [1, 1, 0]


def test_parametrised_and_pruned_weights_become_int8():
    model = nn.Sequential(
        parametrizations.weight_norm(nn.Linear(8, 8)),
        parametrizations.spectral_norm(nn.Linear(8, 8)),
        prune.l1_unstructured(nn.Linear(8, 8), "weight", 0.5),
    ).eval()
    state = copy.deepcopy(model.state_dict())
    assert is_all_int8(checked(model, noise(16, 8)))
    assert_state(model, state)


def test_tied_weights():
    model = Net(
        lambda m, ids: m.norm(m.head(m.embedding(ids).mean(1))),
        embedding=nn.Embedding(16, 8),
        head=nn.Linear(8, 16, bias=False),
        norm=batch_norm(16, nn.BatchNorm1d),
    )
    model.head.weight = model.embedding.weight
    checked(model, torch.arange(48).reshape(16, 3) % 16)
    assert model.head.weight is model.embedding.weight


def test_buffers_that_forward_updates_are_left_alone():
    def forward(m, x):
        m.calls += 1
        m.average.mul_(0.9).add_(x.mean(0))
        return m.linear(x)

    model = Net(forward, linear=nn.Linear(4, 4), calls=torch.zeros(()), average=torch.ones(4))
    state = copy.deepcopy(model.state_dict())
    quantized = quantize(model, noise(8, 4))
    assert_state(model, state)
    assert_close(model, quantized, noise(8, 4))


def test_parts_in_nested_graphs_are_quantized_too():
    def forward(m, x):
        with torch.no_grad():
            x = m.a(x).relu()
        with torch.autocast("cpu", enabled=False):
            x = m.b(x).relu()
        with torch.enable_grad():
            return torch.utils.checkpoint.checkpoint(m.c, x, use_reentrant=False)

    quantized = checked(Net(forward, **{name: nn.Linear(8, 8) for name in "abc"}), noise(16, 8))
    assert is_all_int8(quantized)
    assert quantized.report().to_dict()["int8_mac_share"] == 1


RELOAD = """
import sys
sys.modules["torch"] = None
import numpy as np, qfuse.runtime
np.save(sys.argv[3], qfuse.runtime.load(sys.argv[1])(np.load(sys.argv[2])))
"""


def test_another_process_gives_the_same_bits_from_a_file_without_float_weights(tmp_path):
    model = nn.Sequential(
        nn.Conv2d(3, 32, 3), batch_norm(32), nn.ReLU(), nn.Flatten(), nn.Linear(512, 256)
    ).eval()
    x = noise(8, 3, 6, 6)
    quantized = checked(model, x)
    paths = [tmp_path / name for name in ("model.qf", "x.npy", "y.npy")]
    quantized.save(paths[0])
    np.save(paths[1], x.numpy())
    subprocess.run([sys.executable, "-c", RELOAD, *paths], check=True)
    np.testing.assert_array_equal(np.load(paths[2]), quantized(x).numpy())
    floats = [array for array in load_file(paths[0]).values() if array.dtype.kind == "f"]
    assert max(array.size for array in floats) <= 256
