"""Shape arithmetic, dynamic sizes, windows and resizing, at other sizes than the first batch's."""

import itertools

import numpy as np
import pytest
from support.onnx_models import agrees, model, noise, steps

import qfuse
from qfuse import QfuseError
from qfuse.api.onnx import float_model

NUMBERS = {"zero": [0], "one": [1], "two": [2], "minus": [-1], "end": [2**63 - 1], "first": 0}


def test_a_reshape_by_computed_sizes_leaves_no_arithmetic():
    proto = model(
        """(float[?,?,8] x) => (float[?,?,?,?] y) {
            shape = Shape(x)
            narrow = Cast<to = 6>(shape)
            leading = Slice(narrow, zero, two)
            wide = Cast<to = 7>(leading)
            last = Gather(shape, minus)
            half = Div(last, two)
            sizes = Concat<axis = 0>(wide, minus, half)
            y = Reshape(x, sizes)
        }""",
        **NUMBERS,
    )
    assert steps(agrees(proto, noise(1, 1, 8), noise(3, 5, 8))) == {}


def test_pytorchs_expand_leaves_no_arithmetic():
    proto = model(
        """(float[N,T] x) => (float[?,?,?] y) {
            shape = Shape(x)
            sizes = Concat<axis = 0>(shape, minus)
            kept = Equal(sizes, minus)
            target = Where(kept, one, sizes)
            y = Expand(token, target)
        }""",
        token=(1, 1, 4),
        **NUMBERS,
    )
    assert steps(agrees(proto, noise(1, 2), noise(3, 1))) == {}


@pytest.mark.parametrize("factor", [0.5, 1.5, 0.3, 0.1])
@pytest.mark.parametrize("rounding", ["Floor", "Ceil", "Identity"])
def test_sizes_computed_in_float_round_as_float32_does(factor, rounding):
    proto = model(
        f"""(float[T] x) => (float[?] y) {{
            shape = Shape(x)
            real = Cast<to = 1>(shape)
            scaled = Mul(real, factor)
            rounded = {rounding}(scaled)
            sizes = Cast<to = 7>(rounded)
            y = ConstantOfShape(sizes)
        }}""",
        factor=np.float32(factor),
    )
    imported = agrees(proto, *(noise(size) for size in (20, 10, 11, 30, 33, 70)))
    assert ("bind" in steps(imported)) == (factor in (0.3, 0.1))


@pytest.mark.parametrize(
    ("start", "stop", "step"),
    [(0, 4, 1), (1, 2**63 - 1, 2), (-3, -1, 1), (-1, -(2**63), -1), (5, 1, -2), (2, 10**9, 1)],
)
def test_a_slice_is_clamped_at_every_size(start, stop, step):
    text = "(float[N,T] x) => (float[?,?] y) { y = Slice(x, start, stop, one, step) }"
    proto = model(text, start=[start], stop=[stop], step=[step], one=[1])
    agrees(proto, *(noise(2, size) for size in (8, 1, 2, 3, 5, 40)))


def test_a_size_that_must_match_a_table_is_refused_beyond_it():
    proto = model(
        """(float[length,4] x) => (float[?,4] y) {
            length = Shape<end = 1>(x)
            positions = Slice(table, zero, length)
            y = Add(x, positions)
        }""",
        table=(6, 4),
        **NUMBERS,
    )
    with pytest.raises(QfuseError, match="length <= 6"):
        agrees(proto, noise(3, 4), noise(6, 4))(noise(7, 4))


def test_unnamed_sizes_join_where_the_model_needs_them_equal():
    proto = model(
        "(float[?,?] a, float[?,?] b) => (float[?,?] y) { s = Add(a, b) y = MatMul(s, w) }",
        w=(4, 2),
    )
    imported = agrees(proto, (noise(2, 4), noise(2, 4)), (noise(5, 4), noise(5, 4)))
    assert [spec.shape for spec in imported.inputs] == [("batch", 4)] * 2


def test_one_name_for_two_sizes_and_an_unknown_rank_are_settled_by_the_batch():
    proto = model("(float[n,n] a, float[] b) => (float[] y) { y = Concat<axis = 0>(a, b) }")
    agrees(proto, (noise(2, 3), noise(1, 3)), (noise(4, 5), noise(2, 5)))


def test_a_dynamic_size_that_the_first_batch_broadcasts_stays_one():
    proto = model(
        "(float[n] a, float[m] b) => (float[?] y, int64[1] s) { y = Add(a, b) s = Shape(y) }"
    )
    imported = agrees(proto, (noise(1), noise(3)), (noise(1), noise(5)))
    with pytest.raises(QfuseError, match="'a' has shape"):
        imported(noise(5), noise(1))


