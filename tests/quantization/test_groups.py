"""Rounding to 4 bits, against what theory gives for plainer quantizers."""

import numpy as np
import pytest

from qfuse.ops.weights import PAIR_LIMIT, pair_peaks
from qfuse.quantization.codebooks import fit_codebooks
from qfuse.quantization.groups import GroupRounder
from qfuse.quantization.weights import choose_scales


# The best 16 fixed levels give 20.2 dB on a normal distribution, and 18.1 dB on Laplace's.
@pytest.mark.parametrize(("distribution", "least_db"), [("normal", 23.3), ("laplace", 22)])
def test_codebooks_beat_the_best_fixed_levels(distribution, least_db):
    rng = np.random.default_rng(0)
    rows = np.float32(getattr(rng, distribution)(size=(1024, 512)) * rng.uniform(1, 9, (1024, 1)))
    rounder = GroupRounder(rows, choose_scales(rows, paired=False), 32)
    codes = rounder.round_nearest()
    assert pair_peaks(codes).max() <= PAIR_LIMIT
    error = np.square(codes * rounder.scales[:, None] - rows).sum() / np.square(rows).sum()
    assert -10 * np.log10(error) > least_db


def test_codebooks_go_on_from_earlier_ones_only_if_those_suit():
    rng, ones = np.random.default_rng(0), np.ones(512, np.float32)

    def steps():
        return 19 * rng.standard_normal((512, 512), np.float32)

    first = books = fit_codebooks(steps(), 32, ones)
    for _ in range(12):
        books = fit_codebooks(steps(), 32, ones, books.levels)
    unseen = steps().reshape(-1, 32)
    fresh, trained = (
        np.square(b.nearest(unseen, b.choose(unseen, ones[:32])[:, None]) - unseen).mean()
        for b in (first, books)
    )
    assert trained < 0.99 * fresh
    narrow = steps() / 8
    alone, offered = (fit_codebooks(narrow, 32, ones, start) for start in (None, books.levels))
    assert np.array_equal(alone.levels, offered.levels)
