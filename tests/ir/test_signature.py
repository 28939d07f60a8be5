import pickle
from collections import namedtuple

import numpy as np
import pytest

from qfuse.errors import QfuseError
from qfuse.ir import Branch, Fixed, Leaf, Parameter, Signature

Output = namedtuple("Output", "logits count")
SIGNATURE = Signature(
    (
        Parameter("x", Leaf(0)),
        Parameter("more", Branch("dict", (Leaf(2), Branch("list", (Leaf(1),))), ("a", "b"))),
        Parameter("top", Fixed(5), keyword_only=True),
    ),
    Branch("record", (Leaf(1), Leaf(0, scalar=True)), Output._fields, Output._make),
)
MORE = {"b": ["second"], "a": "third"}


@pytest.mark.parametrize(
    ("args", "kwargs"),
    [(("first", MORE), {}), ((), {"more": MORE, "x": "first", "top": 5, "unused": None})],
)
def test_every_spelling_of_a_call_gives_the_same_inputs(args, kwargs):
    assert SIGNATURE.flatten(args, kwargs) == ["first", "second", "third"]


@pytest.mark.parametrize(
    ("args", "kwargs", "cause"),
    [
        ((1, MORE, 5), {}, "3 positional"),
        ((1,), {}, "'more' is missing"),
        ((1, MORE), {"x": 1}, "'x' twice"),
        ((1, MORE), {"mask": 1}, "unexpected argument 'mask'"),
        ((1, MORE), {"top": 6}, "fixed at 5"),
        ((1, MORE), {"top": np.full(2, 5)}, "fixed at 5"),
        ((1, {"a": 1}), {}, "must be a dict"),
        ((1, {"a": 1, "b": [1, 2]}), {}, r"more\['b'\].*1 items"),
    ],
)
def test_a_call_that_differs_is_named(args, kwargs, cause):
    with pytest.raises(QfuseError, match=cause):
        SIGNATURE.flatten(args, kwargs)


def test_the_result_has_the_model_s_class_or_a_stand_in():
    outputs = [np.array(3), "scores"]
    assert SIGNATURE.unflatten(outputs) == Output("scores", 3)
    record = pickle.loads(pickle.dumps(SIGNATURE.unflatten(outputs, classes=False)))
    assert record.logits == record["logits"] == record[0] == "scores"
    assert type(record.count) is int
    assert not hasattr(record, "loss")
