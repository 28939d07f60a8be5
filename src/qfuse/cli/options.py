"""Arguments that several commands share."""

import os
from pathlib import Path
from typing import Annotated

import typer

from qfuse.errors import QfuseError

_TEXT = "Text files"

ModelFile = Annotated[Path, typer.Argument(metavar="MODEL.qf", help="From `qfuse quantize`.")]
FloatModel = Annotated[
    str | None,
    typer.Option("--model", help="The float model, as for `quantize`, if its Python must run."),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Threads = Annotated[
    int | None, typer.Option(min=1, help="How many threads to use.", show_default="every core")
]
Shapes = Annotated[
    list[str] | None,
    typer.Option(
        "--shape",
        metavar="1x3x224x224",
        help="The input's shape. Repeat it for inputs that differ.",
        show_default="one sample, as in calibration",
    ),
]
Columns = Annotated[
    list[str] | None,
    typer.Option(
        "--column",
        help="The column or JSON key of the text: its name, or its number in a file without a "
        "header. Twice for sentence pairs.",
        show_default="text, sentence or the like",
        rich_help_panel=_TEXT,
    ),
]
Encoding = Annotated[
    str | None,
    typer.Option(help="For a file that is not Unicode, such as cp1252.", rich_help_panel=_TEXT),
]


def check_output(output: Path, *inputs: str | Path) -> None:
    """Fails before the work is done, and never lets a result replace an input."""
    if output.is_dir():
        raise QfuseError(f"{output} is a folder. Name a file in it.")
    if not output.parent.is_dir():
        raise QfuseError(f"The folder {output.parent} does not exist. Make it first.")
    if not os.access(output.parent, os.W_OK):
        raise QfuseError(f"The folder {output.parent} is not writable. Choose another.")
    if output.exists() and any(os.path.exists(path) and output.samefile(path) for path in inputs):
        raise QfuseError(f"{output} is also an input. Choose another name for the output.")
