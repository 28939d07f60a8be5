"""Each operator's export, run in other runtimes, against the reference operators."""

import itertools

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
from support.specimens import SPECIMENS, H, N, Sketch, T, W

from qfuse import ops
from qfuse.errors import QfuseError
from qfuse.export.onnx.registry import TRANSLATIONS
from qfuse.ir import Graph, QuantParams, constant
from qfuse.ir.sizes import call

SIZES = [{}, {"n": 1, "h": 12, "w": 16, "t": 3}]
# On codes a tie may round the other way, and an activation's input is rounded once more.
FLOAT_DB, CODES_DB = 95, 30


def test_every_native_operator_has_a_translation():
    assert set(ops.OPERATORS) - set(TRANSLATIONS) == {"torch"}


def test_a_fused_function_without_a_translation_is_refused_by_name(monkeypatch):
    monkeypatch.delitem(TRANSLATIONS, "hardswish")
    with pytest.raises(QfuseError, match="hardswish, which has no translation"):
        checked(specimens.build("mobile_int8"))


@pytest.mark.parametrize("optimise", [False, True])
@pytest.mark.parametrize("name", SPECIMENS)
def test_specimen_in_onnx_runtime(name, optimise):
    graph = specimens.build(name)
    runner = session(checked(graph), optimise)
    for seed, sizes in itertools.product(range(3), SIZES):
        arrays = specimens.example(graph, seed, **sizes)
        assert_agrees(graph, arrays, run(runner, arrays), CODES_DB if "int8" in name else FLOAT_DB)


@pytest.mark.slow
@pytest.mark.parametrize("name", SPECIMENS)
def test_specimen_in_openvino(name):
    graph = specimens.build(name)
    skip_unless_openvino_reads(graph)
    # OpenVINO removes a cast to a narrow float and back.
    rounded = [n.output for n in graph.walk() if n.op in ("round_float16", "round_bfloat16")]
    graph.body.results = [value for value in graph.body.results if value not in rounded]
    graph.body.prune()
    compiled = compile_in_openvino(checked(graph))
    for sizes in SIZES:
        arrays = specimens.example(graph, **sizes)
        results = compiled(arrays).to_tuple()
        assert_agrees(graph, arrays, results, CODES_DB if "int8" in name else FLOAT_DB)


WINDOW = {"kernel": (3,), "stride": (2,), "padding": (1,)}


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(N, 15, W), (2, 15, 7)], ids=["free", "fixed"])
@pytest.mark.parametrize("safe", [False, True], ids=["float conv", "int8 conv"])
@pytest.mark.parametrize(
    ("op", "attrs"),
    [
        *[(op, {"axes": (1,)}) for op in ("sum", "mean", "amax", "amin")],
        *[("pad", {"padding": ((0, 0), (0, 0), (1, 2)), "value": value}) for value in (0, 0.5)],
        *[("avg_pool", {**WINDOW, "count_padding": counted}) for counted in (False, True)],
    ],
)
def test_forms_that_openvino_would_get_wrong_on_codes(op, attrs, safe, sizes):
    s = Sketch(np.random.default_rng(0), codes=True)
    x = s.conv(s.activation(*sizes), 15, 3)
    x.producer.operands[1].data //= 2 if safe else 1
    graph = Graph.of(s.block([s(op, x, quant=QuantParams(0.1, 100), **attrs), x]))
    model, arrays = checked(graph), specimens.example(graph)
    assert_agrees(graph, arrays, compile_in_openvino(model)(arrays).to_tuple(), CODES_DB)
    assert_agrees(graph, arrays, run(session(model), arrays), CODES_DB)


@pytest.mark.slow
def test_two_expands_of_free_sizes_in_openvino():
    s = Sketch(None, codes=False)
    x = s.input(N, 4, H, 6)
    grey = s("expand", s("slice", x, axis=1, start=0, length=1), shape=(N, 3, H, 6))
    tiles = s("expand", s("reshape", x, shape=(1, N, 1, 4, H, 1, 6)), shape=(2, N, 2, 4, H, 3, 6))
    graph = Graph.of(s.block([grey, s("reshape", tiles, shape=(2, N, 8, H, 18))]))
    arrays = specimens.example(graph, n=3)
    assert_agrees(graph, arrays, compile_in_openvino(checked(graph))(arrays).to_tuple(), FLOAT_DB)


def check(draw, sizes=SIZES, codes=False):
    """Exports the graph that `draw` sketches, and runs it at several sizes."""
    sketch = Sketch(np.random.default_rng(0), codes)
    graph = Graph.of(sketch.block(draw(sketch)))
    runner = session(checked(graph))
    for chosen in sizes:
        arrays = specimens.example(graph, **chosen)
        assert_agrees(graph, arrays, run(runner, arrays), FLOAT_DB)


MAPS = [{"h": h, "w": w} for h, w in [(7, 8), (9, 10), (11, 12)]]


