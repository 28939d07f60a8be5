"""Silero's voice detector against its own ONNX file: python -m benchmarks.streaming speech.wav"""

import argparse
import importlib.util
import itertools
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch

import qfuse
from benchmarks.timing import median_latencies
from examples.voice_detection import CHUNK, RATE, read_chunks

CALIBRATION_CHUNKS, CONTEXT, TURNS = 20 * RATE // CHUNK, 64, 5


class OnnxDetector:
    """The least that a caller must do around the file: carry its state and the last samples."""

    def __init__(self, path: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(path, options)
        self.state = np.zeros((2, 1, 128), np.float32)
        self.samples = np.zeros((1, CONTEXT + CHUNK), np.float32)
        self.rate = np.array(RATE)

    def __call__(self, chunk: np.ndarray, rate: int) -> Any:
        self.samples = np.concatenate([self.samples[:, -CONTEXT:], chunk], 1)
        inputs = {"input": self.samples, "state": self.state, "sr": self.rate}
        probability, self.state = self.session.run(None, inputs)
        return probability


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recording", type=Path, help="Over 20 s, mono, 16-bit, at 16 kHz.")
    parser.add_argument("--data", type=Path, help="The `data` folder of a release of silero-vad.")
    arguments = parser.parse_args()
    package: Any = importlib.util.find_spec("silero_vad")
    data = arguments.data or Path(package.origin).parent / "data"
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)

    chunks, model = read_chunks(arguments.recording), torch.jit.load(data / "silero_vad.jit")
    calibration = [(chunk, RATE) for chunk in torch.from_numpy(chunks[:CALIBRATION_CHUNKS])]
    module = qfuse.quantize(model, calibration, threads=1)
    with tempfile.TemporaryDirectory() as folder:
        module.save(Path(folder) / "vad.qf")
        runtime = qfuse.runtime.load(Path(folder) / "vad.qf", threads=1)
    arrays = chunks[CALIBRATION_CHUNKS:]
    detectors: dict[str, tuple[Any, Any]] = {
        "PyTorch, float": (model, torch.from_numpy(arrays)),
        "ONNX Runtime, float": (OnnxDetector(data / "silero_vad.onnx"), arrays),
        "qfuse, module": (module, torch.from_numpy(arrays)),
        "qfuse.runtime": (runtime, arrays),
    }
    decisions = {
        name: np.array([detector(chunk, RATE).item() > 0.5 for chunk in stream])
        for name, (detector, stream) in detectors.items()
    }

    def next_call(detector: Any, stream: Any) -> Any:
        endless = itertools.cycle(list(stream))
        return lambda: detector(next(endless), RATE)

    seconds = median_latencies({name: next_call(*pair) for name, pair in detectors.items()}, TURNS)
    print(f"{'':20} {'µs a chunk':>10} {'decisions as in float':>22} (of {len(arrays)})")
    for name, made in decisions.items():
        agreement = np.mean(made == decisions["PyTorch, float"])
        print(f"{name:20} {seconds[name] * 1e6:10.1f} {agreement:22.1%}")


if __name__ == "__main__":
    main()
