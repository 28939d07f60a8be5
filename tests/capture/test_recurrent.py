import types

import pytest
import torch
from support.capturing import Function, assert_matches, captured, operators, randn, reloaded, run
from torch import nn
from torch.nn.utils import rnn

from qfuse import QfuseError
from qfuse.frontends.torch.export.comparing import float_result

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections", "ignore:`torch.jit")

LAYERS = {
    "lstm": lambda **options: nn.LSTM(5, 6, **options),
    "projected": lambda **options: nn.LSTM(5, 6, proj_size=3, **options),
    "gru": lambda **options: nn.GRU(5, 6, **options),
    "tanh": lambda **options: nn.RNN(5, 6, **options),
    "relu": lambda **options: nn.RNN(5, 6, nonlinearity="relu", **options),
}


def is_native(graph):
    return "torch" not in operators(graph)


@pytest.mark.parametrize("kind", LAYERS)
def test_layers_take_any_batch_and_length(kind):
    options = {"num_layers": 2, "bidirectional": True, "batch_first": True, "dropout": 0.5}
    layer = LAYERS[kind](bias=kind != "projected", **options).eval()
    graph = reloaded(captured(layer, randn(2, 4, 5)))
    assert is_native(graph)
    for shape in [(3, 7, 5), (1, 1, 5)]:
        assert_matches(graph, layer, randn(*shape))


def test_a_given_state_must_fit_the_batch():
    layer = LAYERS["projected"](num_layers=2).eval()
    graph = captured(layer, randn(4, 3, 5), (randn(2, 3, 3), randn(2, 3, 6)))
    assert is_native(graph)
    with pytest.raises(QfuseError):
        run(graph, randn(4, 2, 5), (randn(2, 3, 3), randn(2, 3, 6)))


def test_a_scripted_layer_without_a_batch_axis():
    layer = LAYERS["gru"]().eval()
    model = torch.jit.trace(layer, (randn(4, 5), randn(1, 6)))
    graph = captured(model, randn(4, 5), randn(1, 6))
    assert is_native(graph)
    assert_matches(graph, layer, randn(9, 5), randn(1, 6))


def test_cells():
    def step(m, x, h, c):
        return m.lstm(x, (h, c)), m.gru(x, h), m.tanh(x[0]), m.relu(x, h)

    cells = {"lstm": nn.LSTMCell(5, 6), "gru": nn.GRUCell(5, 6), "tanh": nn.RNNCell(5, 6)}
    model = Function(step, relu=nn.RNNCell(5, 6, False, "relu"), **cells)
    graph = captured(model, randn(3, 5), randn(3, 6), randn(3, 6, seed=1))
    assert is_native(graph)
    assert {"lstm", "gru", "rnn"} <= set(operators(graph))


def packing(kind, enforce_sorted, whole=False):
    def body(m, x, lengths):
        packed = rnn.pack_padded_sequence(x, lengths.cpu(), True, enforce_sorted)
        y, states = m.layer(packed)
        return rnn.pad_packed_sequence(y, True, -2.0, x.size(1) if whole else None), states, y.data

    return Function(body, layer=LAYERS[kind](num_layers=2, bidirectional=True))


@pytest.mark.parametrize(("kind", "whole"), [("projected", False), ("gru", True)])
def test_packed_sequences_are_one_graph(kind, whole):
    model = packing(kind, enforce_sorted=False, whole=whole)
    graph = captured(model, randn(3, 7, 5), torch.tensor([2, 6, 4]))
    assert is_native(graph)
    for lengths in ([1, 9, 3, 9], [1, 1], [4]):
        assert_matches(graph, model, randn(len(lengths), 9, 5), torch.tensor(lengths))


def test_lengths_that_pytorch_refuses_are_refused():
    graph = captured(packing("tanh", enforce_sorted=True), randn(3, 7, 5), torch.tensor([6, 4, 2]))
    for lengths in ([4, 6, 2], [6, 4, 0], [8, 4, 2]):
        with pytest.raises(QfuseError, match="out of range"):
            run(graph, randn(3, 7, 5), torch.tensor(lengths))


@pytest.mark.parametrize(("steps", "batch", "fits"), [(3, 2, True), (2, 2, False), (3, 3, False)])
def test_a_trial_is_refused_if_its_lengths_do_not_fit(steps, batch, fits):
    """PyTorch's packing would read past the tensor's end, or leave a sequence out."""

    def run(tensors, calls):
        return nn.utils.rnn.pack_padded_sequence(*tensors)

    tensors = [torch.ones(steps, batch, 4), torch.tensor([3, 1])]
    assert (float_result(types.SimpleNamespace(run=run), tensors) is not None) == fits
