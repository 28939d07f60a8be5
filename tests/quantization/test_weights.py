"""int8 weights: the pair limit, degenerate channels, moments and error feedback."""

import numpy as np
import pytest

from qfuse import QfuseError
from qfuse.ir import Value, constant
from qfuse.ops import build, compute
from qfuse.ops.codes import dequantize
from qfuse.ops.weights import PAIR_LIMIT, as_rows, largest_sum, pair_peaks
from qfuse.quantization.accuracy.rounding import round_layer
from qfuse.quantization.calibration.moments import Moments
from qfuse.quantization.calibration.rows import Rows
from qfuse.quantization.weights import quantize_weight

WINDOW = {"stride": (1, 1), "padding": ((1, 1), (1, 1)), "dilation": (1, 1)}
# The operator, its input's shape, its weight's, and its attributes.
LAYERS = {
    "linear": ("linear", (40, 50, 33), (8, 33), {}),
    "wide linear": ("linear", (3000, 801), (4, 801), {}),
    "conv": ("conv", (9, 6, 14, 15), (8, 6, 3, 3), WINDOW),
    "wide conv": ("conv", (20, 100, 12, 12), (4, 100, 3, 3), WINDOW),
    "stem": ("conv", (9, 3, 30, 30), (8, 3, 5, 5), WINDOW | {"stride": (2, 3)}),
    "grouped": ("conv", (9, 6, 14, 15), (4, 3, 3, 2), WINDOW | {"groups": 2, "dilation": (2, 3)}),
    "depthwise": ("conv", (9, 16, 14, 15), (16, 1, 3, 3), WINDOW | {"groups": 16}),
    "conv1d": (
        "conv",
        (9, 4, 200),
        (8, 4, 5),
        {"stride": (2,), "padding": ((3, 0),), "dilation": (1,)},
    ),
    "transposed": (
        "conv_transpose",
        (9, 6, 7, 8),
        (8, 6, 3, 4),
        WINDOW | {"stride": (2, 3), "output_padding": (1, 0)},
    ),
}


def linear(weight):
    weight = np.asarray(weight, np.float32)
    return build("linear", Value("float32", (1, weight.shape[1])), constant(weight))


def real(weight):
    return dequantize(weight.data, weight.quant)


def alike_inputs(shape, seed):
    """Elements that share most of their variation, as neighbouring pixels and features do."""
    random = np.random.default_rng(seed)
    common = random.normal(size=(shape[0], *[1] * (len(shape) - 1)))
    return (2 + common + 0.1 * random.normal(size=shape)).astype(np.float32)


def fitted(name):
    op, shape, weight_shape, attrs = LAYERS[name]
    weight = np.random.default_rng(0).normal(size=weight_shape).astype(np.float32)
    node = build(op, Value("float32", shape), constant(weight), **attrs)
    x, moments = alike_inputs(shape, 1), Moments(node, covariance=True)
    for part in np.array_split(x, 3):
        rows = Rows(node, node.attrs, part.shape)
        moments.update(rows.take(part, np.arange(rows.count)))
    assert moments.finish()
    return node, moments, x


def outputs(node, x, weight):
    """The reference's result, with one row per position."""
    (y,) = compute(node, [x, weight, *[None] * (len(node.inputs) - 2)])
    return (y if node.op == "linear" else np.moveaxis(y, 1, -1)).reshape(-1, len(weight))


@pytest.mark.parametrize("width", [1, 2, 3, 16, 255, 1000])
@pytest.mark.parametrize("kind", ["normal", "uniform", "constant", "heavy", "alternating"])
def test_no_pair_passes_the_limit(kind, width):
    random, shape = np.random.default_rng(width), (40, width)
    weight = {
        "normal": random.normal(size=shape),
        "uniform": random.uniform(-1, 1, shape),
        "constant": np.ones(shape) * random.normal(size=(40, 1)),
        "heavy": random.standard_cauchy(shape),
        "alternating": np.ones(shape) * (-1) ** np.arange(width),
    }[kind]
    codes = quantize_weight(linear(weight))
    assert pair_peaks(codes.data).max() <= PAIR_LIMIT
    assert codes.data.min() >= -127
    assert np.square(real(codes) - weight).sum() < 1e-3 * np.square(weight).sum()


