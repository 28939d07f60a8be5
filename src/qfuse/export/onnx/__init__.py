"""A lowered graph as ONNX in quantize/dequantize form."""

from qfuse.export.onnx.model import export_onnx, to_onnx

__all__ = ["export_onnx", "to_onnx"]
