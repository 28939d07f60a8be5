"""Models that come in as ONNX: `python -m benchmarks.onnx_import --help`."""

import functools
import json
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from rich.table import Table

import qfuse
from benchmarks import runners
from benchmarks.__main__ import Cache, Models, Requantize, Threads, Turns, console
from benchmarks.case import DEFAULT_CACHE, Case
from benchmarks.compare import snr_db
from benchmarks.data import Array, Batch, batches
from benchmarks.models import GROUPS
from benchmarks.onnx_tasks import TASKS, Run, Task, float_run
from benchmarks.timing import alternating_latencies, median_latencies

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
Data = Annotated[
    Path,
    typer.Option(
        envvar="QFUSE_BENCH_DATA",
        exists=True,
        help="A folder with imagenet/, sst2/, wikitext/, speech/speech.wav and models/.",
    ),
]
# The peers' quantizers hold every activation of every sample in memory.
_PEER_SAMPLES = 100


def _listed(run: Callable[[Batch], Any]) -> Run:
    def outputs(batch: Batch) -> list[Array]:
        result = run(batch)
        parts = result.values() if isinstance(result, Mapping) else result
        return [np.array(x) for x in ([result] if isinstance(result, np.ndarray) else parts)]

    return outputs


def _prepared(task: Task, folder: Path) -> Path:
    """ONNX Runtime's quantizer needs opset 13 for a scale per channel, and wants folded norms."""
    import onnx
    from onnxruntime.quantization.shape_inference import quant_pre_process

    model, path = onnx.load(task.path), folder / "prepared.onnx"
    if model.opset_import[0].version < 13:
        model = onnx.version_converter.convert_version(model, 13)
    onnx.save(model, converted := folder / "converted.onnx")
    quant_pre_process(converted, path, skip_symbolic_shape=True)
    return path


