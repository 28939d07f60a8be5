"""Channel shuffles fold into the convolutions around them."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.checks import Net, checked, noise
from torch import nn

from qfuse import ops, passes
from qfuse.frontends.torch import capture


def shuffle(x, groups=2):
    return x.unflatten(1, (groups, -1)).transpose(1, 2).flatten(1, 2)


def stage(m, x):
    x = m.stem(x).relu()
    for branch in m.branches:
        kept, changed = x.chunk(2, 1)
        x = shuffle(torch.cat([kept, branch(changed).relu()], 1))
    return x


def network(ending):
    torch.manual_seed(0)
    return Net(
        lambda m, x: ending(m, stage(m, x)),
        stem=nn.Conv2d(3, 16, 1),
        branches=nn.ModuleList(nn.Conv2d(8, 8, 3, padding=1) for _ in range(3)),
        depthwise=nn.Conv2d(16, 16, 3, groups=16),
        grouped=nn.Conv2d(16, 4, 1, groups=2),
        head=nn.Conv2d(16, 4, 1),
    )


@pytest.mark.parametrize(
    ("ending", "folds"),
    [
        (lambda m, x: m.head(x), True),
        (lambda m, x: m.head(m.depthwise(x).relu()), True),
        (lambda m, x: m.head(F.max_pool2d(x, 2)).sum() + m.head(x), True),
        (lambda m, x: m.head(shuffle(x, 4).flip(1)), True),
        (lambda m, x: m.grouped(x), False),
        (lambda m, x: x, False),
        (lambda m, x: m.head(x) + x[:, :4], False),
        (lambda m, x: m.head(x.transpose(2, 3)), False),
    ],
)
def test_the_result_stays_and_no_shuffle_does(ending, folds):
    model = network(ending)
    fused = passes.fuse(capture(model, (noise(2, 3, 6, 6),), {}))
    ops.verify(fused)
    x = noise(3, 3, 7, 7)
    (y,) = ops.Interpreter(fused).run([x.numpy()])
    np.testing.assert_allclose(y, model(x).detach(), rtol=1e-4, atol=1e-5)
    assert any(node.op == "permute" for node in fused.walk()) != folds


def test_a_shuffled_network_quantizes():
    checked(network(lambda m, x: m.head(x)), noise(8, 3, 6, 6), least_db=28)
