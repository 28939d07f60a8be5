"""TorchScript gives the graph that the module gives, and keeps its control flow."""

import copy
import io
from typing import NamedTuple

import pytest
import torch
from support.capturing import assert_matches, captured, operators, randn, reloaded, run
from torch import nn
from torch.nn import functional as F

from qfuse import QfuseWarning
from qfuse.frontends.torch import capture

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
)
X = randn(3, 4).abs()


def through_file(script):
    buffer = io.BytesIO()
    torch.jit.save(script, buffer)
    buffer.seek(0)
    return torch.jit.load(buffer)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.relu = (
            nn.Conv2d(4, 4, 3, padding=1),
            nn.BatchNorm2d(4),
            nn.ReLU(True),
        )

    def forward(self, x):
        y = self.norm(self.conv(self.relu(x + 1)))
        y += x
        return self.relu(y)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), nn.Sequential(nn.MaxPool2d(2), nn.Dropout())])
        self.head = nn.Linear(4, 2)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        x = F.interpolate(x, scale_factor=2.0)
        x = x.view(x.size(0), x.size(1) // 2, 2, -1).transpose(1, 2).reshape(x.size(0), 4, -1)
        return self.head(x.mean(-1) * 0.5)


FORMS = {
    "script": lambda model, x: torch.jit.script(model),
    "trace": torch.jit.trace,
    "script file": lambda model, x: through_file(torch.jit.script(model)),
    "trace file": lambda model, x: through_file(torch.jit.trace(model, x)),
}


@pytest.fixture(scope="module")
def network():
    model, x = Network().eval(), randn(1, 4, 6, 6)
    return model, x, captured(model, x)


@pytest.mark.parametrize("convert", FORMS.values(), ids=FORMS)
def test_gives_the_same_graph_as_the_module(network, convert):
    model, x, expected = network
    graph = captured(convert(model, x), x)
    assert str(graph) == str(expected)
    assert_matches(graph, model, randn(3, 4, 8, 11))


def test_a_frozen_script_is_captured(network):
    model, x, _ = network
    assert "torch" not in operators(captured(torch.jit.freeze(torch.jit.script(model)), x))


def test_a_scripted_part_of_a_module_gives_the_same_graph(network):
    model, x, expected = network
    mixed = copy.deepcopy(model)
    script = mixed.blocks[0] = torch.jit.script(mixed.blocks[0]).train()
    with pytest.warns(QfuseWarning, match="training mode"):
        assert str(capture(mixed, (x,))) == str(expected)
    assert mixed.blocks[0] is script
    assert script.norm.training


@pytest.mark.parametrize("form", ["script", "trace"])
def test_training_mode_is_captured_as_evaluation(form):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
    script = (
        torch.jit.script(model)
        if form == "script"
        else torch.jit.trace(model, X, check_trace=False)
    )
    with pytest.warns(QfuseWarning) as caught:
        graph = capture(script, (X,))
    assert "training mode" in str(caught[0].message)
    assert script.training
    assert_matches(graph, model.eval(), X)


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 4)


class Branches(Layers):
    def forward(self, x):
        y, factor = self.a(x), 1
        if x.sum() > 0:
            y += self.b(y)
            factor = x.size(0)
        elif not bool(x.min() > -5):
            y.relu_()
        if float(x.mean()) > 3:
            return y * factor
        return y + 1


class Loops(Layers):
    def forward(self, x):
        y = self.a(x)
        while y.abs().sum() < 100:
            y = y * 2
        for i in range(x.size(0)):
            y += x[i]
        for _ in range(3):
            if y.mean() > 0:
                break
            y = self.b(y)
        return y


@pytest.mark.slow
@pytest.mark.parametrize(("model", "kind"), [(Branches, "if"), (Loops, "while")])
def test_control_flow_on_data_stays(model, kind):
    torch.manual_seed(0)
    model = model().eval()
    graph = reloaded(captured(through_file(torch.jit.script(model)), X))
    assert kind in operators(graph)
    assert "torch" not in operators(graph)
    for x in (X * 9, -X, -X * 9, X[:1], randn(6, 4), -X[:2]):
        assert_matches(graph, model, x)


class Answer(NamedTuple):
    scores: torch.Tensor
    rows: int


class Python(Layers):
    def forward(self, x, extra: torch.Tensor | None = None, names: str = "ab"):
        assert (x == x).all(), "NaN"
        parts: dict[str, torch.Tensor] = {}
        with torch.no_grad():
            for name in names:
                parts[name] = self.a(x) if name == "a" else self.b(x).to(torch.float64)
        rows = [part.float() for part in parts.values()]
        if extra is not None:
            rows.append(extra)
        return Answer(torch.stack(rows[::-1]).to(x.dtype), x.size(0))


def test_containers_options_and_assertions():
    model = Python().eval()
    with pytest.warns(QfuseWarning, match="asserts something"):
        graph = capture(through_file(torch.jit.script(model)), (X,))
    x = randn(5, 4)
    answer = run(graph, x)
    assert answer.rows == 5
    torch.testing.assert_close(answer.scores, model(x).scores)
