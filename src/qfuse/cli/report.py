"""`qfuse report`."""

from pathlib import Path
from typing import Annotated

import typer

import qfuse
from qfuse import runtime
from qfuse.cli import feeding
from qfuse.cli.data import Data
from qfuse.cli.messages import note, print_json
from qfuse.cli.options import Columns, Encoding, Json, ModelFile, Threads, check_output
from qfuse.cli.quantize import BATCH_SIZE, SAMPLES, TensorBatches
from qfuse.errors import QfuseError


def report(
    model_file: ModelFile,
    html: Annotated[Path | None, typer.Option(help="Also write the report as a page.")] = None,
    model: Annotated[
        str | None,
        typer.Option(help="The float model, as for `quantize`: adds error and time per layer."),
    ] = None,
    data: Annotated[Path | None, typer.Option(help="Inputs to compare the two models on.")] = None,
    samples: Annotated[int, typer.Option(min=1, help="Use at most this many samples.")] = SAMPLES,
    threads: Threads = None,
    as_json: Json = False,
    columns: Columns = None,
    encoding: Encoding = None,
) -> None:
    """Show each step of a quantized model: what was fused, and what stays in float and why."""
    if (model is None) != (data is None):
        raise QfuseError("--model and --data go together: give both, or neither.")
    if html is not None:
        check_output(html, model_file, *filter(None, [model, data]))
    if model is None or data is None:
        result = qfuse.load(model_file, threads=threads).report()
    else:
        saved = runtime.load(model_file)
        found = feeding.samples_for(saved, Data.find(data, columns or (), encoding))
        fixed = feeding.fixed_batch_size(saved)
        batches = TensorBatches(found, samples, fixed or BATCH_SIZE, whole=bool(fixed))

        from qfuse.cli.sources import load_source

        original = load_source(model).model
        result = qfuse.load(model_file, threads=threads).report(model=original, data=batches)
    if html is not None:
        result.save_html(html)
        note(f"Wrote {html}.")
    if as_json:
        print_json(result.to_dict())
    else:
        print(result)
