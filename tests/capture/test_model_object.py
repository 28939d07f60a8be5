"""Models as people hold them: any mode, dtype, hooks and containers, and never changed."""

import collections
import copy
import dataclasses
import pickle
import threading

import numpy as np
import pytest
import torch
from support.capturing import Function, assert_matches, captured, operators, randn, run, sources
from torch import nn
from torch.nn.utils import parametrizations, prune

from qfuse import QfuseError, QfuseWarning
from qfuse.frontends.torch import NotExportable, capture
from qfuse.runtime import Model

X = randn(3, 4)


def small():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(True), nn.Dropout())


def test_training_mode_is_captured_as_evaluation_and_kept():
    model = small()
    model[2].eval()
    before, tensors = copy.deepcopy(model), [*model.parameters(), *model.buffers()]
    with pytest.warns(QfuseWarning, match="training mode") as caught:
        graph = capture(model, (X,))
    assert len(caught) == 1
    assert [module.training for module in model] == [True, True, False, True]
    assert all(
        a is b for a, b in zip(tensors, [*model.parameters(), *model.buffers()], strict=True)
    )
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert_matches(graph, before.eval(), X)


def test_later_training_does_not_reach_the_graph():
    model = small().eval()
    graph, before = captured(model, X), copy.deepcopy(model)
    for weight in model.parameters():
        weight.data.add_(1)
    assert_matches(graph, before, X)


def test_a_tensor_in_a_closure_is_copied_too():
    offset = torch.ones(4)
    graph = captured(Function(lambda x: x + offset), X)
    offset.zero_()
    torch.testing.assert_close(run(graph, X), X + 1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_float_types_become_float32(dtype):
    mask = torch.tensor([0, 0, 0, torch.finfo(dtype).min], dtype=dtype)
    model = Function(lambda m, x: (m.net(x) + mask).softmax(-1).erfc(), net=small()).to(dtype)
    graph = capture(model, (X[:1].to(dtype),))
    assert graph.signature.float_type == str(dtype).removeprefix("torch.")
    assert model.net[0].weight.dtype == dtype
    torch.testing.assert_close(run(graph, X), model(X.to(dtype)).float(), rtol=0, atol=0.02)


def test_hooks_are_part_of_the_model():
    model = small().eval()
    model[0].register_forward_hook(lambda module, args, y: y * 2)
    model.register_forward_pre_hook(lambda module, args: args[0] - 1)
    assert operators(captured(model, X)) == ["add", "linear", "mul", "batch_norm", "clamp"]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "wrap",
    [
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        parametrizations.orthogonal,
        nn.utils.weight_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    ],
)
def test_a_parametrised_weight_is_folded(wrap):
    assert operators(captured(wrap(nn.Linear(4, 4)).eval(), X)) == ["linear"]


def test_tied_weights_stay_one_constant_and_shared_modules_keep_their_names():
    model = Function(lambda m, x: m.a(m.b(m.a(x))), a=nn.Linear(4, 4), b=nn.Linear(4, 4))
    model.b.weight = model.a.weight
    graph = captured(model, X)
    assert len({node.inputs[1] for node in graph.walk()}) == 1
    assert sources(graph) == [("linear", "a"), ("linear", "b"), ("linear", "a")]


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))
        self.lock, self.seen = threading.Lock(), []

    def forward(self, x):
        self.calls += 1
        self.seen.append(x.shape)
        self.last = x
        return x * self.calls


def test_state_that_forward_updates_is_left_as_it_was():
    model = Counting().eval()
    graph = capture(model, (X[:1],))
    assert (model.calls, model.seen, hasattr(model, "last")) == (0, [], False)
    stream = Model(graph)
    np.testing.assert_allclose([stream(X.numpy()), stream(X.numpy())], [X, 2 * X])


def test_a_buffer_that_forward_replaces_starts_from_its_present_value():
    def forward(model, x):
        model.norm.running_mean = model.norm.running_mean + 1
        return x + model.norm.running_mean

    stream = Model(capture(Function(forward, norm=nn.BatchNorm1d(4)), (X,)))
    np.testing.assert_allclose([stream(X.numpy()), stream(X.numpy())], [X + 1, X + 2])


def test_an_in_place_operator_without_a_result_is_not_lost():
    def forward(x):
        y = x * 2
        torch._foreach_add_([y], 1)
        return y

    captured(Function(forward), X)


