"""PyTorch to graph. The only place that knows ATen's spellings and in-place forms."""

from qfuse.frontends.torch.builder import Builder, Translation
from qfuse.frontends.torch.errors import NotExportable, Unsupported
from qfuse.frontends.torch.models import as_module, capture, capture_borrowing
from qfuse.frontends.torch.translator import translate

__all__ = [
    "Builder", "NotExportable", "Translation", "Unsupported", "as_module", "capture",
    "capture_borrowing", "translate",
]  # fmt: skip
