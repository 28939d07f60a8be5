"""ONNX to graph. It needs the onnx package, and no PyTorch."""

from qfuse.frontends.onnx.capturing import OnnxModel

__all__ = ["OnnxModel"]
