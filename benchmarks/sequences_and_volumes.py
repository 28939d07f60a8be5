"""Recurrent layers and a 3-D U-Net beside ONNX Runtime.

`python -m benchmarks.sequences_and_volumes`. The weights are seeded and random.
"""

import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import onnxruntime
import torch
import typer
from onnxruntime import quantization as ort
from torch import nn

import qfuse.runtime
from benchmarks.__main__ import Threads, console
from benchmarks.architectures import UNet
from benchmarks.compare import Row, grid, snr_db
from benchmarks.timing import median_latencies

AGREES_DB = 20
CALIBRATION_BATCHES = 8


class Recurrent(nn.Module):
    def __init__(self, kind: type[nn.RNNBase], width: int = 512) -> None:
        super().__init__()
        self.layers = kind(width, width, num_layers=2)  # type: ignore[call-arg]

    def forward(self, x: torch.Tensor) -> Any:
        return self.layers(x)[0]


CASES: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "lstm-1": (partial(Recurrent, nn.LSTM), (100, 1, 512)),
    "lstm-16": (partial(Recurrent, nn.LSTM), (100, 16, 512)),
    "gru-1": (partial(Recurrent, nn.GRU), (100, 1, 512)),
    "gru-16": (partial(Recurrent, nn.GRU), (100, 16, 512)),
    "unet": (partial(UNet, 3, 1, [16, 32, 64], 3), (1, 1, 32, 32, 32)),
}


def peer_models(model: nn.Module, calibration: list[torch.Tensor], folder: Path) -> Iterator[Path]:
    """ONNX Runtime's forms: float, and int8 with weights of 8 bits and of 7."""
    source = folder / "float.onnx"
    with warnings.catch_warnings(action="ignore"):
        # This exporter writes ONNX's own LSTM and GRU, for which the runtime has fused kernels.
        torch.onnx.export(model, (calibration[0],), source, input_names=["x"], dynamo=False)
    yield source
    for bits in (8, 7):
        path = folder / f"{bits}-bit.onnx"
        weights = {"per_channel": True, "reduce_range": bits == 7}
        if isinstance(model, Recurrent):
            ort.quantize_dynamic(source, path, **weights)
        else:
            reader = _Reader(calibration)
            ort.quantize_static(
                source, path, reader, activation_type=ort.QuantType.QUInt8, **weights
            )
        yield path


class _Reader(ort.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, calibration: list[torch.Tensor]) -> None:
        self.feeds = ({"x": batch.numpy()} for batch in calibration)

    def get_next(self) -> Any:
        return next(self.feeds, None)


def prepare(name: str, threads: int) -> tuple[dict[str, Callable[[], Any]], Any]:
    """Each runner's call on an input that calibration did not see, and the float result."""
    torch.manual_seed(0)
    make, shape = CASES[name]
    model = make().eval()
    x, *calibration = (torch.randn(shape) for _ in range(1 + CALIBRATION_BATCHES))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        qfuse.quantize(model, calibration).save(f"{folder}/model.qf")
        ours = qfuse.runtime.load(f"{folder}/model.qf", threads=threads)
        calls: dict[str, Callable[[], Any]] = {"qfuse": partial(ours, x.numpy())}
        for path in peer_models(model, calibration, Path(folder)):
            session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
            calls[f"onnxruntime {path.stem}"] = partial(_first_output, session, x.numpy())
        return calls, model(x).numpy()


def _first_output(session: Any, x: Any) -> Any:
    return session.run(None, {"x": x})[0]


def main(
    cases: Annotated[str, typer.Option(help="Names, joined by commas.")] = ",".join(CASES),
    threads: Threads = 2,
    turns: Annotated[int, typer.Option(min=1)] = 5,
) -> None:
    """Latency and signal-to-noise ratio, and the ratio to the fastest peer that agrees."""
    for name in cases.split(","):
        calls, expected = prepare(name, threads)
        latencies = median_latencies(calls, turns)
        rows: dict[str, Row] = {
            runner: {"latency_ms": 1e3 * latencies[runner], "snr_db": snr_db(expected, call())}
            for runner, call in calls.items()
        }
        ours = latencies.pop("qfuse")
        best = min(time for peer, time in latencies.items() if rows[peer]["snr_db"] >= AGREES_DB)
        console.print(grid(f"{name}: {threads} threads", rows, f"Speed ratio: {best / ours:.2f}"))


if __name__ == "__main__":
    typer.run(main)
