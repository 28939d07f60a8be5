"""16-bit activations in ONNX Runtime, against the reference operators."""

import numpy as np
import pytest
from support import specimens
from support.onnx_runs import (
    assert_agrees,
    checked,
    compile_in_openvino,
    run,
    session,
    skip_unless_openvino_reads,
)

from qfuse.ir import ChannelQuantParams, Graph, constant

BUILDS = specimens.wide_builds()
# These have steps that always read 8 bits, where a tie may round the other way.
PARTLY_8_BITS = ("mixed", "encoder", "sequence", "pointwise", "recurrent")


def least_db(name):
    return 30 if any(word in name for word in PARTLY_8_BITS) else 65


@pytest.mark.parametrize("optimise", [False, True])
@pytest.mark.parametrize("name", BUILDS)
def test_specimen(name, optimise):
    graph = BUILDS[name]()
    arrays = specimens.example(graph)
    assert_agrees(graph, arrays, run(session(checked(graph), optimise), arrays), least_db(name))


@pytest.mark.slow
@pytest.mark.parametrize("name", BUILDS)
def test_specimen_in_openvino(name):
    graph = BUILDS[name]()
    skip_unless_openvino_reads(graph)
    arrays = specimens.example(graph)
    results = compile_in_openvino(checked(graph))(arrays).to_tuple()
    assert_agrees(graph, arrays, results, least_db(name))


@pytest.mark.parametrize("op", ["conv", "conv_transpose", "linear"])
def test_a_bias_far_beyond_an_int32_of_the_sums_steps_is_kept(op):
    s = specimens.Sketch(np.random.default_rng(0), codes=True, bits=(16,))
    shape = (2, 4) if op == "linear" else (2, 4, 3)
    weight = s.weight(*shape)
    weight.quant = ChannelQuantParams(weight.quant.scales * np.float32([1, 1e-7]))
    window = {"stride": (1,), "padding": ((0, 0),), "dilation": (1,)}
    attrs = {"conv": window, "conv_transpose": {**window, "output_padding": (0,)}, "linear": {}}
    bias = constant(np.float32([0.5, 2]))
    y = s(op, s.activation(*shape), weight, bias, quant=s.q(), **attrs[op])
    graph = Graph.of(s.block([y]))
    arrays = specimens.example(graph)
    assert_agrees(graph, arrays, run(session(checked(graph)), arrays), 65)
