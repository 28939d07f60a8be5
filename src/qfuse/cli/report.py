"""`qfuse report`."""

from pathlib import Path
from typing import Annotated

import typer

import qfuse
from qfuse.cli.data import BATCH_SIZE, SAMPLES, Data
from qfuse.cli.messages import note, print_json
from qfuse.cli.options import Columns, Encoding, Json, ModelFile, Threads, check_output
from qfuse.errors import QfuseError


def report(
    model_file: ModelFile,
    html: Annotated[Path | None, typer.Option(help="Also write the report as a page.")] = None,
    model: Annotated[
        str | None,
        typer.Option(help="The float model, as for `quantize`."),
    ] = None,
    data: Annotated[
        Path | None, typer.Option(help="Inputs: adds error and time per layer.")
    ] = None,
    samples: Annotated[int, typer.Option(min=1, help="Use at most this many samples.")] = SAMPLES,
    threads: Threads = None,
    as_json: Json = False,
    columns: Columns = None,
    encoding: Encoding = None,
) -> None:
    """Show each step of a quantized model: what was fused, and what stays in float and why."""
    if data is not None and model is None:
        raise QfuseError("--data needs --model, the float model to compare with.")
    if html is not None:
        check_output(html, model_file, *filter(None, [model, data]))
    found = Data.find(data, columns or (), encoding) if data else None

    from qfuse.cli.sources import load_source

    source = load_source(model) if model else None
    quantized = qfuse.load(model_file, model=source.model if source else None, threads=threads)
    if source and found:
        batches = source.batches(found, quantized.metadata, samples, BATCH_SIZE)
        result = quantized.report(model=source.model, data=batches)
    else:
        result = quantized.report()
    if html is not None:
        result.save_html(html)
        note(f"Wrote {html}.")
    if as_json:
        print_json(result.to_dict())
    else:
        print(result)