def test_trimming_beats_a_scale_that_no_pair_exceeds():
    weight = np.random.default_rng(0).normal(size=(64, 4096))
    safe = np.maximum(np.abs(weight).max(1) / 127, pair_peaks(weight) / 128)[:, None]
    plain = np.square(np.rint(weight / safe) * safe - weight).sum()
    assert np.square(real(quantize_weight(linear(weight))) - weight).sum() < 0.99 * plain


def test_depthwise_weights_use_every_code():
    node = build(
        "conv", Value("float32", (1, 4, 5, 5)), constant(np.ones((4, 1, 3, 3), np.float32)),
        groups=4, **WINDOW,
    )  # fmt: skip
    assert (quantize_weight(node).data == 127).all()


def test_dead_tiny_and_huge_channels():
    weight = np.array([[0, 0, 0], [1e-44, 0, 0], [3e38, 3e38, -3e38], [1, -2, 3]], np.float32)
    codes = quantize_weight(linear(weight))
    assert ((codes.quant.scales > 0) & (codes.quant.scales < 1e37)).all()
    np.testing.assert_allclose(real(codes), weight, rtol=0.02, atol=1e-30)
    assert not quantize_weight(linear(np.zeros((2, 4)))).data.any()


def test_a_very_long_sum_fits_32_bits():
    weight = np.ones((1, 200_000)) * (-1) ** np.arange(200_000)
    codes = quantize_weight(linear(weight))
    assert largest_sum(codes.data) < 2**31
    np.testing.assert_allclose(real(codes), weight, rtol=0.02)


def test_a_weight_that_is_not_finite_is_refused():
    with pytest.raises(QfuseError, match="NaN or infinity"):
        quantize_weight(linear([[1, np.nan]]))


@pytest.mark.parametrize("fill", [0, 0.1, 1e-21, 1234.567])
def test_feedback_learns_nothing_from_a_constant_input(fill):
    node = linear(np.random.default_rng(0).normal(size=(8, 64)))
    moments = Moments(node, covariance=True)
    moments.update(np.full((1, 999, 64), fill, np.float32) * np.arange(64, dtype="f"))
    assert moments.finish()
    weight = round_layer(node, moments, feedback=True).weight
    np.testing.assert_allclose(real(weight), node.operands[1].data, atol=0.1)


@pytest.mark.parametrize("name", LAYERS)
def test_moments_predict_the_layers_output(name):
    node, moments, x = fitted(name)
    weight = node.operands[1].data
    rows, y = as_rows(weight).reshape(moments.groups, -1, weight[0].size), outputs(node, x, weight)
    assert moments.count == len(y)
    np.testing.assert_allclose((rows @ moments.mean[..., None]).ravel(), y.mean(0), atol=2e-3)
    if len(moments.blocks) == 1:
        variances = ((rows @ moments.covariance(0)) * rows).sum(2).ravel()
        np.testing.assert_allclose(variances, y.var(0), rtol=2e-3)


@pytest.mark.parametrize("name", LAYERS)
def test_correction_and_feedback_each_cut_the_error_on_other_inputs(name):
    node, moments, x = fitted(name)
    x = alike_inputs((max(len(x), 60), *x.shape[1:]), 2)
    expected = outputs(node, x, node.operands[1].data)

    def error(feedback, corrected):
        weight, _, correction = round_layer(node, moments, feedback=feedback, corrected=corrected)
        assert name == "depthwise" or pair_peaks(as_rows(weight.data)).max() <= PAIR_LIMIT
        return np.square(outputs(node, x, real(weight)) + corrected * correction - expected).mean()

    # With a stride, the outputs of a transposed convolution use different taps, but one bias.
    assert error(False, True) < (1 if name == "transposed" else 0.8) * error(False, False)
    assert error(True, False) < 0.8 * error(False, False)
    assert error(True, True) < 0.9 * error(False, True)
