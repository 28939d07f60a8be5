"""Runs a model's Python as it is, whatever `torch.compile` or `torch.cond` it holds."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch

_LOCK = threading.Lock()
_STANCES: list[Any] = []


@contextlib.contextmanager
def without_dynamo() -> Iterator[None]:
    """Dynamo's switch is global, so the last thread to leave resets it."""
    with _LOCK:
        _STANCES.append(_STANCES[0] if _STANCES else torch.compiler.set_stance("force_eager"))
    try:
        yield
    finally:
        with _LOCK:
            stance = _STANCES.pop()
            if not _STANCES:
                stance.__exit__(None, None, None)
