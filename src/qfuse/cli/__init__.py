"""The `qfuse` command."""

import io
import sys
import warnings
from collections.abc import Sequence

from qfuse.cli.commands import app
from qfuse.cli.messages import note
from qfuse.errors import QfuseError
from qfuse.extras import missing_extra


def main(arguments: Sequence[str] | None = None) -> None:
    """Exits with 0, with 1 on bad input, 2 on bad usage or 130 on Ctrl-C."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A text may not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: note(f"Warning: {message}")
        try:
            try:
                app(arguments, prog_name="qfuse")
            except ModuleNotFoundError as error:
                raise missing_extra(error) from None
        except QfuseError as error:
            note(f"Error: {error}")
        except OSError as error:
            note(
                f"Error: {error.filename}: {error.strerror}."
                if error.filename
                else f"Error: {error}"
            )
    sys.exit(1)
