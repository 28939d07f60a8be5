"""Runs exported graphs in ONNX Runtime and OpenVINO, and tells what they made of them."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
from support.snr import snr_db

from qfuse import ops
from qfuse.export.onnx import to_onnx


def checked(graph):
    ops.verify(graph)
    model = to_onnx(graph)
    onnx.checker.check_model(model, full_check=True)
    return model.SerializeToString()


def session(model, optimise=True, save_to=None):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if save_to:
        options.optimized_model_filepath = str(save_to)
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def run(runner, arrays):
    names = [described.name for described in runner.get_inputs()]
    return runner.run(None, dict(zip(names, arrays, strict=True)))


def kernels(model, folder):
    """How often each operator stands in ONNX Runtime's optimised graph, subgraphs included."""

    def walk(graph):
        for node in graph.node:
            yield node.op_type
            for attribute in node.attribute:
                yield from walk(attribute.g)

    session(model, save_to=folder / "optimised.onnx")
    return Counter(walk(onnx.load(folder / "optimised.onnx").graph))


def skip_unless_openvino_reads(graph):
    if any(node.op in ("lstm", "gru", "rnn") for node in graph.walk()):
        pytest.skip("OpenVINO refuses a Scan whose body reads weights from outside")


def compile_in_openvino(model):
    core = pytest.importorskip("openvino").Core()
    settings = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
    return core.compile_model(core.read_model(model), "CPU", settings)


def openvino_precisions(compiled):
    """The dtype in which each convolution and linear layer reads its input."""
    layers = [op.get_rt_info() for op in compiled.get_runtime_model().get_ordered_ops()]
    return [
        layer["runtimePrecision"].astype(str)
        for layer in layers
        if layer["layerType"].astype(str) in ("Convolution", "FullyConnected")
    ]


def assert_agrees(graph, arrays, results, min_db):
    expected = ops.Interpreter(graph).run(arrays)
    for index, (want, got) in enumerate(zip(expected, results, strict=True)):
        assert (got.dtype, got.shape) == (want.dtype, want.shape), index
        if want.dtype == np.float32:
            assert snr_db(want, got) >= min_db, index
        else:
            np.testing.assert_array_equal(got, want)
