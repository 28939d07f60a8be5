"""Quantizes a language model in one sweep over its layers, in little memory."""

from qfuse.quantization.language.calibrator import LanguageCalibrator, is_language_model

__all__ = ["LanguageCalibrator", "is_language_model"]
