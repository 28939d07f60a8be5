"""If, Loop, Scan, sequences, functions and recurrent operators."""

import numpy as np
import pytest
from support.onnx_models import agrees, expected, model, noise, steps
from support.snr import spread_snr_db

import qfuse
from qfuse import QfuseError
from qfuse.runtime.switch import is_switch

BRANCHING = """(float[N,16] x, bool deep) => (float[N,?] y) {
    h = Relu(x)
    y = If<
        then_branch = yes () => (float[N,16] a) { t = MatMul(h, w) a = MatMul(t, w) },
        else_branch = no () => (float[N,32] b) { t = MatMul(x, w) b = Concat<axis = 1>(t, h) }
    >(deep)
}"""


def test_both_branches_read_outer_values_and_are_quantized():
    proto = model(BRANCHING, w=(16, 16))
    batches = [(noise(32, 16, seed=n), np.array(n % 2 == 0)) for n in range(6)]
    agrees(proto, *batches[:2])
    quantized = qfuse.quantize(proto, batches)
    assert quantized.report().to_dict()["int8_mac_share"] == 1
    for call in ((noise(5, 16), True), (noise(5, 16), False)):
        assert spread_snr_db(expected(proto, *call)[0], quantized(*call)) > 28


def test_a_switch_on_a_setting_gives_the_interpreters_bits(tmp_path):
    text = BRANCHING.replace("h = Relu(x)", "deep = Equal(rate, high)").replace("h,", "x,")
    proto = model(
        text.replace("bool deep", "int64 rate").replace(", h)", ", x)"), w=(16, 16), high=9
    )
    calls = [(noise(8 + n, 16), np.array(rate)) for n, rate in enumerate([9, 3, 9, 4])]
    quantized = qfuse.quantize(proto, calls)
    assert is_switch(quantized.graph)
    assert not is_switch(agrees(model(BRANCHING, w=(16, 16)), (noise(2, 16), True)).graph)
    results = [quantized(*call) for call in calls]
    assert quantized.profile(*calls[0])
    quantized.save(tmp_path / "m.qf")
    for call, result in zip(calls, results, strict=True):
        np.testing.assert_array_equal(result, qfuse.runtime.load(tmp_path / "m.qf")(*call))
    with pytest.raises(QfuseError, match="'rate' has shape"):
        quantized(noise(2, 16), np.array([9, 9]))
    with pytest.raises(QfuseError, match="'x' has shape"):
        quantized(noise(2, 15), 9)


def test_branches_of_different_ranks_follow_the_first_batch():
    proto = model(
        """(float[N,T] x) => (float[] y) {
            length = Shape<start = 1>(x)
            single = Equal(length, one)
            y = If<
                then_branch = yes () => (float[] a) { a = Squeeze(x, one) },
                else_branch = no () => (float[] b) { b = Identity(x) }
            >(single)
        }""",
        one=[1],
    )
    agrees(proto, noise(2, 1), noise(3, 1))
    with pytest.raises(QfuseError, match="1 != T"):
        agrees(proto, noise(2, 4), noise(3, 2))(noise(2, 1))


def test_a_loop_stops_on_its_condition_grows_its_state_and_stacks():
    proto = model(
        """(float[N] x, int64 most) => (float[?] all, float[N] last, float[?,N] rows) {
            all, last, rows = Loop<
                body = step (int64 i, bool go, float[?] so_far, float[N] h)
                    => (bool again, float[?] longer, float[N] next, float[N] row) {
                    next = Add(h, h)
                    longer = Concat<axis = 0>(so_far, next)
                    peak = ReduceMax<keepdims = 0>(next)
                    again = Less(peak, limit)
                    row = Mul(next, x)
                }
            >(most, yes, x, x)
        }""",
        limit=np.float32(50),
        yes=True,
    )
    calls = [
        (np.float32(x), np.array(most)) for x, most in (([1, 2], 9), ([1, 2, 3], 2), ([60], 5))
    ]
    assert steps(agrees(proto, *calls))["while"] == 1


