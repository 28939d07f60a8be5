"""Bags of embeddings, and searches in sorted lists."""

import numpy as np
import pytest
from support.random_cases import Case, cases


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags(check, mode):
    for c in cases(15):
        table = c.weights((6, c.pick(c.edge(), 150)), c.pick("full", "float32"))
        count, last = c.between(0, 30), c.chance()
        offsets = [0, *sorted(c.between(0, count, c.between(0, 8))), *[count] * last]
        ids = c.given(c.rng.integers(0, 6, count))
        factors = c.tensor((count,)) if mode == "sum" and c.chance() else None
        attrs = {"mode": mode, "last_offset": last, "padding_id": c.pick(None, 0, 5)}
        check(c, c("embedding_bag", table, ids, c.given(offsets), factors, **attrs))


@pytest.mark.parametrize(
    ("ids", "offsets"),
    [
        ([0, 6], [0, 2]),
        ([0, -1], [0, 2]),
        ([0, 1], [1, 2]),
        ([0, 1], [0, 2, 1, 2]),
        ([0, 1], [0, 3, 2]),
        ([0, 1], [0, 3]),
        ([0, 1], [0, 1]),
    ],
)
def test_ids_and_offsets_out_of_range(check, ids, offsets):
    c = Case(0)
    operands = c.weights((6, 4), "full"), c.given(ids), c.given(offsets)
    check.refuses(c, c("embedding_bag", *operands, mode="mean", last_offset=True), "out of range")


@pytest.mark.parametrize("kind", ["eighths", "int64"])
def test_sorted_searches(check, kind):
    for c in cases(8):
        boundaries, right = np.sort(c.elements(c.between(0, 20), kind)), c.chance()
        x = c.elements(c.shape(), kind)
        (places,) = check(c, c("search_sorted", c.given(boundaries), c.given(x), right=right))
        assert (places == np.searchsorted(boundaries, x, "right" if right else "left")).all()
