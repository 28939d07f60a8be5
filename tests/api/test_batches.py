"""Calibration data in each of its forms."""

from collections import UserDict

import numpy as np
import pytest
import torch
from support.checks import noise
from torch.utils.data import DataLoader, TensorDataset

from qfuse import QfuseError
from qfuse.api.batches import Feeder

X, Y, LABELS = noise(4, 3), noise(4, 3, seed=1), torch.arange(4)


def fed(forward, data, inputs=None):
    """The calls that a model with this `forward` gets, and the notes for the report."""
    feeder = Feeder(type("Model", (torch.nn.Module,), {"forward": forward})(), inputs)
    return [tuple(call) for call in feeder.calls(data)], " ".join(feeder.notes)


def assert_calls(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "data",
    [
        X,
        X.numpy(),
        X.double().numpy().astype(">f8"),
        [X],
        [X[:0], X.clone().requires_grad_()],
        [(X,)],
        (batch for batch in [X]),
    ],
)
def test_one_batch_in_many_forms(data):
    calls, notes = fed(lambda self, x: x, data)
    assert_calls(calls, [((X,), {})])
    assert not notes


@pytest.mark.parametrize(
    "forward", [lambda self, x, mask=None: x, lambda self, x=None, y=None: x, lambda self, *xs: xs]
)
def test_labels_do_not_fill_optional_parameters(forward):
    calls, notes = fed(forward, DataLoader(TensorDataset(X, LABELS), 3))
    assert_calls(calls, [((X[:3],), {}), ((X[3:],), {})])
    assert "last 1 of the 2" in notes


def test_a_sequence_fills_every_required_parameter():
    calls, _ = fed(lambda self, pair, flag=True, *, y: y, [([X, X.numpy()], Y, LABELS)])
    assert_calls(calls, [(([X, X],), {"y": Y})])


@pytest.mark.parametrize("kind", [dict, UserDict])
def test_a_mapping_loses_labels_and_what_forward_does_not_take(kind):
    batch = kind(x=X, mask=Y, labels=LABELS, text=["a", "b"])
    for forward in (lambda self, x, mask=None, labels=None: x, lambda self, x, **rest: x):
        calls, notes = fed(forward, batch)
        assert_calls(calls, [((), {"x": X, "mask": Y})])
        assert "'labels', 'text'" in notes


@pytest.mark.parametrize(
    ("inputs", "call"),
    [
        (lambda batch: batch[0], ((X,), {})),
        (lambda batch: batch, ((X, LABELS), {})),
        (lambda batch: {"labels": batch[1]}, ((), {"labels": LABELS})),
    ],
)
def test_what_inputs_returns_is_not_filtered(inputs, call):
    calls, notes = fed(lambda self, x=None, labels=None: x, [(X, LABELS)], inputs)
    assert_calls(calls, [call])
    assert not notes


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (None, "NoneType"),
        ("photos/", "str"),
        ((X, Y), r"needs 2 arguments \(x, y\)"),
        ([("a", "b")], "no tensor"),
        ([(np.array(["a"]), None)], "no tensor"),
        ({"image": X, "x": X}, r"keys \['image', 'x'\]"),
    ],
)
def test_data_that_does_not_fit_says_how(data, cause):
    with pytest.raises(QfuseError, match=cause):
        fed(lambda self, x, y: x, data)
