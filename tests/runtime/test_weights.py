"""A model holds each weight once, as its kernels read it, and can still give it back."""

import gc
import weakref

import numpy as np
import pytest
from support import specimens
from support.random_cases import Case

from qfuse import format as file
from qfuse import runtime
from qfuse.ir import QuantParams, constant
from qfuse.ops import Interpreter


def layers():
    """One for each way of packing: every microkernel, joined groups, and Winograd's method."""
    c = Case(0)
    results = []
    for kind in ("narrow", "full", "bell", "eighths"):
        for zero_point, shape in ((0, (130, 200)), (128, (37, 301)), (3, (5, 3))):
            x = c.tensor((6, shape[1]), None if kind == "eighths" else QuantParams(0.1, zero_point))
            results.append(c("linear", x, c.weights(shape, kind)))
    dense = [((40, 64, 3, 3), 1), ((12, 2, 3, 3), 6), ((6, 5, 4), 2), ((7, 3, 2, 3, 2), 1)]
    depthwise = [((24, 1, 3, 3), 24), ((5, 1, 2, 3), 5), ((6, 1, 3, 2, 3), 6)]
    for shape, groups in dense + depthwise:
        axes = len(shape) - 2
        x = c.tensor((1, shape[1] * groups, *[16] * axes), c.q())
        window = {"padding": ((1, 1),) * axes, "dilation": (1,) * axes, "groups": groups}
        results.append(c("conv", x, c.weights(shape, "bell"), stride=(1,) * axes, **window))
        spread = {"stride": (2,) * axes, "output_padding": (0,) * axes}
        results.append(c("conv_transpose", x, c.weights(shape, "bell"), **spread, **window))
    tiles = {"stride": (2, 3), "padding": ((0, 0),) * 2, "dilation": (1, 1), "groups": 1}
    x, weight = c.tensor((1, 5, 4, 4), c.q()), c.weights((3, 5, 2, 3), "bell")
    results.append(c("conv_transpose", x, weight, output_padding=(0, 0), **tiles))
    return c.graph(results), c.arrays


@pytest.mark.parametrize("isa", runtime.isas())
def test_packed_weights_replace_the_raw_ones_and_save_to_the_same_bytes(isa, monkeypatch):
    monkeypatch.setenv("QFUSE_ISA", isa)
    graph, arrays = layers()
    saved = file.to_bytes([graph])
    (graph,), _ = file.from_bytes(saved)
    raw = [weakref.ref(node["weight"].data) for node in graph.walk() if node.operator.is_layer]
    model = runtime.Model(graph)
    results = model(*arrays)
    gc.collect()
    assert not any(reference() is not None for reference in raw)
    assert file.to_bytes([model.graph]) == saved
    np.testing.assert_equal(runtime.Model(model.graph.copy())(*arrays), results)


@pytest.mark.parametrize("isa", runtime.isas())
@pytest.mark.parametrize("shape", [(3001, 301), (5, 3)])
def test_a_tied_table_is_read_from_its_layers_panels(isa, shape, monkeypatch):
    monkeypatch.setenv("QFUSE_ISA", isa)
    c = Case(0)
    weight = c.weights(shape, "narrow")
    ids = c.given([0, shape[0] - 1, 2, 2])
    rows = c("embedding", constant(weight.data, weight.quant), ids)
    logits = c("linear", c.tensor((6, shape[1]), QuantParams(0.1, 128)), weight)
    saved = file.to_bytes([c.graph([rows, logits])])
    (graph,), _ = file.from_bytes(saved)
    expected, model = Interpreter(graph).run(c.arrays), runtime.Model(graph)
    raw = weakref.ref(graph.body.nodes[0]["weight"].data)
    results = model(*c.arrays)
    gc.collect()
    kept = [item for item in model.executor.target.cache.values() if isinstance(item, list)]
    np.testing.assert_equal(list(results), expected)
    assert raw() is None
    assert (
        sum(array.nbytes for arrays in kept for array in arrays) < 1.1 * weight.data.nbytes + 1024
    )
    assert file.to_bytes([graph]) == saved


@pytest.mark.parametrize("name", specimens.SPECIMENS)
def test_a_model_that_has_run_saves_as_before(name):
    graph = specimens.build(name)
    saved, model = file.to_bytes([graph]), runtime.Model(graph)
    model.executor.run(specimens.example(graph))
    assert file.to_bytes([graph]) == saved


def test_a_file_may_be_overwritten_while_its_model_runs(tmp_path):
    graph, path = specimens.build("residual_int8"), tmp_path / "model.qf"
    file.write(path, [graph])
    model, arrays = runtime.load(path), specimens.example(graph)
    path.write_bytes(bytes(100))
    np.testing.assert_array_equal(model(*arrays), runtime.Model(graph)(*arrays))
