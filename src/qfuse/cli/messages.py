"""Results go to standard output, and everything else to standard error."""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Any, TypeVar

from qfuse.errors import QfuseError
from qfuse.extras import missing_extra

T = TypeVar("T")


def note(message: str) -> None:
    print(message, file=sys.stderr)


def print_json(result: Any) -> None:
    print(json.dumps(result, indent=2))


def progress(items: Sequence[T], description: str) -> Iterable[T]:
    """`items`, with a progress bar if there are several and a terminal to show it."""
    if len(items) < 2 or not sys.stderr.isatty():
        return items
    from rich.console import Console
    from rich.progress import track

    return track(items, description, console=Console(stderr=True), transient=True)


@contextmanager
def foreign(failure: str, remedy: str = "") -> Iterator[None]:
    """Around another library's or the user's code, which may print and may raise anything."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except QfuseError:
        raise
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and missing_extra(error) is not error:
            raise
        cause = next(iter(str(error).strip().splitlines()), "").rstrip(".")
        message = f"{failure} ({type(error).__name__}: {cause}). {remedy}"
        raise QfuseError(message.strip()) from error
