"""The base of every error that bad input causes, and of every warning."""


class QfuseError(Exception):
    """Bad input. The message names the cause and the remedy."""


class QfuseWarning(UserWarning):
    """The result is usable, but perhaps not what was meant."""
