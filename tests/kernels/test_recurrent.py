"""Recurrent layers. With int8 weights the kernels give the reference's bits."""

import numpy as np
import pytest
from support.random_cases import INT8, Case, cases

CELLS = {
    "lstm": ("lstm", 4, {}),
    "projected": ("lstm", 4, {}),
    "gru": ("gru", 3, {}),
    "gru_reset_first": ("gru", 3, {"linear_before_reset": False}),
    "tanh": ("rnn", 1, {}),
    "relu": ("rnn", 1, {"nonlinearity": "relu"}),
}


def draw(c, cell, kind, steps, batch, units, lengths=None):
    op, gates, attrs = CELLS[cell]
    width = c.edge() if cell == "projected" else units
    operands = [c.tensor((steps, batch, gates * units)), c.weights((gates * units, width), kind)]
    operands.append(c.tensor((batch, width)))
    if op == "lstm":
        operands.append(c.tensor((batch, units)))
        operands.append(c.weights((width, units), kind) if cell == "projected" else None)
    if op == "gru":
        operands.append(c.maybe_floats(units))
    lengths = None if lengths is None else c.given(lengths)
    return c(op, *operands, lengths, reverse=c.chance(), **attrs)


@pytest.mark.parametrize("cell", CELLS)
def test_any_sizes_and_lengths(check, cell):
    for c in cases(12):
        kind = c.pick("narrow", "narrow", "full", "float32")
        steps, batch = c.between(1, 4), c.pick(1, 1, 2, 7, 13)
        lengths = c.rng.integers(0, steps + 1, batch) if c.chance() else None
        results = draw(c, cell, kind, steps, batch, c.edge(), lengths)
        check(c, *results, kernel="recurrent", tolerance=0 if kind in INT8 else 1e-5)


@pytest.mark.parametrize("batch", [1, 4, 53])
def test_wide_layers_and_many_sequences(check, batch):
    for c, cell in zip(cases(2, seed=batch), ("lstm", "gru"), strict=True):
        check(c, *draw(c, cell, "bell", 3, batch, 261, c.rng.integers(1, 4, batch)))


def test_no_sequences(check):
    c = Case(0)
    check(c, *draw(c, "lstm", "narrow", 2, 0, 5))


@pytest.mark.parametrize("length", [-1, 4, 2**40])
def test_a_length_outside_the_sequence(check, length):
    c = Case(0)
    check.refuses(c, draw(c, "gru", "narrow", 3, 2, 5, np.array([1, length]))[0], "out of range")
