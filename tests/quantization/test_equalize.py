"""Any factors on the channels that are found leave the float result as it was."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from qfuse import ops, passes
from qfuse.frontends.torch import capture
from qfuse.passes.equalize import find_channels, rescale
from qfuse.recipe import Recipe
from qfuse.runtime.executor import Executor


class Net(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.a, self.b, self.c = (nn.Conv2d(4, 4, 3, padding=1) for _ in range(3))
        self.depthwise = nn.Conv2d(4, 8, 3, groups=4, bias=False)
        self.wide, self.up = nn.Conv2d(8, 4, 1), nn.ConvTranspose2d(4, 4, 2, 2, groups=2)
        self.rows, self.flat, self.six = nn.Linear(4, 4), nn.Linear(16, 3), nn.Linear(6, 6)

    def forward(self, x):
        return self.function(self, x)


def residual(activation):
    return lambda m, x: m.c(activation(m.b(y := m.a(x).relu()) + y))


def excite(m, x):
    y = F.silu(m.a(x))
    return m.c(m.b(y.mean((2, 3), keepdim=True)).sigmoid() * y)


# Each function, and the writers of each set of channels that can be rescaled in it.
CASES = {
    "relu": (lambda m, x: m.b(m.a(x).relu()), [["a"]]),
    "relu6": (lambda m, x: m.b(F.relu6(m.a(x) * 9)), [["a"]]),
    "silu": (lambda m, x: m.wide(F.hardswish(m.depthwise(F.silu(m.a(x))))), [["a"], ["depthwise"]]),
    "pools": (lambda m, x: m.up(F.avg_pool2d(F.max_pool2d(m.a(x), 2), 1)), [["a"]]),
    "resize": (lambda m, x: m.b(F.interpolate(m.up(x), scale_factor=2.0)), [["up"]]),
    "flatten": (lambda m, x: m.flat(F.adaptive_avg_pool2d(m.a(x), 2).flatten(1)), [["a"]]),
    "mean": (lambda m, x: m.rows(m.a(x).relu().mean((2, 3))), [["a"]]),
    "permute": (lambda m, x: m.rows(m.a(x).permute(0, 2, 3, 1)), [["a"]]),
    "reflect": (lambda m, x: m.b(F.pad(m.a(x), (1, 1, 1, 1), "reflect")), [["a"]]),
    "residual": (residual(torch.relu), [["a", "b"]]),
    "residual then silu": (residual(F.silu), [["b"]]),
    "input as residual": (lambda m, x: m.b((m.a(x) + x).relu()), [["a"]]),
    "squeeze and excite": (excite, [["a"]]),
    "returned": (lambda m, x: (y := m.a(x), m.b(y)), []),
    "squared": (lambda m, x: m.b((y := m.a(x)) * y), []),
    "another axis": (lambda m, x: m.six(m.a(x)), []),
    "shuffled": (lambda m, x: m.b(m.a(x).flip(1)), []),
    "padded with ones": (lambda m, x: m.b(F.pad(m.a(x), (1, 1, 1, 1), value=1)), []),
    "called twice": (lambda m, x: m.a(m.a(x).relu()), []),
    "softmax": (lambda m, x: m.b(m.a(x).softmax(1)), []),
}


@pytest.mark.parametrize("name", CASES)
def test_rescaling_keeps_the_float_result(name):
    function, writers = CASES[name]
    torch.manual_seed(0)
    model, x = Net(function).eval(), torch.randn(2, 4, 6, 6)
    graph = passes.fuse(capture(model, (x,)), Recipe())
    found = find_channels(graph)
    assert [[node.name for node in channels.writers] for channels in found] == writers

    random = np.random.default_rng(0)
    factors = {c: random.lognormal(0, 2, c.count).astype(np.float32) for c in found}
    rescaled = rescale(graph, factors, {})
    ops.verify(rescaled)
    expected = model(x)
    expected = expected[-1] if isinstance(expected, tuple) else expected
    actual = Executor(rescaled).run([x.numpy()])[-1]
    np.testing.assert_allclose(actual, expected.detach(), atol=1e-5)
