"""`find_fusions`."""

import pytest
import torch
from support.branching import Gated, images, seeded
from torch import nn

import qfuse


class Parts(nn.Module):
    """Defined in another order than any test runs them."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.relu = nn.ReLU()
        self.relu6 = nn.ReLU6(inplace=True)
        self.norm = nn.BatchNorm2d(3)
        self.norm1d = nn.BatchNorm1d(8)
        self.other = nn.Conv2d(3, 3, 1)
        self.conv = nn.Conv2d(3, 3, 1)
        self.fc = nn.Linear(8, 8)
        self.drop = nn.Dropout()
        self.pool = nn.MaxPool2d(2)

    def forward(self, x):
        return self.function(self, x)


def read_twice(m, x):
    h = m.norm(m.conv(x))
    return m.relu(h), h


def interleaved(m, x):
    first, second = m.conv(x), m.other(x)
    second = m.relu(second)
    return m.norm(first), second


def in_a_loop(m, x):
    while x.numel() > 6 and x.abs().sum() >= 0:
        x = m.pool(m.relu(m.conv(x)))
    return x


CASES = {
    "conv bn relu": (lambda m, x: m.relu(m.norm(m.conv(x))), [["conv", "norm", "relu"]]),
    "conv bn": (lambda m, x: m.norm(m.conv(x)), [["conv", "norm"]]),
    "conv relu6": (lambda m, x: m.relu6(m.conv(x)), [["conv", "relu6"]]),
    "linear relu": (lambda m, x: m.relu(m.fc(x)), [["fc", "relu"]]),
    "linear bn": (lambda m, x: m.norm1d(m.fc(x[:, 0, 0])), [["fc", "norm1d"]]),
    "bn relu": (lambda m, x: m.conv(m.relu(m.norm(x))), [["norm", "relu"]]),
    "bn along another axis": (lambda m, x: m.norm1d(m.fc(x[:, 0])), []),
    "through dropout": (lambda m, x: m.relu(m.drop(m.fc(x))), [["fc", "relu"]]),
    "a function has no name": (lambda m, x: m.norm(m.conv(x)).relu(), [["conv", "norm"]]),
    "an add ends it": (lambda m, x: m.relu(m.norm(m.conv(x)) + x), [["conv", "norm"]]),
    "not neighbours": (lambda m, x: (m.conv(x), m.relu(x)), []),
    "read twice": (read_twice, [["conv", "norm"]]),
    "execution order": (interleaved, [["conv", "norm"], ["other", "relu"]]),
    "called twice": (lambda m, x: m.relu(m.conv(m.relu(m.conv(x)))), [["conv", "relu"]]),
    "part of a longer one": (
        lambda m, x: m.relu(m.norm(m.conv(m.norm(m.conv(x))))),
        [["conv", "norm", "relu"]],
    ),
    "in a loop": (in_a_loop, [["conv", "relu"]]),
    "no layers": (lambda m, x: x + 1, []),
}


@pytest.mark.parametrize(("function", "expected"), CASES.values(), ids=CASES)
def test_chains(function, expected):
    assert qfuse.find_fusions(seeded(Parts, function), images(0)) == expected


def test_the_branch_that_the_example_takes():
    model, stem = seeded(Gated), ["stem", "norm", "relu"]
    assert qfuse.find_fusions(model, images(1)) == [stem]
    assert qfuse.find_fusions(model, (images(-1),)) == [stem, ["right", "relu"]]


def test_nested_names_of_a_model_in_training_mode():
    block = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.ReLU())
    model = nn.Sequential(block, nn.Sequential(nn.Flatten(), nn.Linear(256, 4), nn.ReLU()))
    assert qfuse.find_fusions(model, images(0)) == [["0.0", "0.1", "0.2"], ["1.1", "1.2"]]
    assert model.training
    assert not block[1].num_batches_tracked


def test_a_batch_norm_that_holds_its_activation():
    class NormAct(nn.BatchNorm2d):
        def forward(self, x):
            return self.act(super().forward(x))

    model = nn.Sequential(nn.Conv2d(3, 4, 1), NormAct(4))
    model[1].act = nn.ReLU()
    assert qfuse.find_fusions(model, images(0)) == [["0", "1", "1.act"]]


def test_an_exported_program():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.ReLU()).eval()
    program = torch.export.export(model, (images(0),))
    assert qfuse.find_fusions(program, images(0)) == [["0", "1", "2"]]


def test_an_example_that_does_not_fit():
    with pytest.raises(qfuse.QfuseError, match="fails on this input"):
        qfuse.find_fusions(seeded(Gated), torch.ones(2, 5))