def test_a_graph_that_misses_part_of_the_model_is_warned_of():

    with pytest.warns(QfuseWarning, match="does not give the float model's result"):
        capture(Function(lambda x: x * (1 + torch.compiler.is_exporting())), (X,))


def test_digits_that_float32_lacks_are_named_as_the_cause():
    with pytest.warns(QfuseWarning, match="rounds float64 inputs to float32"):
        capture(Function(lambda x: x - 1.7e9), (X.double() + 1.7e9,))


class PaddedEncoder(nn.Module):
    def __init__(self, nested):
        super().__init__()
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1, enable_nested_tensor=nested)

    def forward(self, x, padding):
        return self.encoder(x, src_key_padding_mask=padding)


def test_the_encoders_zeros_at_padded_positions_are_named_with_a_remedy_that_works():
    inputs = randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [3]])
    with pytest.warns(QfuseWarning, match="enable_nested_tensor=False"):
        capture(PaddedEncoder(nested=True).eval(), inputs)
    captured(PaddedEncoder(nested=False).eval(), *inputs)


def test_a_model_that_changes_its_argument_warns_once():
    x = X[:1].clone()
    with pytest.warns(QfuseWarning, match="changes its arguments") as caught:
        graph = capture(Function(lambda x: x.add_(1).relu()), (x,))
    assert len(caught) == 1
    assert torch.equal(x, X[:1])
    torch.testing.assert_close(run(graph, X), (X + 1).relu())


@pytest.mark.parametrize(
    "context", [torch.no_grad, torch.enable_grad, lambda: torch.autocast("cpu", torch.bfloat16)]
)
def test_gradient_and_autocast_regions_are_inlined(context):
    def forward(model, x):
        with context():
            y = model.layer(x)
        return y.relu_()

    model = Function(forward, layer=nn.Linear(4, 4))
    graph = capture(model, (X[:1],))
    assert operators(graph) == ["linear", "clamp"]
    torch.testing.assert_close(run(graph, X), model.layer(X).relu())


def test_inference_mode_and_torch_compile_are_no_obstacle():
    with torch.inference_mode():
        model = small().eval()
        graph = capture(torch.compile(model), (X.clone(),))
    assert sources(graph) == [("linear", "0"), ("batch_norm", "1"), ("relu", "2")]


Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Result:
    scores: torch.Tensor
    extras: dict


class Structured(nn.Module):
    def forward(self, pair, named, factor=2, mask=None, *, flip=False):
        y = (pair.first + named["b"][0]) * factor
        return Result(y, {"pair": Pair(y.relu(), None), "rows": y.shape[0], "tag": "done"})


def test_containers_and_defaults_keep_their_form():
    model, args = Structured().eval(), (Pair(X, None), {"b": [X + 1]})
    graph = capture(model, args, {"factor": 3})
    assert [param.name for param in graph.body.params] == ["pair_first", "named_b_0"]
    graph.signature = pickle.loads(pickle.dumps(graph.signature))
    result = run(graph, *args, 3, None)
    assert type(result) is Result
    assert type(result.extras["pair"]) is Pair
    assert (result.extras["rows"], result.extras["tag"]) == (3, "done")
    torch.testing.assert_close(result.scores, (X + X + 1) * 3)
    with pytest.raises(QfuseError, match="'flip' was fixed"):
        run(graph, *args, 3, flip=True)


def test_a_result_that_no_graph_can_hold_becomes_none_with_a_warning():
    with pytest.warns(QfuseWarning, match="gives None there"):
        graph = capture(Function(lambda x: (x + 1, object())), (X,))
    assert run(graph, X)[1] is None


@pytest.mark.parametrize(
    ("model", "args", "message"),
    [
        (nn.Linear(5, 2), (X,), r"float model fails on a batch of float32\[3, 4\]"),
        (nn.Linear(4, 2), (X.double(),), r"float model fails on a batch of float64"),
        (nn.Linear(4, 2), (X, X), r"does not fit forward\(input\)"),
        (nn.Linear(4, 2, device="meta"), (X,), "weights without values"),
        (nn.LazyLinear(2), (X,), "weights without values"),
        (torch.relu, (X,), "Pass an nn.Module"),
    ],
)
def test_bad_input_names_its_cause(model, args, message):
    with pytest.raises(QfuseError, match=message) as caught:
        capture(model.eval() if isinstance(model, nn.Module) else model, args)
    assert not isinstance(caught.value, NotExportable)
