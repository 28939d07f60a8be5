"""Exported C on 16-bit activations, against the runtime."""

import re

import numpy as np
import pytest
from support import specimens
from support.toolchains import Library

from qfuse import ops
from qfuse.export.c import export_c
from qfuse.runtime.executor import Executor


@pytest.mark.parametrize("name", ["mobile_int8_16", "decoder_int8_mixed"])
def test_the_host_gives_qfuse_s_bits_on_new_inputs(name, tmp_path):
    graph = specimens.wide_builds()[name]()
    export_c(graph, tmp_path, "model", specimens.example(graph))
    library, inputs = Library(tmp_path), specimens.example(graph, seed=1)
    expected = Executor(graph, threads=1).run(inputs)
    assert library.c.model_self_test() == 0
    np.testing.assert_equal(library.run("model_run", inputs, expected), expected)


def test_the_integer_entry_point_takes_16_bit_codes(tmp_path):
    graph = specimens.build("residual_int8", bits=(16,))
    (example,) = specimens.example(graph)
    export_c(graph, tmp_path, "model", [example])
    header = (tmp_path / "model.h").read_text()
    assert "model_run_quantized(const uint16_t *input" in header
    macros = dict(re.findall(r"MODEL_INPUT_(\w+) ([^\sf]+)", header))
    codes = np.random.default_rng(0).integers(0, 2**16, example.shape, np.uint16)
    floats = (codes - np.float32(macros["ZERO_POINT"])) * np.float32(macros["SCALE"])
    expected = ops.Interpreter(graph).run([floats])
    actual = Library(tmp_path).run("model_run_quantized", [codes], expected)
    np.testing.assert_equal(actual, expected)
