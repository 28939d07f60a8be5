"""Channels that are constant or unread leave the convolutions around them."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.checks import Net, checked, noise
from torch import nn

from qfuse import ops, passes
from qfuse.frontends.torch import capture

WIDE = 64


def network(forward):
    """Every third channel of `expand` is a constant, and every third a ReLU that barely moves."""
    torch.manual_seed(0)
    model = Net(
        forward,
        stem=nn.Conv2d(3, 8, 1),
        expand=nn.Conv2d(8, WIDE, 1),
        depthwise=nn.Conv2d(WIDE, WIDE, 3, padding=1, groups=WIDE),
        project=nn.Conv2d(WIDE, 8, 1, bias=False),
        padded=nn.Conv2d(WIDE, 8, 3, padding=1),
        pruned=nn.Conv2d(WIDE, 8, 3, padding=1),
    )
    with torch.no_grad():
        model.expand.weight[0::3], model.expand.bias[0::3] = 0, 0.7
        model.expand.weight[1::3] *= 1e-3
        model.expand.bias[1::3] = -0.5
        model.pruned.weight[:, 10:] = 0
    return model


def bounded(m, x):
    return m.expand(F.relu6(m.stem(x))).relu()


@pytest.mark.parametrize(
    ("forward", "kept"),
    [
        (lambda m, x: m.project(bounded(m, x)), 32),
        (lambda m, x: m.project(F.max_pool2d(bounded(m, x), 2)), 32),
        # A constant other than zero counts for less where a window meets padding.
        (lambda m, x: m.padded(bounded(m, x)), 48),
        (lambda m, x: m.project(m.depthwise(bounded(m, x))), 48),
        (lambda m, x: m.project(y := bounded(m, x)) + m.padded(y), 48),
        # Without a bound, some input opens the ReLU.
        (lambda m, x: m.project(m.expand(m.stem(x)).relu()), 48),
        (lambda m, x: m.project(F.silu(m.expand(F.relu6(m.stem(x))))), 48),
        (lambda m, x: m.pruned(bounded(m, x)), 16),
        (lambda m, x: m.project(y := bounded(m, x)) + y[:, :8], WIDE),
        (lambda m, x: bounded(m, x), WIDE),
    ],
)
def test_the_result_stays_for_inputs_of_any_size(forward, kept):
    model = network(forward)
    fused = passes.fuse(capture(model, (noise(2, 3, 6, 6),), {}))
    ops.verify(fused)
    (expand,) = (node for node in fused.walk() if node.name == "expand")
    assert expand.output.shape[1] == kept
    for size in (1, 1e5):
        x = size * noise(3, 3, 7, 7)
        expected = model(x).detach().numpy()
        (y,) = ops.Interpreter(fused).run([x.numpy()])
        np.testing.assert_allclose(y, expected, rtol=0, atol=1e-5 * abs(expected).max())


def test_a_narrowed_network_quantizes_and_its_report_says_so():
    model = network(lambda m, x: m.project(m.depthwise(bounded(m, x))))
    quantized = checked(model, noise(8, 3, 6, 6), least_db=28)
    assert "16 channels were constant" in str(quantized.report())
