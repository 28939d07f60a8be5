"""Files that version 1 wrote. They are never written again: every release must still run them.

Their expected outputs are those of the reference operators. `bits.json` has a SHA-256 of the
kernels' own outputs, which every platform must give.
"""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest

from qfuse import format as file
from qfuse import runtime
from qfuse.runtime import plan
from qfuse.runtime.executor import Executor

FILES = sorted((Path(__file__).parent / "version1").glob("*.qf"))
BITS = json.loads(FILES[0].with_name("bits.json").read_bytes())


def recorded(path, kind):
    with np.load(path.with_suffix(".npz")) as arrays:
        return [arrays[name] for name in arrays.files if name.startswith(kind)]


def digest(outputs):
    """CPUs differ in which NaN they make, and in nothing else."""
    arrays = (np.where(np.isnan(y), np.nan, y) if y.dtype.kind == "f" else y for y in outputs)
    return hashlib.sha256(b"".join(y.tobytes() for y in arrays)).hexdigest()


def test_the_files_use_every_operator_of_version_1():
    used = {node.op for path in FILES for node in file.read_graph(path).walk()}
    assert len(used) == 75


@pytest.mark.parametrize("isa", runtime.isas())
@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_an_old_file_gives_its_recorded_outputs(path, isa, monkeypatch):
    if path.stem == "fallback":
        pytest.importorskip("torch")
    monkeypatch.setattr(plan, "TASK_CYCLES", 200)  # Small tensors then split as large ones do.
    outputs = Executor(file.read_graph(path), threads=2, isa=isa).run(recorded(path, "input"))
    if path.stem != "fallback":  # Its bits are PyTorch's.
        assert digest(outputs) == BITS[path.stem]
    for output, expected in zip(outputs, recorded(path, "output"), strict=True):
        if path.stem.endswith("int8") and path.stem != "encoder_int8":  # Its norms are float.
            np.testing.assert_array_equal(output, expected, strict=True)
        else:
            np.testing.assert_allclose(output, expected, rtol=1e-5, atol=1e-5, strict=True)


def test_an_old_module_gives_its_bits_without_pytorch():
    path = FILES[0].parent / "modules/classifier.qf"
    model, (inputs,), (expected,) = runtime.load(path), *(recorded(path, k) for k in ("in", "out"))
    np.testing.assert_array_equal([model(x).logits for x in inputs], expected)


def test_an_old_file_keeps_its_signature_guards_and_metadata():
    path = FILES[0].with_name("signature.qf")
    model, (ids, mask) = runtime.load(path), recorded(path, "input")
    assert model({"ids": ids, 3: [mask, None]}, top=5).a.shape == (2, 5, 16)
    assert [guard.text for guard in model.graph.guards] == ["t <= 12"]
    np.testing.assert_equal(
        model.metadata, {"labels": {0: "cat"}, "pair": (1, [np.inf]), "table": np.arange(3)}
    )
