"""Exported C against the runtime, bit for bit, on graphs that cover every operator."""

import re

import numpy as np
import pytest
from support import specimens
from support.toolchains import FPU, STRICT, Library, call, needs_cortex_m, self_test_on_cortex_m

from qfuse import ops
from qfuse.export.c import export_c
from qfuse.ir import Graph, Node, constant
from qfuse.runtime.executor import Executor

EXPORTABLE = [name for name in specimens.SPECIMENS if not name.startswith("data_sized")]
INT8 = [name for name in EXPORTABLE if not name.endswith("float")] + ["integers_float"]


def exported(name, folder):
    graph = specimens.build(name)
    export_c(graph, folder, "model", specimens.example(graph))
    return graph


def assert_same_bits(actual, expected):
    np.testing.assert_equal(actual, expected)
    assert [array.tobytes() for array in actual] == [array.tobytes() for array in expected]


@pytest.mark.parametrize("name", EXPORTABLE)
def test_the_host_gives_qfuse_s_bits_on_new_inputs(name, tmp_path):
    graph = exported(name, tmp_path)
    library, executor = Library(tmp_path), Executor(graph, threads=1)
    assert library.c.model_self_test() == 0
    for seed in range(1, 9):  # These take both branches, and loops of several lengths.
        inputs = specimens.example(graph, seed)
        expected = executor.run(inputs)
        assert_same_bits(library.run("model_run", inputs, expected), expected)


@pytest.mark.parametrize("name", ["residual_int8", "branch_int8"])
def test_the_integer_entry_point_takes_codes_of_the_header_s_scale(name, tmp_path):
    graph = exported(name, tmp_path)
    macros = dict(re.findall(r"MODEL_INPUT_(\w+) ([^\sf]+)", (tmp_path / "model.h").read_text()))
    codes = np.random.default_rng(0).integers(0, 256, specimens.example(graph)[0].shape, np.uint8)
    assert int(macros["SIZE"]) == codes.size
    floats = (codes - np.float32(macros["ZERO_POINT"])) * np.float32(macros["SCALE"])
    expected = ops.Interpreter(graph).run([floats])
    assert_same_bits(Library(tmp_path).run("model_run_quantized", [codes], expected), expected)


def test_values_that_pass_straight_through_loops_and_branches(tmp_path):
    """A loop swaps what it carries around a branch, and the results repeat or are not new."""
    s = specimens.Sketch(np.random.default_rng(0), codes=False)

    def step(b, count, x, y, fixed):
        test = b("eq", b("remainder", count, constant(np.int64(2))), constant(np.int64(0)))
        ways = (lambda c, x, fixed: [x], lambda c, x, fixed: [c("tanh", c("add", x, fixed))])
        blocks = [specimens.nested(b, [x, fixed], way) for way in ways]
        chosen = b.add(Node("if", [test, x, fixed], [x.like()], {}, blocks))
        return [b("add", count, constant(np.int64(-1))), y, b("abs", b("sigmoid", chosen))]

    x, turns = s.input(3, 5), s.input(dtype="int64")
    operands = [turns, x, s.floats(3, 5), s("exp", x)]
    blocks = [specimens.nested(s, operands, draw) for draw in (lambda b, n, *rest: [n], step)]
    _, a, b = s.add(
        Node("while", operands, [v.like() for v in operands[:3]], {"carried": 3}, blocks)
    )
    graph = Graph.of(s.block([a, a, x, s.floats(2), s("mul", a, b)]))
    export_c(graph, tmp_path, "model", specimens.example(graph))
    library = Library(tmp_path)
    for count in range(6):
        inputs = [specimens.example(graph, count)[0], np.array(count)]
        expected = ops.Interpreter(graph).run(inputs)
        assert_same_bits(library.run("model_run", inputs, expected), expected)


def test_the_self_test_notices_one_wrong_weight(tmp_path):
    exported("mobile_float", tmp_path)
    source = tmp_path / "model.c"
    source.write_text(
        re.sub(r"(constant0\[\d+\] = \{\s+)0x", r"\g<1>1u<<31^0x", source.read_text())
    )
    assert Library(tmp_path, "-Wno-parentheses").c.model_self_test() != 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["decoder_int8", "encoder_int8", "mobile_int8", "sequence_int8"])
def test_no_access_strays_under_the_sanitizers(name, tmp_path):
    exported(name, tmp_path)
    flags = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-DMODEL_SELF_TEST_MAIN"]
    call("cc", *STRICT, *flags, *tmp_path.glob("*.c"), "-o", tmp_path / "test")
    call("env", "ASAN_OPTIONS=detect_leaks=0", tmp_path / "test")


@pytest.mark.slow
@pytest.mark.parametrize("name", INT8)
def test_an_optimizing_compiler_keeps_the_bits(name, tmp_path):
    exported(name, tmp_path)
    assert Library(tmp_path, "-O2").c.model_self_test() == 0


@pytest.mark.slow
@needs_cortex_m
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        *[(name, f"-O2 {FPU}") for name in INT8],
        ("mobile_float", f"-Os -std=gnu11 {FPU}"),
        ("pointwise_float", f"-O2 -std=gnu11 {FPU}"),
        ("encoder_float", "-O1 -mfloat-abi=soft"),
    ],
)
def test_a_cortex_m4_gives_qfuse_s_bits(name, flags, tmp_path):
    exported(name, tmp_path)
    self_test_on_cortex_m(tmp_path, "m4", *flags.split())
