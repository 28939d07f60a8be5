"""A quantized module does not keep the float weights in memory."""

import gc
import tempfile
import tracemalloc

import numpy as np
import torch
from support.checks import noise
from torch import nn

import qfuse
from qfuse import ops

WIDTH = 512
FLOAT_BYTES = 2 * WIDTH * WIDTH * 4


def perceptron():
    layers = nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH)
    return nn.Sequential(*layers).eval()


def arrays_size():
    gc.collect()
    only_arrays = tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)
    return sum(t.size for t in tracemalloc.take_snapshot().filter_traces([only_arrays]).traces)


def assert_float_stages_run(quantized, x, expected):
    for stage in ("captured", "fused"):
        (actual,) = ops.Interpreter(quantized.graphs[stage]).run([x.numpy()])
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@torch.no_grad()
def test_the_float_weights_leave_memory_and_the_stages_still_run():
    model, x = perceptron(), noise(4, WIDTH)
    expected = model(x)
    prepared = qfuse.prepare(model, x)
    prepared(x)
    tracemalloc.start()
    try:
        quantized = qfuse.convert(prepared)
        del prepared
        assert arrays_size() < FLOAT_BYTES / 3
    finally:
        tracemalloc.stop()
    for graph in list(quantized.graphs.values())[:-1]:
        held = [v.data for node in graph.walk() for v in node.operands if v.data is not None]
        assert held
        assert all(type(array.base).__name__ == "mmap" for array in held)
    for weight in model.parameters():
        weight.zero_()
    assert_float_stages_run(quantized, x, expected)


@torch.no_grad()
def test_without_a_temporary_folder_the_stages_stay_in_memory(monkeypatch, tmp_path):
    model, x = perceptron(), noise(4, WIDTH)
    prepared = qfuse.prepare(model, x)
    prepared(x)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    assert_float_stages_run(qfuse.convert(prepared), x, model(x))
