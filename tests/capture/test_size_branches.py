"""A model whose Python branches on a size takes every size that the float model does."""

import itertools

import pytest
import torch
from support.capturing import Function, assert_matches, captured, operators, randn, reloaded, run
from support.snr import snr_db
from torch import nn
from torch.nn import functional as F

import qfuse
from qfuse import QfuseError


def padded(x, like):
    dy, dx = like.shape[2] - x.shape[2], like.shape[3] - x.shape[3]
    return F.pad(x, (dx // 2, dx - dx // 2, dy // 2, dy - dy // 2))


def resized(x, like):
    return F.interpolate(x, like.shape[2:], mode="bilinear")


class UNet(nn.Module):
    def __init__(self, fit, depth):
        super().__init__()
        self.fit = fit
        self.down = nn.ModuleList(nn.Conv2d(4, 4, 3, padding=1) for _ in range(depth))
        self.up = nn.ModuleList(nn.ConvTranspose2d(4, 4, 2, 2) for _ in range(depth))
        self.join = nn.ModuleList(nn.Conv2d(8, 4, 1) for _ in range(depth))
        self.eval()

    def forward(self, x):
        skips = []
        for down in self.down:
            skips.append(down(x).relu())
            x = F.max_pool2d(skips[-1], 2)
        for up, join, skip in zip(self.up, self.join, reversed(skips), strict=True):
            x = up(x)
            if x.shape != skip.shape:
                x = self.fit(x, skip)
            x = join(torch.cat([skip, x], 1))
        return x


@pytest.mark.parametrize(
    ("fit", "depth", "size"),
    [(padded, 2, 16), pytest.param(resized, 3, 39, marks=pytest.mark.slow)],
)
def test_a_u_net_takes_any_size_in_int8_from_its_file(fit, depth, size, tmp_path):
    model = UNet(fit, depth)
    q = qfuse.quantize(model, [randn(2, 4, size, size, seed=seed) for seed in range(4)])
    q.save(tmp_path / "m.qf")
    loaded = qfuse.runtime.load(tmp_path / "m.qf")
    assert "if" not in operators(q.graph)
    assert q.report().int8_mac_share == 1
    for height, width in [(16, 24), (17, 24), (24, 21), (26, 28), (31, 30)]:
        x = randn(1, 4, height, width, seed=9)
        assert snr_db(model(x), torch.from_numpy(loaded(x.numpy()))) > 25


def pad_to_multiple(m, x):
    length = x.shape[2]
    if length % 4:
        x = F.pad(x, (0, 4 - length % 4), mode="replicate")
    return m.up(m.conv(x)[..., ::4])[..., :length]


def pad_one_if_odd(m, x):
    if x.shape[2] % 2 == 1:
        x = F.pad(x, (1, 0))
    return m.conv(x).unflatten(2, (-1, 2)).sum(3)


def crop_if_long(m, x):
    if x.shape[2] > 300:
        x = x[..., -300:]
    return m.conv(x)


def pool_if_long(m, x):
    if x.shape[2] > 20:
        x = F.avg_pool1d(x, 2)
    return m.conv(x).relu().mean(2)


def three_ways(m, x):
    y = m.conv(x)
    return y * 2 if x.shape[2] < 8 else y.tanh() if x.shape[2] < 40 else m.up(y)


@pytest.mark.parametrize(
    ("forward", "branches"),
    [
        (pad_to_multiple, 0),
        (pad_one_if_odd, 0),
        (crop_if_long, 0),
        (pool_if_long, 1),
        (three_ways, 2),
    ],
)
def test_both_sides_are_captured_and_share_their_layers(forward, branches):
    model = Function(forward, conv=nn.Conv1d(2, 2, 1), up=nn.ConvTranspose1d(2, 2, 4, 4))
    graph = reloaded(captured(model, randn(2, 2, 16)))
    assert operators(graph).count("if") == branches
    assert sum(node.module == "conv" for node in graph.walk()) == 1
    for batch, length in itertools.product([1, 3], [2, 7, 8, 20, 21, 39, 40, 300, 301]):
        assert_matches(graph, model, randn(batch, 2, length))


def test_paddings_of_several_axes_and_levels_combine():
    def forward(m, x):
        for _ in range(2):
            if x.shape[2] % 2:
                x = F.pad(x, (0, 0, 0, 1))
            if x.shape[3] % 2:
                x = F.pad(x, (0, 1))
            x = F.avg_pool2d(m.conv(x), 2)
        return x

    model = Function(forward, conv=nn.Conv2d(2, 2, 1))
    graph = captured(model, randn(2, 2, 16, 16))
    for height, width in itertools.product(range(8, 12), range(12, 16)):
        assert_matches(graph, model, randn(1, 2, height, width))


def test_a_size_that_the_model_refuses_stays_refused():
    def forward(x):
        if x.shape[1] % 3:
            raise ValueError("not a multiple of three")
        return x + 1 if x.shape[0] > 4 else x

    graph = captured(Function(forward), randn(2, 6))
    assert_matches(graph, Function(forward), randn(5, 9))
    with pytest.raises(QfuseError, match=r"mod\(.*, 3\) == 0"):
        run(graph, randn(5, 7))


def test_sides_that_give_different_things_keep_the_guard():
    graph = captured(Function(lambda x: (x, x + 1) if x.shape[0] > 4 else x * 2), randn(2, 3))
    with pytest.raises(QfuseError, match="batch <= 4"):
        run(graph, randn(5, 3))
