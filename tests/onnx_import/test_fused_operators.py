"""The operators that ONNX Runtime's optimisers write, against ONNX Runtime."""

import numpy as np
import pytest
from support.onnx_models import agrees, model, noise, steps

WEIGHTS = {
    "w": (8, 8), "qkv": (8, 24), "bias": (8,), "gain": (8,), "biases": (24,), "kernel": (2, 2, 3),
    "cos": (16, 2), "sin": (16, 2), "start": [3],
}  # fmt: skip


@pytest.mark.parametrize(
    "call",
    [
        "Gelu(x)",
        "BiasGelu(x, bias)",
        "FastGelu(x, bias)",
        "QuickGelu<alpha = 1.5>(x)",
        "FusedMatMul<alpha = 0.5, transB = 1>(x, x)",
        "FusedMatMul<transA = 1>(x, x)",
        "SkipLayerNormalization<epsilon = 0.001>(x, x, gain, bias, gain)",
        "SkipSimplifiedLayerNormalization<epsilon = 0.001>(x, x, gain, bias)",
        "Attention<num_heads = 2>(x, qkv, biases, mask)",
        "Attention<num_heads = 2>(x, qkv, biases, lengths)",
        "Attention<num_heads = 2, unidirectional = 1, scale = 0.3>(x, qkv, biases)",
        "MultiHeadAttention<num_heads = 2>(x, x, x, biases, mask)",
        "RotaryEmbedding<interleaved = 1>(x, start, cos, sin)",
    ],
)
def test_transformer_operators(call):
    inputs = "float[N,T,8] x, int32[N,T] mask, int32[N] lengths"
    proto = model(f"({inputs}) => (float[?,?,?] y) {{ y = com.microsoft.{call} }}", **WEIGHTS)

    def batch(*lengths):
        mask = np.int32(np.arange(max(lengths)) < np.array(lengths)[:, None])
        return noise(*mask.shape, 8), mask, np.int32(lengths)

    imported = agrees(proto, batch(4, 2), batch(1, 5, 3))
    assert ("attention" in steps(imported)) == ("Attention" in call)


def test_embeddings_with_their_norm():
    proto = model(
        """(int32[N,T] ids, int32[N,T] kinds, int32[N,T] mask) => (float[N,T,8] y, int32[N] n) {
            y, n = com.microsoft.EmbedLayerNormalization(ids, kinds, w, places, w, gain, bias, mask)
        }""",
        places=(16, 8),
        **WEIGHTS,
    )
    agrees(proto, tuple(map(np.int32, ([[1, 7, 0]], [[0, 1, 1]], [[1, 1, 0]]))))


def test_layers_with_their_activations_fuse_again():
    proto = model(
        """(float[N,2,6] x) => (float[N,8] y) {
            a = com.microsoft.FusedConv<activation = "Clip", activation_params = [-0.5, 0.5]>
                (x, kernel)
            b = Flatten(a)
            y = com.microsoft.FusedGemm<activation = "LeakyRelu", activation_alpha = 0.2>
                (b, w, bias)
        }""",
        **WEIGHTS,
    )
    assert steps(agrees(proto, noise(2, 2, 6), noise(1, 2, 6))) == {"conv": 1, "linear": 1}
