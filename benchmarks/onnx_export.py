"""How qfuse's ONNX export fares in other runtimes: `python -m benchmarks.onnx_export`."""

import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from benchmarks.__main__ import Cache, Data, Models, Requantize, Threads, _cases, console
from benchmarks.case import DEFAULT_CACHE, Case, first_output
from benchmarks.compare import Row, grid, snr_db
from benchmarks.data import batches
from benchmarks.runners import ORT_DYNAMIC_7, ORT_STATIC_7, QFUSE, Run
from benchmarks.timing import median_latencies

INTEGER_KERNELS = {"QLinearConv", "QGemm", "QLinearMatMul", "MatMulIntegerToFloat"}


def main(
    models: Models = "resnet18,distilbert,vit",
    data: Data = None,
    threads: Threads = 2,
    samples: Annotated[int, typer.Option(min=0, help="At most this many; 0 only times.")] = 1000,
    turns: Annotated[int, typer.Option(min=0, help="0 times nothing.")] = 9,
    openvino: Annotated[bool, typer.Option(help="Also run the export in OpenVINO.")] = True,
    requantize: Requantize = False,
    cache: Cache = DEFAULT_CACHE,
) -> None:
    """Accuracy and latency of the export, beside qfuse and ONNX Runtime's own int8 model."""
    for case in _cases(models, data, cache):
        own = ORT_DYNAMIC_7 if case.network.transformer else ORT_STATIC_7
        own.ensure(case, 1)
        QFUSE.ensure(case, 1, requantize)
        with exported(case) as folder:
            runs = {
                "qfuse": QFUSE.open(QFUSE.folder(case, 1), threads),
                "export in onnxruntime": own.open(folder, threads),
                own.name: own.open(own.folder(case, 1), threads),
            }
            caption = f"Integer kernels in onnxruntime: {integer_kernels(folder)}"
            if openvino:
                runs["export in openvino"] = open_in_openvino(folder, threads)
        rows = {name: quality(case, run, samples) for name, run in runs.items()}
        if turns:
            calls = {name: partial(run, case.example(1)) for name, run in runs.items()}
            for name, seconds in median_latencies(calls, turns).items():
                rows[name]["latency_ms"] = seconds * 1e3
        count = min(samples, len(case.float_outputs))
        console.print(
            grid(f"{case.network.title}: {threads} threads, {count} samples", rows, caption)
        )


@contextmanager
def exported(case: Case) -> Iterator[Path]:
    """A folder with the export of qfuse's cached model."""
    from qfuse.export.onnx import export_onnx
    from qfuse.format import read_graph

    with tempfile.TemporaryDirectory() as name:
        export_onnx(read_graph(QFUSE.folder(case, 1) / "model.qf"), Path(name) / "model.onnx")
        yield Path(name)


def integer_kernels(folder: Path) -> str:
    """How many of the layers with weights ONNX Runtime's optimised graph runs on integers."""
    import onnx
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.optimized_model_filepath = str(folder / "optimised.onnx")
    onnxruntime.InferenceSession(folder / "model.onnx", options, providers=["CPUExecutionProvider"])
    fused = Counter(node.op_type for node in onnx.load(folder / "optimised.onnx").graph.node)
    written = onnx.load(folder / "model.onnx").graph
    dequantized = {node.output[0] for node in written.node if node.op_type == "DequantizeLinear"}
    layers = [node for node in written.node if node.op_type in ("Conv", "Gemm", "MatMul")]
    total = sum(node.input[1] in dequantized for node in layers)
    return f"{sum(fused[kernel] for kernel in INTEGER_KERNELS)} of {total} layers"


def open_in_openvino(folder: Path, threads: int) -> Run:
    import openvino

    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    model = openvino.Core().compile_model(folder / "model.onnx", "CPU", settings)
    return model.create_infer_request().infer


def quality(case: Case, run: Run, samples: int) -> Row:
    """Against the float model and the labels, on the first evaluation samples."""
    if not samples:
        return {}
    inputs = batches(case.evaluation, 1)[:samples]
    outputs = np.concatenate([first_output(run(batch)) for batch in inputs])
    expected, classes = case.float_outputs[:samples], outputs.argmax(1)
    row = {"snr_db": snr_db(expected, outputs), "agreement": np.mean(classes == expected.argmax(1))}
    if case.labels is not None:
        row["accuracy"] = np.mean(classes == case.labels[:samples])
    return row


if __name__ == "__main__":
    typer.run(main)
