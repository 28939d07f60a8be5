"""Quantizes Silero's voice detector on the start of a recording, and finds the speech in it.

pip install silero-vad
python examples/voice_detection.py speech.wav
"""

import argparse
import tempfile
import wave
from pathlib import Path

import numpy as np
import silero_vad
import torch

import qfuse

RATE, CHUNK = 16000, 512


def read_chunks(path: Path) -> np.ndarray:
    """The recording as calls of the detector: chunks of 32 ms, in batches of one."""
    with wave.open(str(path)) as file:
        if (file.getframerate(), file.getnchannels(), file.getsampwidth()) != (RATE, 1, 2):
            raise SystemExit(f"{path} must be mono, with 16-bit samples at 16 kHz.")
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2") / np.float32(32768)
    return samples[: len(samples) // CHUNK * CHUNK].reshape(-1, 1, CHUNK)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recording", type=Path)
    parser.add_argument("--seconds", type=float, default=20, help="How much to calibrate on.")
    arguments = parser.parse_args()
    chunks, model = read_chunks(arguments.recording), silero_vad.load_silero_vad()

    first = torch.from_numpy(chunks[: int(arguments.seconds * RATE / CHUNK)])
    quantized = qfuse.quantize(model, [(chunk, RATE) for chunk in first])
    with tempfile.TemporaryDirectory() as folder:
        quantized.save(Path(folder) / "vad.qf")
        detector = qfuse.runtime.load(Path(folder) / "vad.qf", threads=1)

    speech = np.array([detector(chunk, RATE).item() > 0.5 for chunk in chunks])
    edges = np.flatnonzero(np.diff(speech, prepend=False, append=False)) * CHUNK / RATE
    for start, end in edges.reshape(-1, 2):
        print(f"Speech from {start:6.2f} s to {end:6.2f} s")
    with torch.no_grad():
        expected = np.array([model(chunk, RATE).item() > 0.5 for chunk in torch.from_numpy(chunks)])
    print(f"{np.mean(speech == expected):.1%} of the decisions are the float model's.")


if __name__ == "__main__":
    main()
