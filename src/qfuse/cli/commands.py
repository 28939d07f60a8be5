"""The list of commands."""

from importlib.metadata import version
from typing import Annotated

import typer

from qfuse.cli import bench, export, generate, quantize, report, run

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (
    quantize.quantize,
    run.run,
    generate.generate,
    bench.bench,
    report.report,
    export.export,
):
    app.command(no_args_is_help=True)(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"qfuse {version('qfuse')}")
        raise typer.Exit


@app.callback(epilog="Exit codes: 0 done, 1 bad input, 2 bad usage, 130 interrupted.")
def _options(
    _: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Turn a float PyTorch model into a fused int8 one, and run it."""
