"""`tune` keeps the sensitive layers in float, and no others."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qfuse

# Left to itself, the default gives the spoiled tensors 16 bits, and there is nothing to tune.
BYTES = qfuse.Recipe(activation_bits=8)


class Spoiled(nn.Module):
    """Convolutions, of which some read a tensor with one huge pixel that their stride skips."""

    def __init__(self, spoiled):
        super().__init__()
        self.spoiled = spoiled
        self.layers = nn.ModuleList(nn.Conv1d(8, 8, 1, stride=2) for _ in range(4))

    def forward(self, x):
        for index, layer in enumerate(self.layers):
            if index in self.spoiled:
                x = x + 5000 * (torch.arange(x.shape[-1]) == 1)
            x = F.leaky_relu(3 * layer(x), 0.5)
        return x


def case(spoiled):
    torch.manual_seed(0)
    model, data, test = Spoiled(spoiled).eval(), torch.randn(32, 8, 32), torch.randn(32, 8, 32)
    expected = model(test).detach()
    return model, data, test, lambda m: -F.mse_loss(m(test), expected) / expected.var()


def float_convolutions(q):
    layers = q.report().to_dict()["layers"]
    assert all(layer["engine"] == "native" for layer in layers)
    return [x["name"] for x in layers if "conv1d" in x["ops"] and x["precision"] == "float"]


@pytest.mark.parametrize("spoiled", [[], [2], [1, 3]])
def test_only_the_harmful_layers_stay_float(spoiled):
    model, data, test, metric = case(spoiled)
    q = qfuse.tune(model, iter(data.split(8)), metric=metric, max_drop=0.01, recipe=BYTES)
    assert metric(q) >= -0.01
    assert sorted(q.recipe.keep_float) == float_convolutions(q)
    assert float_convolutions(q) == [f"layers.{index}" for index in spoiled]
    again = qfuse.quantize(model, data.split(8), recipe=q.recipe)
    assert torch.equal(again(test), q(test))


class Branching(Spoiled):
    def forward(self, x):
        y = super().forward(x)
        return y if x.abs().max() > 0 else -y


def test_a_model_with_python_control_flow():
    spoiled, data, _, metric = case([2])
    model = Branching([2]).eval()
    model.load_state_dict(spoiled.state_dict())
    q = qfuse.tune(model, data, metric=metric, max_drop=0.01, recipe=BYTES)
    assert list(q.recipe.keep_float) == ["layers.2"]
    assert metric(q) >= -0.01


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(16, 16) for _ in range(4))
        self.mix = nn.Parameter(torch.randn(16, 16) / 4)

    def forward(self, x):
        heads = (layer(x)[:, None] for layer in (self.q, self.k, self.v))
        return self.out(F.scaled_dot_product_attention(*heads)[:, 0]).relu() @ self.mix


def test_merged_projections_and_layers_without_a_module_can_go_to_float():
    torch.manual_seed(0)
    model, data = Attention().eval(), torch.randn(8, 5, 16)
    expected = model(data).detach()

    def metric(module):
        return -(module(data) - expected).abs().max()

    with pytest.warns(qfuse.QfuseWarning, match="Nothing was quantized"):
        q = qfuse.tune(model, data, metric=metric, max_drop=1e-5)
    assert metric(q) >= -1e-5


def test_the_given_recipe_is_kept():
    model, data, _, metric = case([2])
    recipe = qfuse.Recipe(keep_float=["layers.0"], symmetric_activations=True, activation_bits=8)
    q = qfuse.tune(model, data, metric=metric, max_drop=0.01, recipe=recipe)
    assert q.recipe.symmetric_activations
    assert list(q.recipe.keep_float) == ["layers.0", "layers.2"]


def test_a_goal_that_cannot_be_met_is_told():
    model = nn.Sequential(nn.Linear(4, 4))
    with pytest.warns(qfuse.QfuseWarning, match="cannot be met"):
        q = qfuse.tune(model.eval(), torch.randn(8, 4), metric=lambda m: m is model, max_drop=0.5)
    assert q.report().to_dict()["int8_mac_share"] == 1


def test_when_time_is_up_the_best_model_so_far_is_returned():
    model, data, test, metric = case([2])
    with pytest.warns(qfuse.QfuseWarning) as caught:
        q = qfuse.tune(model, data, metric=metric, max_drop=0.01, max_seconds=0, recipe=BYTES)
    assert "Time ran out" in str(caught[-1].message)
    assert not q.recipe.keep_float
    assert q(test).shape == model(test).shape


@pytest.mark.parametrize(("calls", "kept"), [(3, 0), (4, 1), (5, 2)])
def test_ctrl_c_returns_the_best_model_so_far(calls, kept, recwarn):
    model, data, _, metric = case([1, 3])
    remaining = iter(range(calls - 1))

    def impatient(module):
        if next(remaining, None) is None:
            raise KeyboardInterrupt
        return metric(module) if isinstance(module, Spoiled) else len(module.recipe.keep_float) - 2

    q = qfuse.tune(model, data, metric=impatient, max_drop=0.01, recipe=BYTES)
    assert len(q.recipe.keep_float) == kept
    assert any("interrupted" in str(warning.message) for warning in recwarn) == (kept < 2)


def test_the_float_score_is_that_of_evaluation_mode():
    model, modes = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), []

    def metric(module):
        modes.append(module.training)
        return module(torch.randn(8, 4)).sum() * 0

    with pytest.warns(qfuse.QfuseWarning, match="training"):
        qfuse.tune(model, torch.randn(8, 4), metric=metric, max_drop=0)
    assert modes == [False, False]
    assert model.training
    assert not model[1].running_mean.any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": 0.9}, "must be a function"),
        ({"max_drop": -1}, "max_drop"),
        ({"max_drop": float("nan")}, "max_drop"),
        ({"max_seconds": -1}, "max_seconds"),
        ({"metric": lambda m: None}, "one number"),
        ({"metric": lambda m: torch.ones(2)}, "one number"),
        ({"metric": lambda m: float("nan")}, "NaN"),
    ],
)
def test_bad_arguments(options, message):
    options = {"metric": lambda m: 1, "max_drop": 0.1} | options
    with pytest.raises(qfuse.QfuseError, match=message):
        qfuse.tune(nn.Linear(4, 4).eval(), torch.randn(8, 4), **options)
