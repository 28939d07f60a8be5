"""The base of every error that bad input causes, and of every warning."""

import os
import sys
import warnings

_PACKAGE = os.path.dirname(__file__) + os.sep


class QfuseError(Exception):
    """Bad input. The message names the cause and the remedy."""


class QfuseWarning(UserWarning):
    """The result is usable, but perhaps not what was meant."""


def warn(message: str) -> None:
    """Points the warning at the user's own call."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, QfuseWarning, stacklevel=level)
