"""The public functions for a model in ONNX form. None of it needs PyTorch."""

from qfuse.api.onnx.interface import INTERFACE
from qfuse.api.onnx.model import QuantizedModel
from qfuse.api.onnx.quantizing import float_model, from_quantized, quantize, tune

__all__ = ["INTERFACE", "QuantizedModel", "float_model", "from_quantized", "quantize", "tune"]
