"""The base of every error that bad input causes, and of every warning."""

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator
from contextvars import ContextVar

# The frames between a user's call and a warning.
_INSIDE = (os.path.dirname(__file__) + os.sep, contextlib.__file__)
_held: ContextVar[list[str] | None] = ContextVar("held", default=None)


class QfuseError(Exception):
    """Bad input. The message names the cause and the remedy."""


class QfuseWarning(UserWarning):
    """The result is usable, but perhaps not what was meant."""


def warn(message: str) -> None:
    """Points the warning at the user's own call."""
    if (held := _held.get()) is not None:
        if message not in held:
            held.append(message)
        return
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_INSIDE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, QfuseWarning, stacklevel=level)


class _WhileHeld(type):
    def __subclasscheck__(cls, category: type) -> bool:
        return _held.get() is not None and category is not QfuseWarning


class _Foreign(Warning, metaclass=_WhileHeld):
    """As a filter's category, it matches other libraries' warnings in a thread that holds ours."""


@contextlib.contextmanager
def held_warnings() -> Iterator[list[str]]:
    """Collects this thread's messages to `warn`, each once, and drops its other warnings.

    `warnings.catch_warnings` would take those of all threads, and two at once corrupt the filters.
    """
    held: list[str] = []
    filters, entry = warnings.filters, ("ignore", None, _Foreign, None, 0)
    assert isinstance(filters, list)
    filters.insert(0, entry)
    token = _held.set(held)
    try:
        yield held
    finally:
        _held.reset(token)
        with contextlib.suppress(ValueError):
            filters.remove(entry)
