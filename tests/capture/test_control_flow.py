"""`torch.cond` and `while_loop` become nested blocks, also through an exported program."""

import io

import pytest
import torch
from support.capturing import assert_matches, captured, operators, randn, reloaded, run, sources
from torch import nn
from torch.export import Dim

from qfuse import QfuseError, QfuseWarning
from qfuse.frontends.torch import capture

X = randn(3, 4).abs()


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        y = torch.cond(x.sum() > 0, self.up, lambda x: self.down(x).relu(), (x,))
        start = torch.tensor(0), y
        return torch.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, self.up(y) + x), start)[1]


class Resizing(nn.Module):
    def forward(self, x):
        y = torch.cond(x.shape[0] > 4, torch.sigmoid, torch.tanh, (x,))
        return torch.cond(x.sum() > 0, lambda y: y[:, :2] * 2, lambda y: y + 1, (y,)).flatten()


def through_file(program):
    buffer = io.BytesIO()
    torch.export.save(program, buffer)
    buffer.seek(0)
    return torch.export.load(buffer)


@pytest.mark.slow
def test_branches_and_loops_are_blocks_with_their_modules_names():
    model = nn.Sequential(Branching()).eval()
    graph = reloaded(captured(model, X))
    assert set(operators(graph)) & {"if", "while", "torch"} == {"if", "while"}
    assert [module for op, module in sources(graph) if op == "linear"] == ["0.up", "0.down", "0.up"]
    for x in (-X, X[:1], randn(7, 4)):
        assert_matches(graph, model, x)
    program = through_file(torch.export.export(model, (X,), dynamic_shapes=[{0: Dim("n")}]))
    assert str(captured(program, X)) == str(graph)


@pytest.mark.slow
def test_branches_may_differ_in_size_or_depend_on_one():
    model = Resizing().eval()
    graph = captured(model, X)
    for x in (-X, X.repeat(2, 1), -X.repeat(2, 1)):
        assert_matches(graph, model, x)


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())

    def forward(self, x, mask):
        return {"y": self.net(x) * mask + (1 if x.shape[0] % 2 else 0)}


def test_a_program_keeps_its_arguments_and_its_guards_through_a_file():
    model, shapes = Masked().eval(), {"x": {0: Dim.AUTO}, "mask": {0: Dim.AUTO}}
    program = through_file(torch.export.export(model, (X,), {"mask": X + 1}, dynamic_shapes=shapes))
    graph = captured(program, X, mask=X + 1)
    assert_matches(graph, model, randn(5, 4), randn(5, 4, seed=1))
    with pytest.raises(QfuseError, match="break a condition"):
        run(graph, randn(4, 4), randn(4, 4))


def test_a_program_with_fixed_sizes_takes_no_others():
    program = torch.export.export(Masked().eval(), (X, X + 1))
    with pytest.raises(QfuseError, match=r"takes \[3, 4\]"):
        run(captured(program, X, X), X[:1], X[:1])
    with pytest.raises(QfuseError, match=r"exported for x of shape \[3, 4\]"):
        capture(program, (X[:2], X[:2]))


def test_a_program_exported_in_training_mode_is_captured_as_in_evaluation():
    model = Masked()
    program = torch.export.export(model, (X, X + 1))
    with pytest.warns(QfuseWarning) as caught:
        graph = capture(program, (X, X))
    assert "training mode" in str(caught[0].message)
    assert model.net[1].num_batches_tracked == 0
    assert_matches(graph, model.eval(), X, X)


class Switch(nn.Module):
    def __init__(self):
        super().__init__()
        self.bright, self.dark = nn.Conv2d(3, 4, 3), nn.Conv2d(3, 4, 3)

    def forward(self, x):
        return torch.cond(x.mean() > 0, self.bright, self.dark, (x,))


def test_a_model_that_has_run_at_another_size_is_captured():
    model = Switch().eval()
    with torch.no_grad():
        model(randn(2, 3, 8, 8))
    graph = capture(model, (randn(3, 3, 12, 10),))
    assert "if" in [node.op for node in graph.walk()]
