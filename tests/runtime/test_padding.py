"""Tokens that a mask hides are skipped, and no bit of a result changes."""

from unittest import mock

import numpy as np
import pytest
from support.random_cases import Case, cases

from qfuse import runtime
from qfuse.runtime.executor import Executor
from qfuse.runtime.planning import partition
from qfuse.runtime.planning.padding import find_padding

WIDTH, HEADS, LOWEST = 48, 3, np.finfo(np.float32).min


def linear(c, x, residual=None):
    """In float, or on codes that have a scale for each token or a fixed one."""
    shape, rows = (WIDTH, WIDTH), ()
    kind = c.pick("float32", "per token", "fixed")
    if kind == "per token":
        x, *rows = c("quantize_rows", x)
    elif kind == "fixed":
        x = c("quantize", x, quant=c.q())
    weight = c.weights(shape, "float32" if kind == "float32" else c.pick("bell", "full"))
    return c("linear", x, weight, c.maybe_floats(WIDTH), residual, None, *rows)


def encoder(c, mask, batch, tokens, *, causal=False):
    """Two layers. A norm without an epsilon makes NaN of the tokens that were skipped."""
    x, mask = c.given(c.rng.standard_normal((batch, tokens, WIDTH), np.float32)), c.given(mask)
    for _ in range(2):
        parts = [c("layer_norm", linear(c, x), eps=0.0) for _ in range(3)]
        split = [c("reshape", y, shape=(batch, tokens, HEADS, WIDTH // HEADS)) for y in parts]
        heads = [c("permute", y, axes=(0, 2, 1, 3)) for y in split]
        y = c("attention", *heads, mask, scale=0.25, causal=causal, bits=c.pick(None, 8, 16))
        y = c("permute", y, axes=(0, 2, 1, 3))
        x = c("layer_norm", linear(c, c("reshape", y, shape=x.shape), x))
    return x


def first_tokens(c, x, count=1):
    return c("slice", x, axis=1, start=0, length=count)


def random_mask(c, batch, tokens):
    """Padding on either side, gaps, or nothing visible; for all queries or for each."""
    positions, lengths = np.arange(tokens), c.rng.integers(0, tokens + 1, (batch, 1, 1, 1))
    gaps = c.rng.random((batch, c.pick(1, HEADS), c.pick(1, tokens), tokens)) < 0.7
    visible = c.pick(positions < lengths, positions >= lengths, gaps, gaps & (positions < lengths))
    return np.where(visible, 0, c.pick(-np.inf, LOWEST, LOWEST, -5)).astype(np.float32)


@pytest.mark.parametrize("isa", runtime.isas())
def test_skipping_changes_no_bit(isa, monkeypatch):
    monkeypatch.setenv("QFUSE_ISA", isa)
    for c in cases(20):
        batch, tokens = c.between(1, 5), c.between(3, 70)
        x = encoder(c, random_mask(c, batch, tokens), batch, tokens)
        graph = c.graph([first_tokens(c, x, c.pick(1, 3))])
        with mock.patch.object(partition, "find_padding", return_value=None):
            expected = Executor(graph, threads=1).run(c.arrays)
        executor = Executor(graph, threads=c.between(1, 3))
        assert "live" in [step.kernel for step in executor.profile(c.arrays)]
        np.testing.assert_array_equal(executor.run(c.arrays), expected)


def test_a_hidden_token_is_never_read():
    c, mask = Case(0), np.float32([0, 0, 0, -np.inf]).reshape(1, 1, 1, 4)
    executor = Executor(c.graph([first_tokens(c, encoder(c, mask, 1, 4))]))
    expected = executor.run(c.arrays)
    c.arrays[0][0, 3] = 3e38  # Its keys overflow, which would make NaN of every score.
    np.testing.assert_array_equal(executor.run(c.arrays), expected)


def skipping(c, *results):
    padding = find_padding(c.graph(list(results)).body.nodes)
    return len(padding.rows) if padding else 0


@pytest.mark.parametrize(
    ("head", "operators"),
    [
        (first_tokens, 10),
        # Where every token is read, only the keys and values of hidden tokens are not.
        (lambda c, x: x, 4),
        (lambda c, x: c("mean", x, axes=(1,)), 4),
        (lambda c, x: first_tokens(c, c("softmax", x, axis=1)), 4),
    ],
)
def test_only_what_no_result_depends_on_is_skipped(head, operators):
    c = Case(1)
    assert skipping(c, head(c, encoder(c, np.zeros((2, 1, 1, 9), np.float32), 2, 9))) == operators


def test_causal_attention_is_left_alone():
    c = Case(2)
    x = encoder(c, np.zeros((2, 1, 1, 9), np.float32), 2, 9, causal=True)
    assert skipping(c, first_tokens(c, x)) == 0
