"""Float arithmetic is as accurate as PyTorch's, in the kernels and in the reference."""

import numpy as np
import pytest
import torch
from support.capturing import Function, fixed_capture, operators, randn, reloaded
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

import qfuse
from qfuse import ops
from qfuse.frontends.torch import capture
from qfuse.runtime import fallback
from qfuse.runtime.executor import Executor


def assert_gives(function, x, expected=None, rtol=0.0):
    graph = reloaded(fixed_capture(Function(function), (x,)))
    expected = tree_leaves(function(x.clone()) if expected is None else expected)
    for runner in (Executor(graph), ops.Interpreter(graph, fallback.run)):
        for ours, theirs in zip(runner.run([x.numpy()]), expected, strict=True):
            theirs = theirs.float() if theirs.is_floating_point() else theirs
            assert ours.dtype == theirs.numpy().dtype
            np.testing.assert_allclose(ours, theirs.numpy(), rtol)


# Each takes [2, 3, length].
LONG = {
    "cumsum": lambda x: [x.cumsum(2), x.mT.contiguous().cumsum(1)],
    "sum": lambda x: [x.sum(2), x.mT.contiguous().sum(1), x.sum()],
    "mean": lambda x: [x.mean(2), x.mT.contiguous().mean(1)],
    "variance": lambda x: [x.var(2), x.mT.contiguous().std(1)],
    "norm": lambda x: [x.norm(dim=2), x.mT.contiguous().norm(1, 1)],
    "pool": lambda x: [F.adaptive_avg_pool1d(x, 1), F.avg_pool1d(x, 100, 50_000)],
    "group_norm": lambda x: F.group_norm(x, 1) + 10,
    "rms_norm": lambda x: x * x.square().mean(2, keepdim=True).rsqrt(),
    "softmax": lambda x: [x.softmax(2), x.log_softmax(2), x.logsumexp(2)],
}


@pytest.mark.parametrize("name", LONG)
def test_long_sums_do_not_drift(name):
    # With few distinct terms, every addition rounds the same way.
    x = torch.tensor([1.1, 1.7]).repeat(2, 3, 100_000)
    expected = LONG[name](x.double())
    assert_gives(LONG[name], x, expected, rtol=2e-6)


NEAR_ZERO = {
    "softplus": F.softplus, "steep_softplus": lambda x: F.softplus(x / 4, 4), "elu": F.elu,
    "logsigmoid": F.logsigmoid, "selu": F.selu, "celu": F.celu, "expm1": torch.expm1,
    "log1p": lambda x: x.abs().log1p(), "erf": torch.erf, "tanh": torch.tanh, "mish": F.mish,
    "sinh": torch.sinh, "asinh": torch.asinh, "atan": torch.atan, "sigmoid": torch.sigmoid,
    "logaddexp": lambda x: torch.logaddexp(x, x * 0),
}  # fmt: skip


@pytest.mark.parametrize("name", NEAR_ZERO)
def test_small_results_keep_their_digits(name):
    x = torch.logspace(-20, 1.9, 500) * torch.tensor([[1], [-1]])
    assert_gives(NEAR_ZERO[name], x, NEAR_ZERO[name](x.double()), rtol=1e-6)


def test_whole_powers_and_their_logarithms_are_exact():
    n = torch.arange(-120.0, 128)
    assert_gives(lambda n: [2**n, n.exp2(), (2**n).log2(), torch.ldexp(n, n - 10)], n)
    n = torch.arange(11.0)
    expected = [10 ** n.double(), 3 ** n.double(), n, n.double() ** 5]
    assert_gives(lambda n: [10**n, 3**n, (10**n).log10(), n**5], n, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int16])
def test_powers_in_place(dtype):
    def powers(x):
        y, z = x + 1, x + 2
        y **= 0.3 if x.is_floating_point() else 5
        return y, z.pow_(x)

    assert_gives(powers, torch.arange(4, dtype=dtype), rtol=2e-7)


def test_bytes_are_unsigned_and_wrap():
    def arithmetic(x):
        signs = [x.abs(), x.sign(), -x, ~x, x.argmin(), x.abs().float() / 255]
        return *signs, x - 200, x * 3 // 7, x % -3, x > -2, x == 300, x**2, x >> 1, x << 4

    assert_gives(arithmetic, torch.arange(256).to(torch.uint8))


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint16, torch.uint32, torch.uint64])
def test_other_integers_keep_their_range(dtype):
    x = torch.tensor([0, 100, 200, 40_000, 3_000_000_000])
    assert_gives(lambda x: [x.to(dtype), x.to(dtype).float()], x)
    assert_gives(lambda x: x.float() / 2, x.to(dtype))


NARROW = [torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]


@pytest.mark.parametrize("dtype", NARROW)
def test_a_cast_through_a_narrow_float_rounds(dtype):
    x = torch.cat([randn(2000) * torch.logspace(-9, 6, 2000), torch.arange(4100.0)])
    assert_gives(lambda x: x.to(dtype).float(), x)


@pytest.mark.parametrize("dtype", NARROW[:2])
def test_arithmetic_after_a_narrowing_cast_rounds(dtype):
    def arithmetic(x):
        return (x.to(dtype)[1:] * 3 + 1).float(), (x * 999).long().to(dtype).long()

    assert_gives(arithmetic, randn(500))


def test_a_model_that_works_in_half_is_not_rounded():
    def forward(self, x):
        return self.linear(self.linear(x).float().softmax(1).to(x.dtype))

    graph = capture(Function(forward, linear=nn.Linear(4, 4)).half(), (randn(2, 4).half(),))
    assert operators(graph) == ["linear", "softmax", "linear"]


def test_a_decomposition_that_changes_a_result_is_not_used():
    def attention(x):
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(x, x, x)[1]

    x = randn(1, 2, 3, 4)
    (actual,) = Executor(fixed_capture(Function(attention), (x,))).run([x.numpy()])
    np.testing.assert_allclose(actual, attention(x), rtol=1e-6)


@pytest.mark.filterwarnings("ignore::qfuse.QfuseWarning")
@pytest.mark.parametrize(
    "function",
    [lambda x: x.mean(1), lambda x: (x * 2).mean((1, 2)), lambda x: ((x + 1) ** 0.3).cumsum(1)],
)
def test_without_layers_nothing_is_rounded_on_its_way_to_a_sum_or_a_float_kernel(function):
    quantized, x = qfuse.quantize(Function(function), [randn(2, 5, 3).abs()]), randn(2, 9, 3).exp()
    torch.testing.assert_close(quantized(x), function(x))
