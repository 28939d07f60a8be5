"""The two ways in which capture gives up: on a whole model, or on one operator."""

from qfuse.errors import QfuseError
from qfuse.ops.graph_builder import Unsupported, need

__all__ = ["NotExportable", "Unsupported", "need", "summary"]


class NotExportable(QfuseError):
    """The model runs, but is not one graph: its Python depends on the data, say."""


class HiddenState(NotExportable):
    """The model keeps something between calls where no copy of it reaches."""


def summary(error: BaseException) -> str:
    """The gist of one of PyTorch's long messages."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300].rstrip('. ')}" if lines else repr(error)
