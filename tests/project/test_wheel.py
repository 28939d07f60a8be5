"""The main job with nothing but the `onnx` extra. Every platform's wheel has to pass this."""

import json
import os
import subprocess
import sys

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

NETWORK = """<ir_version: 10, opset_import: ["": 17]>
net (float[batch, 3, 16, 16] image) => (float[batch, 10] scores) {
    a = Conv<pads = [1, 1, 1, 1]>(image, first)
    b = Relu(a)
    c = Conv<strides = [2, 2]>(b, second)
    d = Tanh(c)
    e = Flatten(d)
    scores = MatMul(e, head)
}"""


def test_the_command_line_quantizes_runs_and_exports_an_onnx_model(tmp_path):
    rng, model = np.random.default_rng(0), onnx.parser.parse_model(NETWORK)
    for name, shape in {"first": (16, 3, 3, 3), "second": (8, 16, 3, 3), "head": (392, 10)}.items():
        weight = rng.standard_normal(shape, np.float32) / 8
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    folder = tmp_path / "modèle à part"
    folder.mkdir()
    onnx.save(model, folder / "net.onnx")
    seen, unseen = rng.random((2, 16, 3, 16, 16), np.float32)
    np.save(folder / "seen.npy", seen)
    np.save(folder / "unseen.npy", unseen)

    def qfuse(line):
        words = [folder / word[1:] if word[0] == "/" else word for word in line.split()]
        # A text file that is opened without an encoding would depend on the system's.
        strict = ["-X", "warn_default_encoding", "-W", "always::EncodingWarning"]
        done = subprocess.run(
            [sys.executable, *strict, "-m", "qfuse", *words],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=os.environ | {"PYTHONIOENCODING": "cp1252"},  # As a pipe has on Windows.
        )
        assert done.returncode == 0, done.stderr
        assert b"'encoding' argument" not in done.stderr
        return done.stdout

    qfuse("quantize /net.onnx -c /seen.npy -o /net.qf")
    results = json.loads(qfuse("run /net.qf /unseen.npy --json"))
    scores = np.array([next(iter(result["outputs"].values())) for result in results])
    (expected,) = ReferenceEvaluator(model).run(None, {"image": unseen})
    assert 10 * np.log10(expected.var() / np.square(scores - expected).mean()) > 30
    assert b"conv" in qfuse("report /net.qf").lower()
    qfuse("export /net.qf --format c -o /c")
    assert (folder / "c/qfuse_kernels/arguments.h").exists()