def test_a_loop_over_a_sequence_is_unrolled():
    proto = model(
        """(float[3,N] x) => (float[?,N] y) {
            parts = SplitToSequence<keepdims = 0>(x)
            count = SequenceLength(parts)
            none = SequenceEmpty()
            made = Loop<
                body = step (int64 i, bool go, seq(float[N]) given)
                    => (bool on, seq(float[N]) more) {
                    on = Identity(go)
                    part = SequenceAt(parts, i)
                    item = Sigmoid(part)
                    more = SequenceInsert(given, item, front)
                }
            >(count, yes, none)
            y = ConcatFromSequence<axis = 0, new_axis = 1>(made)
        }""",
        yes=True,
        front=0,
    )
    agrees(proto, noise(3, 2), noise(3, 5))


def test_a_scan_runs_along_any_axis_in_either_direction_and_is_saved(tmp_path):
    proto = model(
        """(float[N,8] h, float[N,T,8] x) => (float[N,8] last, float[N,8,T] all) {
            last, all = Scan<
                num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
                scan_output_axes = [-1],
                body = step (float[N,8] state, float[N,8] row)
                    => (float[N,8] next, float[N,8] out) {
                    mixed = MatMul(state, w)
                    sum = Add(mixed, row)
                    next = Tanh(sum)
                    out = Identity(next)
                }
            >(h, x)
        }""",
        w=(8, 8),
    )
    call = noise(3, 8), noise(3, 2, 8)
    agrees(proto, (noise(2, 8), noise(2, 4, 8)), call)
    qfuse.quantize(proto, [(noise(32, 8), noise(32, 6, 8))]).save(tmp_path / "m.qf")
    assert spread_snr_db(expected(proto, *call)[1], qfuse.load(tmp_path / "m.qf")(*call)[1]) > 28


def test_local_functions_are_inlined():
    text = """(float[N,4] x) => (float[N,4] y) { y = local.Twice<slope = 0.5>(x) }
        <domain: "local", opset_import: ["": 17]>
        Twice <slope> (a) => (c) { b = Add(a, a) c = LeakyRelu<alpha: float = @slope>(b) }"""
    agrees(model(text), noise(2, 4))


def test_an_old_opset_is_converted():
    body = "{ c = Clip<min = 0.1>(x) y = Upsample(c, scales) }"
    text = f"(float[N,2,3,3] x) => (float[?,?,?,?] y) {body}"
    agrees(model(text, 9, scales=np.float32([1, 1, 2, 2])), noise(1, 2, 3, 3), noise(2, 2, 3, 3))


@pytest.mark.parametrize(
    ("kind", "gates", "attributes", "is_native"),
    [
        ("LSTM", 4, "", True),
        ("GRU", 3, ", linear_before_reset = 1", True),
        ("GRU", 3, "", True),
        ("RNN", 1, ', activations = ["Relu", "Relu"]', True),
        ("LSTM", 4, ", clip = 0.5", False),
        ("LSTM", 4, ", input_forget = 1", False),
        ("GRU", 3, ', activations = ["Softsign", "Relu", "Sigmoid", "Relu"]', False),
    ],
)
def test_recurrent_layers_with_lengths_in_both_directions(kind, gates, attributes, is_native):
    proto = model(
        f"""(float[T,N,5] x, int32[N] lengths) => (float[T,2,N,8] y, float[2,N,8] h) {{
            y, h = {kind}<hidden_size = 8, direction = "bidirectional"{attributes}>
                (x, w, r, b, lengths)
        }}""",
        w=noise(2, 8 * gates, 5) / 3,
        r=noise(2, 8 * gates, 8) / 3,
        b=noise(2, 16 * gates) / 3,
    )
    calls = (noise(4, 2, 5), np.int32([4, 2])), (noise(6, 3, 5), np.int32([1, 6, 3]))
    assert (kind.lower() in steps(agrees(proto, *calls))) == is_native
