"""ONNX Runtime's weights with a scale for each block, against ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper
from support.onnx_models import agrees, expected, model, noise, steps
from support.snr import spread_snr_db

import qfuse
from qfuse.errors import QfuseError

N = 24


def layer(bits=4, depth=80, zeros=None, inputs="x, w, scales, zeros, , bias", **changed):
    rng, blocks = np.random.default_rng(0), -(-depth // 32)
    weights = {
        "w": rng.integers(0, 256, (N, blocks, 4 * bits), np.uint8),
        "scales": np.float32(rng.uniform(0.5, 1, N * blocks) / 2**bits),
        "bias": (N,),
    }
    if zeros == "packed":
        weights["zeros"] = rng.integers(0, 256, N * -(-blocks * bits // 8), np.uint8)
    elif zeros == "float":
        weights["zeros"] = np.float32(rng.uniform(6, 10, N * blocks))
    call = f"MatMulNBits<K = {depth}, N = {N}, bits = {bits}, block_size = 32>"
    inputs = inputs if zeros else inputs.replace("zeros", "")
    text = f"(float[B,T,{depth}] x) => (float[B,T,{N}] y) {{ y = com.microsoft.{call}({inputs}) }}"
    return model(text, **weights | changed)


@pytest.mark.parametrize(
    ("bits", "zeros"),
    [(4, None), (4, "packed"), (4, "float"), (8, None), (8, "packed"), (2, None)],
)
def test_a_product_is_one_linear_layer(bits, zeros):
    if bits == 2 and onnxruntime.__version__.startswith("1.23."):
        pytest.skip("ONNX Runtime 1.23 has no weights of 2 bits")
    assert steps(agrees(layer(bits, zeros=zeros), noise(2, 3, 80))) == {"linear": 1}


def test_it_can_be_rounded_to_4_bits_again():
    proto, unseen = layer(depth=256), noise(2, 16, 256, seed=1)
    quantized = qfuse.quantize(proto, noise(16, 16, 256), recipe=qfuse.Recipe(weight_bits=4))
    assert [x.weight_bits for x in quantized.report().layers if x.weight_bits] == [4]
    assert spread_snr_db(expected(proto, unseen)[0], quantized(unseen)) > 20


@pytest.mark.parametrize(
    ("proto", "reason"),
    [
        (layer(inputs="x, w, scales, , order", order=np.zeros(80, np.int32)), "g_idx"),
        (layer(scales=np.ones(2 * N, np.float32)), "do not fit"),
        (layer(w=np.zeros(7, np.uint8)), "does not fit"),
    ],
)
def test_refusals(proto, reason):
    with pytest.raises(QfuseError, match=reason):
        qfuse.quantize(proto, noise(2, 3, 80))


@pytest.mark.parametrize("zeros", [False, True])
@pytest.mark.parametrize("kind", [TensorProto.UINT8, TensorProto.UINT4, TensorProto.INT4])
def test_a_table(kind, zeros):
    rng, inputs = np.random.default_rng(0), "table, ids, scales" + ", zeros" * zeros
    proto = model(
        f"""(int64[T] ids) => (float[T,64] y) {{
            y = com.microsoft.GatherBlockQuantized<block_size = 32>({inputs})
        }}""",
        opset=21,
        scales=(9, 2),
    )
    for name, width in [("table", 64), ("zeros", 2)][: 1 + zeros]:
        shape = 9, width // 2 if kind == TensorProto.UINT8 else width
        packed = rng.bytes(9 * width // 2)
        proto.graph.initializer.append(helper.make_tensor(name, kind, shape, packed, raw=True))
    agrees(proto, np.array([8, 0, 3, 3]))
