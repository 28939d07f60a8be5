"""The benchmark commands."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from benchmarks import chart, compare, layers, limit, overheads
from benchmarks.case import DEFAULT_CACHE, Case
from benchmarks.data import BUILT_IN
from benchmarks.models import GROUPS, NETWORKS
from benchmarks.runners import QFUSE, peers

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
console = Console(markup=False, highlight=False)
console.width = max(console.width, shutil.get_terminal_size((140, 0)).columns)

Models = Annotated[str, typer.Option(help=f"Comma-separated: {', '.join([*GROUPS, *NETWORKS])}.")]
Data = Annotated[
    Path | None,
    typer.Option(
        envvar="QFUSE_BENCH_DATA",
        exists=True,
        file_okay=False,
        help=f"A folder with imagenet/ and sst2/. Without one: {BUILT_IN}.",
    ),
]
Cache = Annotated[Path, typer.Option(help="Where quantized models and their outputs are kept.")]
Threads = Annotated[int, typer.Option(min=1)]
Batch = Annotated[int, typer.Option(min=1)]
Turns = Annotated[int, typer.Option(min=1, help="How often each runner is timed.")]
Requantize = Annotated[bool, typer.Option(help="Replace qfuse's cached model.")]
Json = Annotated[Path | None, typer.Option("--json", help="Also write the results to this file.")]


@app.command("compare")
def compare_command(
    models: Models = "main",
    data: Data = None,
    threads: Threads = 2,
    batch: Batch = 1,
    turns: Turns = 9,
    requantize: Requantize = True,
    fresh: Annotated[bool, typer.Option(help="Replace the peers' cached models.")] = False,
    json_path: Json = None,
    cache: Cache = DEFAULT_CACHE,
) -> None:
    """Latency, accuracy, time to quantize and file size of qfuse, float and every peer."""
    results = []
    for case in _cases(models, data, cache):
        ours = compare.prepare(case, QFUSE, threads, requantize)
        results.append(
            compare.compare(
                case, ours, batch=batch, threads=threads, turns=turns, fresh=fresh, everyone=True
            )
        )
        _show(compare.table(results[-1]), json_path, results)


@app.command()
def latency(
    models: Models = "main",
    data: Data = None,
    threads: Threads = 2,
    batch: Batch = 1,
    turns: Turns = 5,
    requantize: Requantize = False,
    json_path: Json = None,
    cache: Cache = DEFAULT_CACHE,
) -> None:
    """Latency alone, beside the peers that agree with float. Quick once the cache is filled."""
    results = []
    for case in _cases(models, data, cache):
        QFUSE.ensure(case, batch, requantize)
        results.append(
            compare.compare(
                case, {}, batch=batch, threads=threads, turns=turns, fresh=False, everyone=False
            )
        )
        _show(compare.table(results[-1]), json_path, results)


@app.command()
def accuracy(
    models: Models = "main",
    data: Data = None,
    threads: Threads = 2,
    requantize: Requantize = True,
    cache: Cache = DEFAULT_CACHE,
) -> None:
    """Everything but latency, so the machine need not be quiet."""
    for case in _cases(models, data, cache):
        rows = {
            runner.name: compare.prepare(case, runner, threads, requantize and runner is QFUSE)
            for runner in [QFUSE, *peers(case.network)]
        }
        console.print(compare.grid(case.network.title, rows), "")


@app.command("layers")
def layers_command(
    models: Models = "resnet18",
    data: Data = None,
    threads: Threads = 2,
    batch: Batch = 1,
    repeats: Annotated[int, typer.Option(min=1)] = 21,
    steps: Annotated[bool, typer.Option(help="List each step, not only each kernel.")] = True,
    requantize: Requantize = False,
    cache: Cache = DEFAULT_CACHE,
) -> None:
    """Time and multiply-add rate of each step, and of each kernel."""
    for case in _cases(models, data, cache):
        QFUSE.ensure(case, batch, requantize)
        model = QFUSE.load(QFUSE.folder(case, batch), threads)
        profile = layers.profile(model, case.example(batch), repeats)
        title = case.network.title
        if steps:
            console.print(layers.table(title, profile, threads), "")
        console.print(layers.table(f"{title} by kernel", layers.by_kernel(profile), threads), "")


@app.command("limit")
def limit_command(
    models: Models = "main",
    data: Data = None,
    threads: Threads = 2,
    turns: Turns = 7,
    cache: Cache = DEFAULT_CACHE,
) -> None:
    """Each model's share of the rate of this CPU's bare int8 loop."""
    table = Table("model", "GMAC/s a thread", "bare loop", "share", box=None)
    for case in _cases(models, data, cache):
        QFUSE.ensure(case, 1)
        model = QFUSE.load(QFUSE.folder(case, 1), threads)
        ours, bare = limit.rates(model, case.example(1), threads, turns)
        table.add_row(case.network.title, f"{ours:.1f}", f"{bare:.1f}", f"{ours / bare:.0%}")
    console.print(table)


@app.command("overheads")
def overheads_command(
    data: Data = None, threads: Threads = 2, json_path: Json = None, cache: Cache = DEFAULT_CACHE
) -> None:
    """The cost of a call, a cold start, an idle model and fallback steps."""
    resnet = Case("resnet50", data, cache)
    figures = (
        overheads.idle(resnet, threads)
        | overheads.cold_start(resnet, threads)
        | overheads.call(threads)
        | overheads.fallback(threads)
    )
    table = Table(box=None, show_header=False)
    for name, value in figures.items():
        table.add_row(name, f"{value:8.2f}")
    _show(table, json_path, figures)


@app.command("chart")
def chart_command(
    results: Annotated[list[Path], typer.Argument(exists=True, help="Files from --json.")],
    output: Annotated[Path, typer.Option("--output", "-o")] = Path("speed.svg"),
) -> None:
    """Draws the speed ratios of `compare` or `latency` runs."""
    output.write_text(chart.svg([row for path in results for row in json.loads(path.read_text())]))


def _cases(models: str, data: Path | None, cache: Path) -> Iterator[Case]:
    names = [name for word in models.split(",") for name in GROUPS.get(word, [word])]
    if unknown := [name for name in names if name not in NETWORKS]:
        choices = ", ".join([*GROUPS, *NETWORKS])
        raise typer.BadParameter(f"{unknown[0]!r} is not one of {choices}.", param_hint="--models")
    if data is None:
        console.print(f"No --data folder: using {BUILT_IN}.")
    return (Case(name, data, cache) for name in names)


def _show(table: Table, json_path: Path | None, results: Any) -> None:
    console.print(table, "")
    if json_path is not None:
        json_path.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    app()
