"""Other runtimes must run exported layers on integers, and still give our results."""

import numpy as np
import pytest
from support import specimens
from support.onnx_runs import (
    assert_agrees,
    checked,
    compile_in_openvino,
    kernels,
    openvino_precisions,
    run,
    session,
)
from support.specimens import RELU, H, N, Sketch, T, W

from qfuse import ops
from qfuse.ir import ChannelQuantParams, Graph, QuantParams, constant
from qfuse.ops import codes
from qfuse.ops.weights import from_rows

UNSIGNED, SIGNED = QuantParams(0.02, 0), QuantParams(0.04, 128)
GAIN = constant(np.geomspace(0.1, 4, 16, dtype=np.float32))
FLOAT_KERNELS = {"Conv", "FusedConv", "MatMul", "FusedMatMul", "MatMulNBits", "Gemm", "FusedGemm"}


def layer(s, op, x, *shape, bias=None, residual=None, gain=None, rows=(), **attrs):
    """A layer whose weights, like the compiler's own, cannot saturate a pair."""
    weight = s.weight(16, *shape)
    weight = constant(weight.data // 2, ChannelQuantParams(weight.quant.scales * 2))
    if op == "conv":
        attrs = {"stride": (1, 1), "padding": ((1, 1), (1, 1)), "dilation": (1, 1), **attrs}
    return s(op, x, weight, bias or s.floats(16), residual, gain, *rows, **attrs)


def conv(s, **options):
    return layer(s, "conv", s.activation(N, 16, H, W), 16, 3, 3, **options)


def conv_add_relu(s):
    x = s.activation(N, 16, H, W)
    options = {"residual": x, "inner_quant": (0.03, 110), "clamp": RELU}
    return layer(s, "conv", x, 16, 3, 3, quant=UNSIGNED, **options)


def per_token(s):
    # Rows whose sizes differ a thousandfold, which one scale for all would wipe out.
    x = s("mul", s.input(N, 4, 32), constant(np.float32([[1e-2], [1], [10], [0.1]])))
    x, *rows = s("quantize_rows", x, s.floats(32))
    y = layer(s, "linear", x, 32, bias=constant(np.zeros(16, np.float32)), rows=rows)
    return s("layer_norm", y)


def four_bits(s):
    x, *rows = s("quantize_rows", s.input(N, 4, 72))
    return s("linear", x, s.four_bits(20, 72), s.floats(20), None, None, *rows)


def dead_channel(s):
    y = conv(s, quant=SIGNED)
    y.producer.operands[1].quant.scales[0] = 1e-20
    return y


def saturating(s):
    """Codes near 255 against weights of 127."""
    x = s("quantize", s("abs", s.input(N, 16, H, W)), quant=QuantParams(0.002, 0))
    weight = constant(
        np.full((16, 16, 1, 1), 127, np.int8), ChannelQuantParams(np.full(16, 4e-3, "f"))
    )
    window = {"stride": (1, 1), "padding": ((0, 0), (0, 0)), "dilation": (1, 1)}
    return s("conv", x, weight, quant=UNSIGNED, **window)


# The least SNR against the reference is high where only ties differ, lower with one more rounding.
LAYERS = {
    "conv": (lambda s: conv(s, quant=SIGNED), 55),
    "conv+relu": (lambda s: conv(s, clamp=RELU, quant=UNSIGNED), 55),
    "conv+relu, symmetric": (lambda s: conv(s, clamp=RELU, quant=SIGNED), 55),
    "conv+relu+gain": (lambda s: conv(s, clamp=RELU, gain=GAIN, quant=UNSIGNED), 55),
    "conv+clamp+gain": (lambda s: conv(s, clamp=(0.0, 1.0), gain=GAIN, quant=UNSIGNED), 55),
    "conv+hardswish": (lambda s: conv(s, activation="hardswish", quant=QuantParams(0.02, 19)), 35),
    "conv+silu": (lambda s: conv(s, activation="silu", quant=QuantParams(0.02, 14)), 35),
    "conv+add+relu": (conv_add_relu, 35),
    "dead channel": (dead_channel, 55),
    "saturating": (saturating, 55),
    "linear": (lambda s: layer(s, "linear", s.activation(N, 32), 32), 70),
    "linear+relu": (
        lambda s: layer(s, "linear", s.activation(N, 32), 32, clamp=RELU, quant=UNSIGNED),
        45,
    ),
    "linear on tokens": (lambda s: layer(s, "linear", s.activation(N, T, 32), 32), 70),
    "linear of fixed size": (lambda s: layer(s, "linear", s.activation(2, 5, 32), 32), 70),
    "per token": (per_token, 55),
    "4 bits": (lambda s: s("linear", s.activation(N, 70), s.four_bits(16, 70), s.floats(16)), 70),
    "4 bits per token": (four_bits, 55),
}


def sketched(draw):
    s = Sketch(np.random.default_rng(0), codes=True)
    return Graph.of(s.block([draw(s)]))


@pytest.mark.parametrize("name", LAYERS)
def test_onnx_runtime_fuses(name, tmp_path):
    draw, min_db = LAYERS[name]
    graph = sketched(draw)
    model, arrays = checked(graph), specimens.example(graph)
    found = set(kernels(model, tmp_path))
    assert found & {"QLinearConv", "QGemm", "MatMulIntegerToFloat"}, found
    assert not found & FLOAT_KERNELS
    assert_agrees(graph, arrays, run(session(model), arrays), min_db)


def test_4_bit_weights_take_little_more_than_4_bits():
    graph = sketched(lambda s: s("linear", s.activation(N, 512), s.four_bits(512, 512)))
    assert len(checked(graph)) < 0.6 * 512 * 512


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYERS)
def test_openvino_fuses(name):
    draw, min_db = LAYERS[name]
    graph = sketched(draw)
    compiled, arrays = compile_in_openvino(checked(graph)), specimens.example(graph)
    if name != "saturating":  # Its uint8 weights are exact, but OpenVINO may take them in float.
        assert openvino_precisions(compiled) in (["u8"], ["i8"])
    assert_agrees(graph, arrays, compiled(arrays).to_tuple(), min_db)