def test_an_input_that_sets_an_axis_is_fixed_and_checked(tmp_path):
    proto = model("(float[N,3] x, int64[1] axes) => (float[?,?] y) { y = ReduceSum(x, axes) }")
    agrees(proto, (noise(2, 3), np.array([1])), (noise(4, 3), np.array([1]))).save(
        tmp_path / "m.qf"
    )
    with pytest.raises(QfuseError, match=r"'axes' was fixed at \(1,\)"):
        qfuse.load(tmp_path / "m.qf")(noise(2, 3), np.array([0]))


def test_a_negative_id_counts_from_the_tables_end():
    proto = model("(int32[N] ids) => (float[N,8] y) { y = Gather(table, ids) }", table=(16, 8))
    imported = agrees(proto, np.int32([0, 15, -1, -16]))
    assert "embedding" in steps(imported)
    with pytest.raises(QfuseError, match="out of range"):
        imported(np.int32([-17]))


MAPS = [noise(1, 2, *sizes) for sizes in ((8, 8), (7, 9), (5, 12))]


@pytest.mark.parametrize(
    "padding",
    [
        'auto_pad = "SAME_UPPER"',
        'auto_pad = "SAME_LOWER"',
        'auto_pad = "VALID"',
        "pads = [0,1,2,0]",
    ],
)
@pytest.mark.parametrize("stride", [1, 2, 3])
@pytest.mark.parametrize(
    "call",
    [
        "Conv<{}>(x, w)",
        "ConvTranspose<{}>(x, w)",
        "MaxPool<{}>(x)",
        "AveragePool<{}>(x)",
        "AveragePool<{}, count_include_pad = 1>(x)",
    ],
)
def test_windows(call, stride, padding):
    call = call.format(f"kernel_shape = [3,4], strides = [{stride},{stride}], {padding}")
    agrees(
        model(f"(float[N,2,H,W] x) => (float[?,?,?,?] y) {{ y = {call} }}", w=(2, 2, 3, 4)), *MAPS
    )


@pytest.mark.parametrize(
    "mapping",
    ["half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "asymmetric", "align_corners"],
)
@pytest.mark.parametrize(
    "mode", ["linear", "cubic", "floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]
)
def test_resizing(mode, mapping):
    mode = f'mode = "{mode}"' if mode in ("linear", "cubic") else f'nearest_mode = "{mode}"'
    call = f'Resize<{mode}, coordinate_transformation_mode = "{mapping}">'
    for shape, scales in itertools.product(("N,2,H,W", "1,2,8,8"), ([2, 4], [0.75, 1.75])):
        text = f"(float[{shape}] x) => (float[?,?,?,?] y) {{ y = {call}(x, , scales) }}"
        # The middle of an odd size is a tie, which the last bit of its position would settle.
        maps = MAPS if "N" in shape and "symmetric" not in mapping else MAPS[:1]
        agrees(model(text, 19, scales=np.float32([1, 1, *scales])), *maps)


@pytest.mark.parametrize(
    ("attributes", "scales", "operator"),
    [
        ('mode = "nearest"', [1, 1, 2, 2], "resize_nearest"),
        ('mode = "linear"', [1, 1, 2, 2], "resize_linear"),
        ('mode = "linear"', [1, 2, 2, 1], "resize_linear"),
    ],
)
def test_the_usual_resizing_is_one_step_that_takes_codes(attributes, scales, operator):
    text = f"(float[N,A,B,C] x) => (float[?,?,?,?] y) {{ y = Resize<{attributes}>(x, , scales) }}"
    assert steps(agrees(model(text, scales=np.float32(scales)), *MAPS)) == {operator: 1}


def test_a_shape_that_does_not_fit_names_the_node():
    proto = model("(float[N,5] x) => (float[?,?] y) { y = MatMul(x, w) }", w=(4, 2))
    with pytest.raises(QfuseError, match=r"node 'y' \(MatMul\): 5 features came, not 4"):
        float_model(proto, noise(2, 5))


@pytest.mark.parametrize("factor", [1.1, 1.5, 2.1])
@pytest.mark.parametrize(
    "form",
    [
        'mode = "linear"',
        'mode = "linear", coordinate_transformation_mode = "pytorch_half_pixel"',
        'nearest_mode = "floor", coordinate_transformation_mode = "asymmetric"',
    ],
)
def test_a_resizing_factor_counts_where_the_size_hides_it(form, factor):
    text = f"(float[1,2,H,W] x) => (float[1,2,?,?] y) {{ y = Resize<{form}>(x, , scales) }}"
    proto = model(text, scales=np.float32([1, 1, 3, factor]))
    agrees(proto, *(noise(1, 2, 3, width) for width in (10, 7, 2)))
