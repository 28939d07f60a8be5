"""An input far outside what calibration saw is warned of, once; an ordinary one never."""

import pytest
import torch
from support.capturing import Function
from support.checks import noise
from torch import nn
from torch.nn import functional as F

import qfuse

pytestmark = pytest.mark.filterwarnings("error:The input:qfuse.errors.QfuseWarning")


def pixels(seed):
    return torch.rand(4, 3, 8, 8, generator=torch.Generator().manual_seed(seed))


def one_graph(m, x):
    return m.conv(x)


def python_runs(m, x):
    return m.conv(x if x.sum() > 0 else -x)


@pytest.mark.filterwarnings("ignore:Part of this model")
@pytest.mark.parametrize("forward", [one_graph, python_runs])
def test_pixels_of_the_wrong_scale_warn_once_also_after_loading(forward, tmp_path):
    model = Function(forward, conv=nn.Conv2d(3, 4, 3))
    q = qfuse.quantize(model, [pixels(seed) for seed in range(4)])
    q.save(tmp_path / "m.qf")
    callers = [q, qfuse.load(tmp_path / "m.qf", model=model)]
    if forward is one_graph:
        callers.append(qfuse.runtime.load(tmp_path / "m.qf"))
    for call in callers:
        call(pixels(9) * 1.5)
        with pytest.warns(qfuse.QfuseWarning, match="to 255, far outside the range of .* to 1 "):
            call(pixels(9).numpy().round() * 255)
        call(pixels(9) * 255)


@pytest.mark.parametrize("spread", [lambda x: x, torch.exp, lambda x: x * 0.1 + 1000])
def test_unseen_data_of_the_same_kind_is_ordinary(spread):
    q = qfuse.quantize(nn.Linear(16, 8).eval(), [spread(noise(256, 16))])
    for seed in range(1, 20):
        q(spread(noise(64, 16, seed=seed)))
    q(torch.empty(0, 16))


@pytest.mark.parametrize("hidden", [-1e4, -1e9, -torch.inf])
def test_a_mask_that_calibration_saw_empty_is_ordinary(hidden):
    def forward(m, x, bias):
        return F.scaled_dot_product_attention(m.project(x), x, x, bias)

    x, bias = noise(2, 8, 8), torch.zeros(2, 8, 8)
    q = qfuse.quantize(Function(forward, project=nn.Linear(8, 8)), [(x, bias)])
    q(x, bias.index_fill(2, torch.tensor(7), hidden))


def test_pixels_of_0_to_1_for_0_to_255_warn_and_a_black_frame_does_not():
    q = qfuse.quantize(nn.Conv2d(3, 4, 3).eval(), [pixels(seed) * 255 for seed in range(4)])
    q(pixels(9) * 40)
    q(pixels(9) * 0)
    with pytest.warns(qfuse.QfuseWarning, match="a tiny part of the range of .* to 255 "):
        q(pixels(9))


@pytest.mark.parametrize(
    ("layer", "shape", "axis"),
    [
        (nn.Linear(4, 8), (64, 4), 1),
        (nn.Linear(4, 8), (8, 9, 4), 2),
        (nn.Conv1d(4, 8, 3), (8, 4, 9), 1),
    ],
)
def test_one_small_channel_in_another_unit_warns(layer, shape, axis, tmp_path):
    def table(units, seed):
        return (noise(*shape, seed=seed).swapaxes(axis, -1) * torch.tensor(units)).swapaxes(
            axis, -1
        )

    qfuse.quantize(layer.eval(), [table([1e4, 1, 0.01, 50], 0)]).save(tmp_path / "m.qf")
    q = qfuse.load(tmp_path / "m.qf")
    q(table([1e4, 2, 0.02, 50], 1))
    with pytest.warns(qfuse.QfuseWarning, match=f"at index 2 of axis {axis} runs from"):
        q(table([1e4, 1, 10, 50], 2))


def test_a_channel_that_calibration_seldom_saw_active_is_ordinary():
    x = noise(128, 8)
    sparse = x.index_fill(1, torch.tensor([0, 1]), -0.5)
    sparse[5, 1] = -0.49
    qfuse.quantize(nn.Linear(8, 4).eval(), [sparse])(x)


def test_a_sequence_with_less_padding_than_in_calibration_gets_no_warning():
    def padded(length, seed):
        fading = noise(64, 20, 8, seed=seed) * torch.linspace(1, 0.1, 20)[:, None]
        return fading.index_fill(1, torch.arange(length, 20), 0)

    q = qfuse.quantize(nn.Linear(8, 8).eval(), [padded(18, 0)])
    q(padded(19, 1))


@pytest.mark.parametrize(
    ("unit", "constant", "harmless", "harmful"),
    [(1, 0, 2, 8), (1000, 0, 1, 8), (1000, 0, -0.02, -1), (1000, 30, 30.00001, 40)],
)
def test_a_column_that_was_constant_warns_when_it_varies(
    unit, constant, harmless, harmful, tmp_path
):
    def table(first, seed):
        return (noise(64, 4, seed=seed) * torch.tensor([1, 1, 1, unit])).index_fill(
            1, torch.tensor(0), first
        )

    qfuse.quantize(nn.Linear(4, 8).eval(), [table(constant, 0)]).save(tmp_path / "m.qf")
    q = qfuse.load(tmp_path / "m.qf")
    q(table(harmless, 1))
    with pytest.warns(qfuse.QfuseWarning, match=f"at index 0 .* saw nothing but {constant},"):
        q(table(harmful, 2))
