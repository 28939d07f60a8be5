"""Rounding to 4 bits, against what theory gives for plainer quantizers."""

import numpy as np
import pytest

from qfuse.ops.weights import PAIR_LIMIT, pair_peaks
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
