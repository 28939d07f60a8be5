"""Attention on codes: the reference's bits, and results near those of float attention."""

import numpy as np
import pytest
from support.random_cases import Case, cases

pytestmark = pytest.mark.parametrize("bits", [8, 16])


def test_random_shapes(check, bits):
    for c in cases(16, seed=bits):
        heads, (queries, size, value_size) = c.between(1, 2, 2), [c.edge() for _ in range(3)]
        keys = c.pick(c.edge(), 127, 128, 129, 261)
        shapes = (queries, size), (keys, size), (keys, value_size)
        operands = [c.tensor((*heads, *shape), c.any_q()) for shape in shapes]
        mask = c.tensor(c.broadcastable((*heads, queries, keys))) if c.chance(0.5) else None
        attrs = {"scale": 0.3 / size, "causal": c.chance(0.3), "bits": bits, "quant": c.any_q()}
        check(c, c("attention", *operands, mask, **attrs), kernel=f"attention int{bits}")


@pytest.mark.parametrize("hidden", [-np.inf, np.finfo(np.float32).min])
def test_it_is_near_float_attention(check, bits, hidden):
    c = Case(4)
    mask = np.where(c.rng.random((140, 140)) < 0.5, hidden, 0).astype(np.float32)
    mask[3], mask[4, :128] = hidden, hidden
    query, key, value = c.rng.standard_normal((3, 1, 1, 140, 32), np.float32)
    value *= np.exp(c.rng.standard_normal((140, 1), np.float32))
    operands = map(c.given, (query, key, value, mask))
    (actual,) = check(c, c("attention", *operands, scale=0.25, bits=bits))
    scores = query @ key.swapaxes(2, 3) * 0.25 + mask
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=np.finfo(np.float32).min))
    expected = weights @ value / np.maximum(weights.sum(-1, keepdims=True), 1)
    errors = np.linalg.norm(actual - expected, axis=-1)
    assert (errors <= {8: 0.06, 16: 0.003}[bits] * np.linalg.norm(expected, axis=-1)).all()


def test_the_largest_codes_overflow_no_sum(check, bits):
    c, ones = Case(5), np.ones((1, 2, 130, 64), np.float32)
    signed = ones * np.float32([1, -1]).reshape(2, 1, 1)
    y = c("attention", *map(c.given, (ones[:, :, :3], signed, signed)), scale=1.0, bits=bits)
    np.testing.assert_allclose(check(c, y)[0], signed[:, :, :3], rtol=1e-5)


def test_hidden_keys_change_no_bit(check, bits):
    c = Case(6)
    operands = c.rng.standard_normal((3, 1, 1, 150, 16), np.float32)
    other = operands.copy()
    other[..., 131:, :] *= 1000
    results = [
        c("attention", *map(c.given, arrays), scale=0.25, causal=True, bits=bits)
        for arrays in (operands, other, operands[..., :131, :])
    ]
    first, second, short = check(c, *results)
    np.testing.assert_array_equal(first[:, :, :131], short)
    np.testing.assert_array_equal(second[:, :, :131], short)


def test_numbers_that_are_not_finite_give_nan(check, bits):
    c = Case(7)
    operands = c.rng.standard_normal((3, 1, 7, 5, 40), np.float32)
    for head in range(6):
        operands[head % 3, 0, head, 2, 3] = np.inf if head < 3 else np.nan
    (y,) = check(c, c("attention", *map(c.with_nans, operands), scale=0.25, bits=bits))
    assert np.isnan(y[0, :6, 2]).all()
    assert np.isfinite(y[0, 6]).all()
    assert np.isfinite(y[0, [0, 3], :2]).all()


def test_no_keys_give_zeros(check, bits):
    c = Case(8)
    operands = [c.tensor((1, 2, tokens, 8)) for tokens in (3, 0, 0)]
    assert not check(c, c("attention", *operands, scale=1.0, bits=bits))[0].any()
