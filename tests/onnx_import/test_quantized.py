"""Files that ONNX Runtime's quantizer wrote keep their scales."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnxruntime import quantization as ort
from support.onnx_models import expected, listed, model, network_batch, noise, small_network
from support.snr import spread_snr_db

import qfuse
from qfuse import QfuseError

UNSEEN = network_batch(9, count=3, side=15)


class Reader(ort.CalibrationDataReader):
    def __init__(self, batches):
        self.batches = iter(batches)

    def get_next(self):
        return next(self.batches, None)


def static(path, source=None, batches=None, **options):
    """With 7-bit weights, which no CPU's kernels in ONNX Runtime saturate on."""
    reader = Reader(batches or map(network_batch, range(4)))
    ort.quantize_static(source or small_network(), path, reader, reduce_range=True, **options)
    return onnx.load(path)


def weight_scales(imported):
    layers = [node for node in imported.graph.walk() if node.operator.has_weight]
    return {float(scale) for node in layers for scale in node["weight"].quant.scales}


def numbers(proto):
    return {float(n) for t in proto.graph.initializer for n in numpy_helper.to_array(t).ravel()}


@pytest.mark.parametrize("form", [ort.QuantFormat.QDQ, ort.QuantFormat.QOperator])
@pytest.mark.parametrize("codes", [ort.QuantType.QUInt8, ort.QuantType.QInt8])
@pytest.mark.parametrize("per_channel", [False, True])
def test_a_static_file_runs_in_int8_with_its_own_scales(tmp_path, form, codes, per_channel):
    options = {"quant_format": form, "activation_type": codes, "per_channel": per_channel}
    proto = static(tmp_path / "q.onnx", **options)
    imported = qfuse.from_quantized(tmp_path / "q.onnx", network_batch(0))
    assert imported.report().to_dict()["int8_mac_share"] == 1
    scales = {n.output.quant.scale for n in imported.graph.walk() if n.output.quant}
    assert scales | weight_scales(imported) <= numbers(proto)
    for wanted, actual in zip(expected(proto, *UNSEEN.values()), imported(UNSEEN), strict=True):
        assert np.isclose(actual, wanted, atol=1e-6).mean() > 0.9
        assert np.abs(actual - wanted).max() <= 2 * max(scales)


def test_codes_keep_their_scale_through_the_operators_that_move_them(tmp_path):
    source = model(
        """(float[N,4,8,8] x) => (float[N,?,?] y) {
            a = Conv(x, w)
            b = MaxPool<kernel_shape = [2,2], strides = [2,2]>(a)
            c = Sigmoid(b)
            d = Mul(b, c)
            e = Concat<axis = 1>(d, b)
            f = Reshape(e, shape)
            g = Transpose<perm = [0,2,1]>(f)
            h = MatMul(g, v)
            y = Softmax(h)
        }""",
        w=(8, 4, 1, 1),
        v=(16, 4),
        shape=[0, 16, -1],
    )
    options = {"quant_format": ort.QuantFormat.QOperator, "activation_type": ort.QuantType.QUInt8}
    proto = static(tmp_path / "q.onnx", source, [{"x": noise(8, 4, 8, 8)}], **options)
    imported, x = qfuse.from_quantized(proto, noise(1, 4, 8, 8)), noise(3, 4, 8, 8)
    assert spread_snr_db(expected(proto, x)[0], imported(x)) > 30
    assert not {"round", "cast"} & {node.op for node in imported.graph.walk()}


@pytest.mark.parametrize(
    "options",
    [
        {"weight_type": ort.QuantType.QUInt8, "activation_type": ort.QuantType.QUInt8},
        {"activation_type": ort.QuantType.QUInt16},
    ],
)
@pytest.mark.filterwarnings("ignore::qfuse.QfuseWarning")
def test_other_forms_are_computed_as_the_file_says(tmp_path, options):
    proto = static(tmp_path / "q.onnx", **options)
    results = listed(qfuse.from_quantized(proto, network_batch(0))(UNSEEN))
    for wanted, actual in zip(expected(proto, *UNSEEN.values()), results, strict=True):
        assert spread_snr_db(wanted, actual) > 45


def test_a_dynamic_file_keeps_its_weights_and_scales_each_row(tmp_path):
    source = model(
        """(int64[N,T] ids) => (float[N,T,8] y) {
            rows = Gather(table, ids)
            x = Tanh(rows)
            a = MatMul(x, w)
            b = Add(a, bias)
            c = Relu(b)
            y = MatMul(c, v)
        }""",
        table=(32, 16),
        w=(16, 16),
        bias=(16,),
        v=(16, 8),
    )
    ort.quantize_dynamic(source, tmp_path / "q.onnx", per_channel=True, reduce_range=True)
    proto, ids = onnx.load(tmp_path / "q.onnx"), np.arange(32).reshape(4, 8)
    imported = qfuse.from_quantized(proto, ids[:1])
    assert imported.report().to_dict()["int8_mac_share"] == 1
    assert weight_scales(imported) <= numbers(proto)
    assert spread_snr_db(expected(proto, ids)[0], imported(ids)) > 33


def test_each_function_points_to_the_other(tmp_path):
    with pytest.raises(QfuseError, match=r"qfuse\.from_quantized"):
        qfuse.quantize(static(tmp_path / "q.onnx"), [UNSEEN])
    with pytest.raises(QfuseError, match=r"qfuse\.quantize"):
        qfuse.from_quantized(small_network(), UNSEEN)


@pytest.mark.filterwarnings("ignore::qfuse.QfuseWarning")
def test_a_dynamic_file_of_convolutions_alone(tmp_path):
    source = model("(float[N,4,8,8] x) => (float[N,8,6,6] y) { y = Conv(x, w) }", w=(8, 4, 3, 3))
    unsigned = ort.QuantType.QUInt8  # ONNX Runtime 1.23 has no ConvInteger for signed weights.
    ort.quantize_dynamic(source, tmp_path / "q.onnx", reduce_range=True, weight_type=unsigned)
    proto, x = onnx.load(tmp_path / "q.onnx"), noise(3, 4, 8, 8)
    assert (
        spread_snr_db(expected(proto, x)[0], qfuse.from_quantized(proto, noise(1, 4, 8, 8))(x)) > 60
    )


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.filterwarnings("ignore::qfuse.QfuseWarning")
def test_a_dynamic_lstm(tmp_path, per_channel):
    source = model(
        """(float[T,N,6] x) => (float[T,2,N,4] y) {
            y = LSTM<hidden_size = 4, direction = "bidirectional">(x, w, r, bias)
        }""",
        w=noise(2, 16, 6) / 2,
        r=noise(2, 16, 4) / 2,
        bias=(2, 32),
    )
    ort.quantize_dynamic(source, tmp_path / "q.onnx", per_channel=per_channel, reduce_range=True)
    proto, x = onnx.load(tmp_path / "q.onnx"), noise(7, 3, 6)
    assert [node.op_type for node in proto.graph.node] == ["DynamicQuantizeLSTM"]
    assert spread_snr_db(expected(proto, x)[0], qfuse.from_quantized(proto, noise(5, 2, 6))(x)) > 35


def test_a_scale_that_is_not_finite_is_refused():
    proto = model(
        """(float[4] x) => (float[4] y) {
            codes = QuantizeLinear(x, scale)
            y = DequantizeLinear(codes, scale)
        }""",
        scale=np.float32(np.inf),
    )
    with pytest.raises(QfuseError, match="'scale' is not finite"):
        qfuse.from_quantized(proto, noise(4))
