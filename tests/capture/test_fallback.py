"""Operators that run in PyTorch."""

import operator
import sys

import numpy as np
import pytest
import torch
from support.capturing import Function, captured, randn, run

from qfuse import QfuseError
from qfuse.format.pure_operators import PURE_OPERATORS, is_allowed
from qfuse.frontends.torch import capture
from qfuse.ir import Node, Value
from qfuse.runtime import fallback


@torch.library.custom_op("qfuse_tests::scaled", mutates_args=())
def scaled(x: torch.Tensor, factor: float) -> torch.Tensor:
    return x * factor


scaled.register_fake(lambda x, factor: torch.empty_like(x))


def call(target, args, *arrays):
    node = Node("torch", [], [Value("float32", arrays[0].shape)])
    return fallback.run(node, {"target": target, "args": args, "kwargs": ()}, list(arrays))[0]


def test_a_custom_operator_runs_but_no_file_may_name_it():
    (node,) = captured(Function(lambda x: scaled(x, 3.0)), randn(2, 3)).walk()
    assert node.attrs["target"] == "qfuse_tests.scaled.default"
    assert not is_allowed(node.attrs["target"])


def test_random_operators_are_not_folded():
    graph = capture(Function(lambda x: x + torch.rand(3)), (randn(1, 3),))
    assert not torch.equal(run(graph, randn(2, 3)), run(graph, randn(2, 3)))


def test_every_listed_operator_exists_and_no_allowed_form_writes():
    for name in PURE_OPERATORS:
        if torch.__version__ < "2.14" and not hasattr(torch.ops.aten, name):
            continue
        packet = getattr(torch.ops.aten, name)
        for overload in packet.overloads():
            target = f"aten.{name}.{overload}"
            if getattr(packet, overload)._schema.is_mutable and is_allowed(target):
                with pytest.raises(QfuseError, match="changes its operands"):
                    call(target, (), np.zeros(1, np.float32))


@pytest.mark.parametrize(
    "target",
    ["aten.from_file.default", "aten.add_.Tensor", "aten.add.out", "aten.as_strided.default",
     "aten.empty.memory_format", "aten.sin.__class__", "aten.sin", "prims.sin.default", None],
)  # fmt: skip
def test_what_is_not_plainly_pure_is_not_allowed(target):
    assert is_allowed("aten.sin.default")
    assert not is_allowed(target)


def test_operands_are_never_changed():
    x, mean, variance = np.ones((2, 3), np.float32), *np.zeros((2, 3), np.float32)
    args = (("tensor", 0), None, None, ("tensor", 1), ("tensor", 2), True, 0.5, 1e-5, False)
    call("aten.batch_norm.default", args, x, mean, variance)
    assert not mean.any()


@pytest.mark.parametrize(
    ("target", "args", "message"),
    [
        ("aten.mm.default", (("tensor", 0), ("tensor", 0)), "could not run aten.mm"),
        ("aten.sin.default", (("tensor", 5),), "could not run aten.sin"),
        ("aten.argsort.default", (("tensor", 0),), "gave other types"),
        ("aten.remainder.int", (1, 0), "not an operator on tensors"),
        ("aten.view.dtype", (("tensor", 0), -1), "dtype is a number"),
        ("absent.layer.default", (), "Import the package that defines it"),
    ],
)
def test_failures_are_our_errors(target, args, message):
    with pytest.raises(QfuseError, match=message):
        call(target, args, np.ones((2, 3), np.float32))


@pytest.mark.parametrize("options", [{}, {"proj_size": 2, "bias": False, "bidirectional": True}])
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_an_lstm_checks_its_state(options):
    layer = torch.nn.LSTM(3, 4, 2, **options).eval()
    state = [randn(4 if options else 2, 5, size) for size in (options.get("proj_size", 4), 4)]
    weights = [weight.detach().numpy() for weight in layer.parameters()]
    tensors = [("tensor", index) for index in range(3 + len(weights))]
    flags = (layer.bias, 2, 0.0, False, layer.bidirectional, False)
    args = (tensors[0], ("list", *tensors[1:3]), ("list", *tensors[3:]), *flags)
    with pytest.raises(QfuseError, match="do not fit the input"):
        call("aten.lstm.input", args, *(t.numpy() for t in (randn(6, 7, 3), *state)), *weights)


SQUARE, PIVOTS = np.eye(3, dtype=np.float32), np.int32([1, 2, 3])
X, Y = ("tensor", 0), ("tensor", 1)
TRUSTING = {
    "native_batch_norm.default": (
        (X, None, None, Y, Y, False, 0.1, 1e-5), [SQUARE, SQUARE[0]], SQUARE[0, :1]
    ),
    "lu_unpack.default": ((X, Y), [SQUARE, PIVOTS], PIVOTS * 100),
    "linalg_lu_solve.default": ((X, Y, X), [SQUARE, PIVOTS], PIVOTS - 1),
    "linalg_ldl_solve.default": ((X, Y, X), [SQUARE, PIVOTS], np.int32([1, 2, -3])),
    "segment_reduce.default": ((X, "sum"), [SQUARE, np.int64([0, 1, 3])], np.int64([0, 1, 300])),
    "fractional_max_pool2d.default": (
        (X, ("list", 2, 2), ("list", 2, 2), Y),
        [SQUARE[None], np.float32([[[0.5, 0.5]]])],
        np.float32([[[0.5, 1e6]]]),
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", TRUSTING)
def test_what_an_operator_would_take_on_trust_is_checked(name):
    args, (x, good), bad = TRUSTING[name]
    attrs = {"args": args, "kwargs": (("offsets", Y),) if "segment" in name else ()}
    op = operator.attrgetter(name)(torch.ops.aten)
    assert is_allowed(f"aten.{name}")
    fallback.call(op, attrs, [x, good])
    with pytest.raises(ValueError, match="do not fit together"):
        fallback.call(op, attrs, [x, bad])


def test_without_pytorch_the_error_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(QfuseError, match="pip install"):
        call("aten.cosh.default", (("tensor", 0),), np.ones(2, np.float32))
