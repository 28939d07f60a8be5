"""Signal-to-noise ratios in decibels, of arrays or tensors. It needs no PyTorch."""

import numpy as np


def snr_db(expected, actual):
    expected, actual = _doubles(expected), _doubles(actual)
    return _decibels(np.square(expected).mean(), np.square(actual - expected).mean())


def spread_snr_db(expected, actual):
    """The signal's mean does not count."""
    expected, actual = _doubles(expected), _doubles(actual)
    return _decibels(expected.var(), np.square(actual - expected).mean())


def _doubles(x):
    return np.asarray(x.detach().double() if hasattr(x, "detach") else x, np.float64)


def _decibels(signal, noise):
    return float(10 * np.log10(signal / noise)) if noise else np.inf
