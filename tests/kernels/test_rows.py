"""Norms, softmax, quantization by rows, and attention."""

import numpy as np
import pytest
from support.random_cases import EDGES, Case, cases

TOLERANCE = 1e-5


def test_quantize_rows(check):
    for c in cases(25):
        shape = (*c.between(1, 5, c.between(0, 2)), c.pick(*EDGES, 768))
        terms = c.maybe_floats(shape[-1]), c.maybe_floats(shape[-1])
        rows = c("quantize_rows", c.tensor(shape), *terms)
        check(c, *rows, c("dequantize_rows", *rows), kernel="rows")


@pytest.mark.parametrize("block", [16, 32, 64])
def test_rows_are_rotated_by_a_hadamard_matrix(check, block):
    c = Case(block)
    x, (gain, shift) = (c.elements((n, 3 * block), "float32") for n in (3, 2))
    rows = c("quantize_rows", c.given(x), c.given(gain), c.given(shift), rotation=block)
    plain = c("quantize_rows", c.given(x), rotation=block)
    _, scales, _, actual, *_ = check(c, *rows, c("dequantize_rows", *rows), *plain, kernel="rows")
    signs = (-1.0) ** np.bitwise_count(np.arange(block)[:, None] & np.arange(block))
    expected = ((x * gain + shift).reshape(-1, block) @ signs).reshape(x.shape)
    assert (np.abs(actual - expected) <= scales[:, None]).all()


def test_quantize_degenerate_rows(check):
    c, ends = Case(1), (0, -0.0, 1e-44, 1, -1, 3e38, -3e38, np.inf, -np.inf, np.nan)
    rows = np.array([[first] * 36 + [second] for first in ends for second in ends], np.float32)
    check(c, *c("quantize_rows", c.with_nans(rows)))


@pytest.mark.parametrize("rms", [False, True])
def test_norms(check, rms):
    for c in cases(20):
        # The deviation of very few values is ill-conditioned.
        size = c.pick(*EDGES[6:], 768)
        x = c.tensor((*c.between(1, 5, c.between(0, 2)), size), c.any_q())
        terms = c.maybe_floats(size), c.maybe_floats(size)
        y = c("layer_norm", x, *terms, rms=rms, eps=0.01, quant=c.any_q())
        check(c, y, kernel="rows", tolerance=TOLERANCE)


def test_a_norm_fused_with_quantization_equals_the_two_apart(check):
    for c in cases(10):
        size = c.pick(*EDGES[6:])
        x, terms = c.tensor((3, size), c.any_q()), [c.maybe_floats(size) for _ in range(4)]
        normed = c("layer_norm", x, *terms[:2], eps=0.01)
        apart = normed, *c("quantize_rows", normed, *terms[2:])
        fused, codes_only = (c("layer_norm_rows", x, *terms, eps=0.01) for _ in range(2))
        outputs = check(c, *apart, *fused, *codes_only[1:], tolerance=TOLERANCE)
        for actual, expected in zip(outputs[4:], outputs[:4] + outputs[1:4], strict=True):
            np.testing.assert_array_equal(actual, expected)


def test_norms_of_constant_tiny_and_huge_rows(check):
    c = Case(2)
    rows = c.elements((5, 40), "float32") * np.float32([[0], [1e-20], [1e-3], [1e15], [1]])
    rows[4] = 3
    x = c.given(rows)
    results = [c("layer_norm", x, rms=rms) for rms in (False, True)]
    check(c, *results, c("layer_norm", c.tensor((3, 1))), tolerance=TOLERANCE)


@pytest.mark.parametrize("log", [False, True])
def test_softmax(check, log):
    for c in cases(20):
        x = c.tensor(c.shape(), c.any_q())
        y = c("softmax", x, axis=c.axes(x.rank)[0], log=log, quant=c.any_q())
        check(c, y, kernel="rows", tolerance=TOLERANCE)


@pytest.mark.parametrize("value", [-np.inf, np.inf, np.nan, -1e4, 1e4])
def test_softmax_of_extreme_scores(check, value):
    c = Case(3)
    rows = c.elements((4, 35), "float32")
    rows[0], rows[1, 1:], rows[2, -1] = value, value, value
    x = c.with_nans(rows)
    check(c, *[c("softmax", x, axis=1, log=log) for log in (False, True)], tolerance=TOLERANCE)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("compact", [False, True])
def test_attention(check, causal, compact):
    for c in cases(25, seed=causal):
        heads, (queries, keys, size, value_size) = c.between(1, 3, 2), [c.edge() for _ in range(4)]
        shapes = (queries, size), (keys, size), (keys, value_size)
        operands = [c.tensor((*heads, *shape), c.any_q()) for shape in shapes]
        mask = c.tensor(c.broadcastable((*heads, queries, keys))) if c.chance(0.7) else None
        attrs = {"scale": 0.3 / size, "causal": causal, "compact": compact}
        y = c("attention", *operands, mask, **attrs, quant=c.any_q())
        check(c, y, kernel="attention", tolerance=TOLERANCE)


@pytest.mark.parametrize("hidden", [-np.inf, np.finfo(np.float32).min])
def test_attention_with_hidden_keys_and_rows(check, hidden):
    c = Case(4)
    mask = np.where(c.rng.random((37, 37)) < 0.5, hidden, 0).astype(np.float32)
    mask[3] = hidden
    operands = [*(c.tensor((1, 2, 37, 16)) for _ in range(3)), c.given(mask)]
    results = [c("attention", *operands, scale=0.25, causal=causal) for causal in (False, True)]
    check(c, *results, tolerance=TOLERANCE)


def test_attention_with_scores_far_apart(check):
    c = Case(6)
    operands = [c.given(c.rng.standard_normal((1, 2, 70, 16), np.float32)) for _ in range(3)]
    check(c, c("attention", *operands, scale=8.0), tolerance=TOLERANCE)


def test_attention_of_a_vision_transformer(check):
    c = Case(5)
    merged = c.given(c.elements((1, 197, 6, 64), "float32"))
    heads = c("permute", merged, axes=(0, 2, 1, 3))
    operands = [c("slice", heads, axis=1, start=2 * i, length=2) for i in range(3)]
    check(c, c("attention", *operands, scale=0.125), tolerance=TOLERANCE)
