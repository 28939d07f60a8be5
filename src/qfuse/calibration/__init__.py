"""Watches a float graph run, and chooses the numbers of its quantized form."""

from qfuse.calibration.calibrator import Calibrator, Conversion

__all__ = ["Calibrator", "Conversion"]
