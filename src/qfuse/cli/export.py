"""`qfuse export`."""

import sys
from contextlib import redirect_stdout
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

import qfuse
from qfuse import runtime
from qfuse.cli import feeding
from qfuse.cli.data import mapped
from qfuse.cli.messages import print_json
from qfuse.cli.options import Json, ModelFile, Shapes, check_output
from qfuse.errors import QfuseError
from qfuse.extras import require


class Format(StrEnum):
    ONNX = "onnx"
    C = "c"


def export(
    model_file: ModelFile,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="An .onnx file, or a folder for C.")
    ],
    form: Annotated[
        Format | None,
        typer.Option("--format", help="What to write.", show_default="by the output's name"),
    ] = None,
    name: Annotated[str, typer.Option(help="For C: the prefix of files and functions.")] = "model",
    shapes: Shapes = None,
    as_json: Json = False,
    max_ram: Annotated[
        int | None, typer.Option(help="For C: the most bytes that the arena may take.")
    ] = None,
    integer_outputs: Annotated[
        bool, typer.Option("--integer-outputs", help="For C: add an entry point that gives codes.")
    ] = False,
) -> None:
    """Write a quantized model as ONNX, or as freestanding C for fixed shapes."""
    if form is None and output.suffix.lower() != ".onnx":
        raise QfuseError(f"Name an .onnx file, or add --format c to write C into {output}.")
    if form is Format.C:
        if output.is_file():
            raise QfuseError(f"{output} is a file. C is written into a folder.")
        example: Any = feeding.made_up(runtime.load(model_file), shapes or ())
        if not isinstance(model := qfuse.load(model_file), runtime.Model):
            example = mapped(require("torch").from_numpy, example)
        with redirect_stdout(sys.stderr if as_json else sys.stdout):  # Its flash and RAM needs.
            model.export_c(
                output, name=name, example=example, max_ram=max_ram, integer_outputs=integer_outputs
            )
        files = sorted(path for path in output.rglob("*") if path.is_file())
    else:
        if shapes:
            raise QfuseError("ONNX keeps the model's dynamic sizes, so --shape is for C only.")
        if max_ram is not None or integer_outputs:
            raise QfuseError("--max-ram and --integer-outputs are for C only.")
        check_output(output, model_file)
        qfuse.load(model_file).export_onnx(output)
        files = [output]
    if as_json:
        print_json({"format": form or Format.ONNX, "files": [str(path) for path in files]})
    else:
        print(f"Wrote {output}.")
