"""PyTorch to graph. The only place that knows ATen's spellings and in-place forms."""

from qfuse.capture.borrowing import borrowed
from qfuse.capture.builder import Builder, Translation
from qfuse.capture.errors import NotExportable, Unsupported
from qfuse.capture.models import as_module, capture
from qfuse.capture.translator import translate

__all__ = [
    "Builder", "NotExportable", "Translation", "Unsupported", "as_module", "borrowed", "capture",
    "translate",
]  # fmt: skip
