"""The two ways in which capture gives up: on a whole model, or on one operator."""

from qfuse.errors import QfuseError


class NotExportable(QfuseError):
    """The model runs, but is not one graph: its Python depends on the data, say."""


class Unsupported(Exception):
    """No native operator computes this call, so PyTorch will. The message tells the report why."""


def need(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


def summary(error: BaseException) -> str:
    """The gist of one of PyTorch's long messages."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300].rstrip('. ')}" if lines else repr(error)