@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize(
    "window", [(2, 2, 0), (3, 2, 0), (3, 2, 1), (2, 2, 1), (2, 3, 0), (4, 3, 2)]
)
def test_pooling_options(window, ceil_mode):
    def draw(s):
        results = []
        for x in (s.input(N, 2, H, W), s.input(N, 2, W)):
            axes = x.rank - 2
            kernel, stride, padding = ((size,) * axes for size in window)
            attrs = {"kernel": kernel, "stride": stride, "padding": padding, "ceil_mode": ceil_mode}
            results += [s("max_pool", x, dilation=(d,) * axes, **attrs) for d in (1, 2)]
            results += [s("avg_pool", x, count_padding=c, **attrs) for c in (False, True)]
            results.append(s("avg_pool", x, divisor=5, **attrs))
        return results

    check(draw, MAPS)


@pytest.mark.parametrize("op", ["adaptive_avg_pool", "adaptive_max_pool"])
def test_adaptive_pooling(op):
    def draw(s):
        free, fixed = s.input(N, 2, H, W), s.input(N, 2, 12, 10)
        sizes = [(1, 1), (3, 5), (5, 1), (13, 4), (H, 2)]
        return [s(op, x, size=size) for x in (free, fixed) for size in sizes]

    check(draw, MAPS)


def test_windows_that_depend_on_the_size():
    def draw(s):
        x = s.input(N, 2, H, W)
        same = tuple((0, 1 + size % 2) for size in (H, W))
        whole = s("avg_pool", x, kernel=(H, W), stride=(H, W), padding=(0, 0))
        return [whole, s.conv(x, 3, 3, 2, padding=same)]

    check(draw, MAPS)


@pytest.mark.parametrize(
    ("size", "factors"),
    [
        ((13, 5), None),
        ((1, 1), None),
        ((H * 3, W), None),
        ((H * 3 // 2, W // 2), (1.5, 0.5)),
        ((H * 21 // 20, W * 2), (1.05, 2.0)),
    ],
)
def test_resizing(size, factors):
    def draw(s):
        x, attrs = s.input(N, 2, H, W), {"size": size, "factors": factors}
        return [
            *[s("resize_nearest", x, exact=exact, **attrs) for exact in (False, True)],
            *[s("resize_linear", x, align_corners=align, **attrs) for align in (False, True)],
        ]

    check(draw, MAPS)


@pytest.mark.parametrize("codes", [False, True])
def test_grouped_transposed_convolutions(codes):
    def draw(s):
        x = s.activation(N, 4, W)
        attrs = {"stride": (3,), "padding": ((1, 2),), "dilation": (2,), "output_padding": (2,)}
        return [
            s("conv_transpose", x, s.weight(8, 4 // g, 3), groups=g, **attrs) for g in (1, 2, 4)
        ]

    check(draw, codes=codes)


def test_several_indices_at_once():
    def draw(s):
        x = s.input(N, 4, 5, 6)
        rows, columns = constant(np.array([[0], [-1]])), s.input(T, dtype="int64")
        return [s("index", x, rows, columns, axis=axis) for axis in (0, 1, 2)]

    check(draw)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "int64"])
def test_every_dtype(dtype):
    def draw(s):
        flags = s("lt", s.input(N, T), constant(np.float32(0)))
        a = s("cast", flags, dtype=dtype)
        b = s(
            "cast", s("where", s.input(N, T, dtype="int64"), s("size", value=0), flags), dtype=dtype
        )
        binary = ("add", "mul", "maximum", "minimum", "eq", "ne", "lt", "le", "and", "or")
        return [
            *[s(op, a, b) for op in binary],
            *[s(op, b, axes=(1,)) for op in ("amax", "amin", "argmax")],
            s("where", a, b, flags),
            s("pad", a, padding=((0, 0), (1, 2)), value=1),
            s("cat", a, b, axis=0),
            s("expand", a, shape=(2, N, T)),
            s("expand", s("reshape", a, shape=(N, 1, T)), shape=(N, T, T)),
        ]

    check(draw)


def test_integer_division_rounds_down():
    def draw(s):
        a = s("add", s("arange", length=T * 3), s("size", value=-7))
        divisors = constant(np.array([[3], [-3]]))
        sizes = [(T - 9) // 2, (T - 9) % 4, call("max", T, 4), call("ne", T, 5), call("le", T, 3)]
        sizes = [s("size", value=size) for size in sizes]
        return [s("floor_divide", a, divisors), s("remainder", a, divisors), *sizes]

    s = Sketch(None, codes=False)
    s.input(T)
    graph = Graph.of(s.block(draw(s)))
    for t in (3, 5):
        arrays = specimens.example(graph, t=t)
        assert_agrees(graph, arrays, run(session(checked(graph)), arrays), FLOAT_DB)


@pytest.mark.parametrize("causal", [False, True])
def test_a_wholly_masked_row_gives_zeros(causal):
    def draw(s):
        x, mask = s.input(N, 2, 3, 4), np.zeros((3, 3), np.float32)
        mask[1], mask[0, 0] = -np.inf, -np.inf
        return [s("attention", x, x, x, constant(mask), scale=0.5, causal=causal)]

    check(draw)
