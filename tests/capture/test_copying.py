"""Capture works on a copy, which must be the same model, and must not lead back to the user's."""

import functools
import threading
import types

import pytest
import torch
from support.capturing import Function, captured, randn, run
from torch import nn

from qfuse.frontends.torch import capture
from qfuse.frontends.torch.copying import private_copy

X = randn(3, 4)
UNSET = object()


class Tapped(nn.Module):
    """Reads what a hook has left in it."""

    def __init__(self):
        super().__init__()
        self.layer, self.taps = nn.Linear(4, 4), {"y": torch.zeros(())}
        self.lock, self.option, self.library = threading.Lock(), UNSET, torch
        self.eval()

    def store(self, key, module, args, y):
        self.taps[key] = y

    def forward(self, x):
        assert self.option is UNSET
        self.layer(x)
        return self.library.relu(self.taps["y"])

    def __getstate__(self):
        raise TypeError("This model cannot be pickled.")


def nested(model):
    def store(y):
        model.taps["y"] = y

    return lambda module, args, y: store(y)


def through_a_global(model):
    return eval("lambda module, args, y: model.taps.update(y=y)", {"model": model})


class Tap:
    def __init__(self, model):
        self.targets = types.SimpleNamespace(store=nested(model))

    def __call__(self, *args):
        self.targets.store(*args)


@pytest.mark.parametrize(
    "hook",
    [
        nested,
        through_a_global,
        Tap,
        lambda model: functools.partial(model.store, "y"),
        lambda model: lambda module, args, y, taps=model.taps: taps.update(y=y),
    ],
)
def test_a_hook_reaches_the_copy(hook):
    model = Tapped()
    model.layer.register_forward_hook(hook(model))
    before = model.taps["y"]
    graph = capture(model, (X,))
    assert model.taps["y"] is before
    torch.testing.assert_close(run(graph, X + 1), model(X + 1))


def test_tensors_are_copied_wherever_they_are_held():
    result = nn.Linear(4, 4)(X)
    model = Function(lambda x: x)
    model.held = [(result, {"inner": types.SimpleNamespace(y=X)})]
    (first, rest), *_ = private_copy(model).held
    for twin, original in ((first, result), (rest["inner"].y, X)):
        assert torch.equal(twin, original)
        assert twin.data_ptr() != original.data_ptr()


def test_a_compiled_part_runs_on_the_copy():
    model = nn.Sequential(torch.compile(nn.Linear(4, 4), backend="eager"), nn.Linear(4, 4)).eval()
    model[1].compile(backend="eager")
    twin = private_copy(model)
    for weight in twin.parameters():
        weight.zero_()
    with torch.compiler.set_stance("force_eager"):
        assert not twin[0](X).any()
        assert not twin[1](X).any()
        captured(model, X)


def test_capture_draws_no_random_numbers_from_the_users_generator():
    model = Function(lambda x: nn.functional.dropout(x) + torch.randn_like(x) * torch.rand(4))
    before = torch.get_rng_state()
    capture(model, (X,))
    assert torch.equal(torch.get_rng_state(), before)
