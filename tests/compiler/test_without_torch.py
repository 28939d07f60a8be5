"""The compiler on a graph that no framework made."""

import subprocess
import sys

import numpy as np
import pytest

from qfuse import QfuseError, compiler, quantization, runtime
from qfuse import format as file
from qfuse.ir import Block, Graph, Value, constant
from qfuse.ir.sizes import symbol
from qfuse.ops import expansions
from qfuse.ops.graph_builder import GraphBuilder

rng = np.random.default_rng(0)
FIRST, BIAS, SECOND = (rng.normal(size=s).astype("float32") for s in [(16, 32), 32, (32, 8)])


def perceptron():
    b, x = GraphBuilder(), Value("float32", (symbol("batch"), 16), name="x")
    hidden = b.add(expansions.matmul(b, x, constant(FIRST)), constant(BIAS))
    hidden = b.op("clamp", hidden, clamp=(0.0, np.inf))
    y = expansions.einsum(b, "bi,io->bo", [hidden, constant(SECOND)])
    return Graph.of(Block([x], b.nodes, [y]))


def batch(size):
    return rng.uniform(-1, 1, (size, 16)).astype("float32")


def quantize_save_and_run(path):
    lowered = compiler.quantize_graph(perceptron(), [[batch(64)] for _ in range(4)])["lowered"]
    assert [node.op for node in lowered.walk() if quantization.is_int8(node)].count("linear") == 2
    file.write(path, [lowered])
    x = batch(5)
    expected = np.maximum(x.astype("float64") @ FIRST + BIAS, 0) @ SECOND
    assert np.linalg.norm(runtime.load(path)(x) - expected) < 0.02 * np.linalg.norm(expected)


def test_a_graph_built_by_hand_is_quantized_saved_and_run_where_torch_cannot_be_imported(tmp_path):
    script = (
        "import runpy, sys; sys.modules.update(torch=None, sympy=None);"
        "runpy.run_path(sys.argv[1])['quantize_save_and_run'](sys.argv[2])"
    )
    subprocess.run([sys.executable, "-c", script, __file__, tmp_path / "model.qf"], check=True)


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "seen no calibration data"),
        ([[batch(2)], [batch(2) * np.nan]], "batch 1 .* has NaN in the input 'x'"),
        ([[batch(2)], [batch(2)[:, :3]]], "In calibration batch 1 .*'x'"),
    ],
)
def test_bad_calibration_is_refused(batches, message):
    with pytest.raises(QfuseError, match=message):
        compiler.quantize_graph(perceptron(), batches)