def _peers(task: Task, cache: Path, threads: int) -> Iterator[tuple[str, Callable[[Batch], Any]]]:
    """Every form of each peer that can be made and run, float included."""
    samples = functools.cache(lambda: task.batches("calibration"))

    def chosen() -> list[Batch]:
        return samples()[:: max(len(samples()) // _PEER_SAMPLES, 1)]

    def unchanged(folder: Path) -> None:
        shutil.copy(task.path, folder / "model.onnx")

    def by_onnx_runtime(form: runners.OnnxRuntime, folder: Path) -> None:
        form.quantize_file(_prepared(task, folder), chosen(), folder)

    def by_nncf(folder: Path) -> None:
        runners.OPENVINO.quantize_file(task.path, chosen(), folder, task.transformer)

    forms = [runners.ORT_STATIC_8, runners.ORT_STATIC_7]
    forms += [runners.ORT_DYNAMIC_8, runners.ORT_DYNAMIC_7] if task.transformer else []
    makers: list[tuple[str, runners.Quantizer, Callable[[Path], None]]] = [
        ("onnxruntime-float", runners.ORT_STATIC_8, unchanged),
        *((form.name, form, functools.partial(by_onnx_runtime, form)) for form in forms),
        ("openvino-float", runners.OPENVINO, unchanged),
        ("openvino-int8", runners.OPENVINO, by_nncf),
    ]
    for name, runner, make in makers:
        folder = cache / name
        try:
            if not (folder / "done").exists():
                folder.mkdir(parents=True, exist_ok=True)
                make(folder)
                (folder / "done").touch()
            yield name, runner.open(folder, threads)
        except Exception as error:
            console.print(f"{name} fails: {str(error).strip()[:200]}")


def _snrs(run: Run, reference: Run, evaluation: list[Batch]) -> list[float]:
    """For each output: its energy about its mean over the error's, pooled over the samples."""
    sums: Any = 0
    for batch in evaluation:
        pairs = [(np.float64(y), x) for x, y in zip(run(batch), reference(batch), strict=True)]
        sums += np.array([[y.size, y.sum(), (y**2).sum(), ((x - y) ** 2).sum()] for y, x in pairs])
    return [
        10 * np.log10((power - total**2 / n) / max(noise, 1e-30)) for n, total, power, noise in sums
    ]


def _remembered(run: Run) -> Run:
    results: dict[int, Any] = {}

    def once(batch: Batch) -> Any:
        if (key := hash(tuple(x.tobytes() for x in batch.values()))) not in results:
            results[key] = run(batch)
        return results[key]

    return once


def _accuracy(task: Task, run: Callable[[Batch], Any], reference: Run, record: Path | None) -> Any:
    """Two cells of the table, which are kept in `record`."""
    if record and record.exists():
        return json.loads(record.read_text())
    remembered = _remembered(_listed(run))
    snrs = _snrs(remembered, reference, task.batches("evaluation"))
    cells = [", ".join(f"{snr:.1f}" for snr in snrs), f"{task.kept(remembered, reference):.1%}"]
    if record:
        record.write_text(json.dumps(cells))
    return cells


@app.command()
def files(
    data: Data,
    models: Annotated[str, typer.Option(help="Comma-separated.")] = ",".join(TASKS),
    threads: Threads = 2,
    turns: Turns = 5,
    requantize: Requantize = True,
    accuracy: Annotated[bool, typer.Option(help="Measure the error and the task's result.")] = True,
    latency: Annotated[bool, typer.Option(help="Time each runner.")] = True,
    cache: Cache = DEFAULT_CACHE,
) -> None:
    """Published ONNX files: error, task result and latency beside ONNX Runtime and OpenVINO."""
    for name in models.split(","):
        task, folder = TASKS[name](data), cache / "onnx" / name
        folder.mkdir(parents=True, exist_ok=True)
        if requantize or not (folder / "model.qf").exists():
            calibration, start = task.batches("calibration"), time.process_time()
            qfuse.quantize(task.path, calibration, threads=threads).save(folder / "model.qf")
            console.print(f"Quantized {name} in {time.process_time() - start:.0f} s of CPU time.")
        runs = {"qfuse": qfuse.load(folder / "model.qf", threads=threads)}
        runs |= dict(_peers(task, folder, threads))
        reference = _remembered(float_run(task.path))
        rows: dict[str, list[str]] = {runner: [] for runner in runs}
        table = Table(name, box=None)
        if accuracy:
            table.add_column("SNR dB")
            table.add_column(task.measure)
            for runner, run in runs.items():
                record = folder / runner / "accuracy.json"
                rows[runner] += _accuracy(
                    task, run, reference, None if runner == "qfuse" else record
                )
        if latency:
            table.add_column("ms")
            table.add_column("times qfuse's")
            example = task.batches("evaluation")[0]
            calls = {runner: functools.partial(run, example) for runner, run in runs.items()}
            times = median_latencies(calls, turns)
            for runner, seconds in times.items():
                rows[runner] += [f"{seconds * 1e3:.3f}", f"{seconds / times['qfuse']:.2f}"]
        for runner, cells in rows.items():
            table.add_row(runner, *cells)
        console.print(table, "")


class _Imported(runners.Qfuse):
    """From the file that the peers start from."""

    def warm_up(self, case: Case, batch: int) -> None:
        case.onnx(batch)

    def quantize(self, case: Case, batch: int, folder: Path) -> None:
        qfuse.quantize(case.onnx(1), batches(case.calibration, 1)).save(folder / "model.qf")


@app.command()
def networks(
    data: Data,
    models: Models = "main",
    threads: Threads = 2,
    turns: Turns = 5,
    requantize: Annotated[bool, typer.Option(help="Replace the cached imported model.")] = True,
    cache: Cache = DEFAULT_CACHE,
) -> None:
    """The benchmark's networks, quantized from PyTorch and from their export to ONNX.

    The direct models and their outputs are those that `python -m benchmarks compare` has cached.
    """
    table = Table("network", "direct ms", "imported ms", "direct dB", "imported dB", box=None)
    forms = runners.QFUSE, _Imported("qfuse-imported")
    for name in GROUPS.get(models) or models.split(","):
        case = Case(name, data, cache)
        forms[1].ensure(case, 1, requantize)
        snrs = [snr_db(case.float_outputs, form.outputs(case, threads)) for form in forms]
        runs = {form.name: form.open(form.folder(case, 1), threads) for form in forms}
        calls = {runner: functools.partial(run, case.example(1)) for runner, run in runs.items()}
        times = [f"{seconds * 1e3:.2f}" for seconds in alternating_latencies(calls, turns).values()]
        table.add_row(case.network.title, *times, *(f"{snr:.1f}" for snr in snrs))
    console.print(table)


if __name__ == "__main__":
    app()