@pytest.mark.slow
def test_a_stem_does_not_saturate_however_its_weights_are_paired():
    def draw(s):
        x = s("quantize", s("abs", s.input(N, 3, H, W)), quant=QuantParams(0.002, 0))
        # Safe in our order of summation, but not if each tap's red and green make a pair.
        taps = from_rows(np.tile(np.int8([0, 0, 0, 127, 127, 0]), (16, 1)), (16, 3, 1, 2))
        weight = constant(taps, ChannelQuantParams(np.full(16, 0.03, np.float32)))
        window = {"stride": (1, 1), "padding": ((0, 0), (0, 0)), "dilation": (1, 1)}
        return s("conv", x, weight, quant=UNSIGNED, **window)

    graph = sketched(draw)
    model, arrays = checked(graph), specimens.example(graph)
    assert_agrees(graph, arrays, compile_in_openvino(model)(arrays).to_tuple(), 55)
    assert_agrees(graph, arrays, run(session(model), arrays), 55)


def test_the_residual_add_is_an_integer_kernel_too(tmp_path):
    found = kernels(checked(sketched(conv_add_relu)), tmp_path)
    assert (found["QLinearAdd"], found["Add"], found["Relu"]) == (1, 0, 0)


def test_layers_inside_control_flow_fuse(tmp_path):
    assert kernels(checked(specimens.build("branch_int8")), tmp_path)["QLinearConv"] == 3
    assert kernels(checked(specimens.build("loop_int8")), tmp_path)["QGemm"] == 1


def test_a_table_of_a_known_function_becomes_its_kernel(tmp_path):
    def draw(s):
        x, quant = s.activation(N, W), QuantParams(1 / 255, 0)
        inputs = codes.dequantize(np.arange(256, dtype=np.uint8), x.quant)
        table = codes.quantize(ops.FUNCTIONS["sigmoid"](inputs, 1), quant)
        return s("lookup", x, constant(table), quant=quant)

    graph = sketched(draw)
    model, arrays = checked(graph), specimens.example(graph)
    assert kernels(model, tmp_path)["QLinearSigmoid"] == 1
    assert_agrees(graph, arrays, run(session(model), arrays), 50)
