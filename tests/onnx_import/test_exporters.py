"""What exporters take apart ends in the graph that its source gives."""

import io
import warnings

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from support.checks import Net, batch_norm
from support.onnx_models import agrees, model, noise, steps
from torch import nn

from qfuse import passes
from qfuse.api.onnx import float_model
from qfuse.frontends.torch import capture


def shuffled(m, x):
    kept, changed = m.stem(x).chunk(2, 1)
    both = torch.cat([kept, m.branch(changed).relu()], 1)
    n, c, h, w = both.shape
    return m.head(both.view(n, 2, c // 2, h, w).transpose(1, 2).reshape(n, c, h, w))


def attended(m, x):
    q, k, v = m.qkv(x).unflatten(2, (3, 2, 4)).permute(2, 0, 3, 1, 4).unbind()
    return m.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)) + x


MAPS, ROWS = (2, 4, 6, 6), (2, 5, 8)
SOURCES = {
    "residual": lambda: (
        Net(
            lambda m, x: (m.norm(m.conv(x)) + x).relu().mean((2, 3)),
            conv=nn.Conv2d(4, 4, 3, padding=1),
            norm=batch_norm(4),
        ),
        MAPS,
    ),
    "hardswish": lambda: (
        nn.Sequential(nn.Conv2d(4, 4, 1), nn.Hardswish(), nn.AvgPool2d(3, 2, 1), nn.Hardsigmoid()),
        MAPS,
    ),
    "silu": lambda: (
        nn.Sequential(nn.Conv2d(4, 4, 1), nn.SiLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        MAPS,
    ),
    "shuffle": lambda: (
        Net(shuffled, stem=nn.Conv2d(4, 8, 1), branch=nn.Conv2d(4, 4, 1), head=nn.Conv2d(8, 2, 1)),
        MAPS,
    ),
    "feed-forward": lambda: (
        nn.Sequential(
            nn.LayerNorm(8), nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8), nn.GELU("tanh")
        ),
        ROWS,
    ),
    "attention": lambda: (Net(attended, qkv=nn.Linear(8, 24), out=nn.Linear(8, 8)), ROWS),
}


def work(graph):
    nodes = [node for node in graph.walk() if not node.operator.is_view]
    return [
        (n.op, n.attrs.get("activation"), n.attrs.get("clamp"), bool(n.operand("residual")))
        for n in nodes
    ]


@pytest.mark.parametrize("opset", [11, 20, pytest.param(None, marks=pytest.mark.slow, id="dynamo")])
@pytest.mark.parametrize("name", SOURCES)
def test_an_export_from_pytorch_fuses_as_its_source_does(name, opset):
    torch.manual_seed(0)
    source, shape = SOURCES[name]()
    x = torch.from_numpy(noise(*shape))
    with warnings.catch_warnings(action="ignore"):
        if opset is None:
            pytest.importorskip("onnxscript")
            proto = torch.onnx.export(source.eval(), (x,), dynamo=True, verbose=False).model_proto
        else:
            options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}, "dynamo": False}
            opset = max(opset, 14) if name == "attention" else opset
            torch.onnx.export(
                source.eval(), (x,), file := io.BytesIO(), opset_version=opset, **options
            )
            proto = onnx.load_from_string(file.getvalue())
    imported = float_model(proto, x)
    np.testing.assert_allclose(imported(x), source(x).detach(), atol=1e-5)
    assert work(imported.graphs["fused"]) == work(passes.fuse(capture(source, (x,), {})))


def test_channels_last_transposes_go():
    """A residual block with squeeze and excitation, as TensorFlow's exporter writes it."""
    proto = model(
        """(float[N,H,W,3] x) => (float[N,16] y) {
            a = Transpose<perm = [0,3,1,2]>(x)
            b = Conv<auto_pad = "SAME_UPPER", strides = [2,2]>(a, w1)
            c = Transpose<perm = [0,2,3,1]>(b)
            d = Mul(c, gain)
            e = Add(d, shift)
            f = Relu(e)
            g = Pad(f, pads)
            h = Transpose<perm = [0,3,1,2]>(g)
            i = Conv(h, w2)
            j = Transpose<perm = [0,2,3,1]>(i)
            k = Add(f, j)
            l = Relu(k)
            m = ReduceMean<axes = [1,2], keepdims = 0>(l)
            n = Reshape(m, cell)
            o = Transpose<perm = [0,3,1,2]>(n)
            p = Conv(o, w3)
            q = Transpose<perm = [0,2,3,1]>(p)
            r = Sigmoid(q)
            s = Mul(l, r)
            t = Concat<axis = 3>(s, f)
            y = ReduceMean<axes = [1,2], keepdims = 0>(t)
        }""",
        w1=(8, 3, 3, 3),
        w2=(8, 8, 3, 3),
        w3=(8, 8, 1, 1),
        gain=(8,),
        shift=(1, 1, 1, 8),
        pads=[0, 1, 1, 0, 0, 1, 1, 0],
        cell=[-1, 1, 1, 8],
    )
    imported = agrees(proto, noise(2, 8, 8, 3), noise(1, 7, 10, 3))
    assert steps(imported) == {"conv": 3, "adaptive_avg_pool": 2, "mul": 1, "cat": 1}
    assert sum(node.op == "permute" for node in imported.graphs["fused"].walk()) == 1


TENSORFLOW_NORM = """
    mean = ReduceMean<axes = [-1]>(x)
    centred = Sub(x, mean)
    squares = Mul(centred, centred)
    variance = ReduceMean<axes = [-1]>(squares)
    sum = Add(variance, eps)
    root = Sqrt(sum)
    inverse = Reciprocal(root)
    factor = Mul(inverse, gain)
    scaled = Mul(x, factor)
    moved = Mul(mean, factor)
    offset = Sub(shift, moved)
    y = Add(scaled, offset)
"""
JAX_NORM = """
    mean = ReduceMean<axes = [-1]>(x)
    squares = Mul(x, x)
    power = ReduceMean<axes = [-1]>(squares)
    square = Mul(mean, mean)
    difference = Sub(power, square)
    variance = Relu(difference)
    sum = Add(variance, eps)
    root = Sqrt(sum)
    inverse = Reciprocal(root)
    factor = Mul(inverse, gain)
    centred = Sub(x, mean)
    scaled = Mul(centred, factor)
    y = Add(scaled, shift)
"""


@pytest.mark.parametrize("eps", [1e-12, 1e-6, 1e-3])
@pytest.mark.parametrize(
    ("body", "is_norm"),
    [
        (TENSORFLOW_NORM, True),
        (JAX_NORM, True),
        (TENSORFLOW_NORM.replace("Mul(centred, centred)", "Abs(centred)"), False),
        (TENSORFLOW_NORM.replace("Sub(shift, moved)", "Add(shift, moved)"), False),
        (TENSORFLOW_NORM.replace("Mul(x, factor)", "Relu(x) kept = Mul(x, factor)"), False),
    ],
    ids=["tensorflow", "jax", "mean deviation", "mean added", "not scaled"],
)
def test_a_layer_norm_is_known_by_what_it_computes(body, is_norm, eps):
    text = f"(float[N,T,12] x) => (float[N,T,12] y) {{ {body} }}"
    proto = model(text, eps=np.float32(eps), gain=(12,), shift=(12,))
    imported = agrees(proto, noise(2, 3, 12), noise(1, 5, 12) * 0.01)
    assert (steps(imported) == {"layer_norm": 1}) == is_norm
    assert ("layer_norm" in steps(imported)) == is_norm
