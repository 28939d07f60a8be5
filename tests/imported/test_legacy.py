"""`from_quantized` on TorchScript with `quantized::` operators, against PyTorch's own kernels."""

import io
import itertools

import numpy as np
import pytest
import torch
from support.branching import images, int8_layers, seeded
from torch import nn

import qfuse
from qfuse import QfuseError

ao = pytest.importorskip("torch.ao.quantization")
quantized = pytest.importorskip("torch.ao.nn.quantized")

pytestmark = [
    pytest.mark.filterwarnings("error::qfuse.QfuseWarning"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*deprecated"),
]


@pytest.fixture(autouse=True)
def exact_engine():
    """The x86 engines saturate 16-bit sums on a CPU without VNNI."""
    before, torch.backends.quantized.engine = torch.backends.quantized.engine, "qnnpack"
    yield
    torch.backends.quantized.engine = before


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.quant, self.dequant = ao.QuantStub(), ao.DeQuantStub()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
        self.conv = nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=2)
        self.norm = nn.BatchNorm2d(8)
        self.skip, self.join = quantized.FloatFunctional(), quantized.FloatFunctional()
        self.pools = nn.Sequential(nn.MaxPool2d(2), nn.AvgPool2d(2, 1), nn.AdaptiveAvgPool2d(1))
        self.drop = nn.Dropout()
        self.fc = nn.Linear(16, 10)

    def forward(self, x):
        h = self.stem(self.quant(x))
        y = self.skip.add(self.norm(self.conv(h)), h).relu_()
        y = self.pools(self.join.cat([y, h], 1))
        return self.dequant(self.fc(self.drop(y.reshape(y.size(0), -1))))


def converted(model, data, per_channel=False):
    weight = ao.default_per_channel_weight_observer if per_channel else ao.default_weight_observer
    model.qconfig = ao.QConfig(activation=ao.MinMaxObserver, weight=weight)
    prepared = ao.prepare(model)
    for x in data:
        prepared(x)
    return ao.convert(prepared)


def net(per_channel=False):
    model = ao.fuse_modules(seeded(Net), [["stem.0", "stem.1", "stem.2"]])
    return converted(model, [images(0, 4, seed=seed) for seed in range(4)], per_channel)


def reloaded(script):
    file = io.BytesIO()
    torch.jit.save(script, file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


def assert_within(steps, scale, ours, theirs):
    assert ours.shape == theirs.shape
    assert (ours - theirs.dequantize()).abs().max() <= (steps + 0.01) * float(scale)


FORMS = {
    "scripted": lambda model: reloaded(torch.jit.script(model)),
    "traced": lambda model: reloaded(torch.jit.trace(model, images(0))),
    "frozen": lambda model: torch.jit.freeze(torch.jit.script(model)),
    "eager": lambda model: model,
}


@pytest.mark.parametrize("form", FORMS)
def test_agrees_with_its_source_in_int8(form):
    model = net(per_channel=form == "traced")
    q = qfuse.from_quantized(FORMS[form](model), images(0, batch=1))
    layers = q.report().layers
    assert {(layer.precision, layer.engine) for layer in layers} == {("int8", "native")}
    assert ["conv2d", "relu"] in [layer.ops for layer in layers]
    assert ["add", "relu"] in [layer.ops for layer in layers]
    assert form == "frozen" or {"stem.0", "conv", "norm", "fc"} <= {x.name for x in layers}
    assert q.lint() == []
    for x in (images(0, 1, seed=7), images(0, 5, 12, 10, seed=8)):
        assert_within(2, model.fc.scale, q(x), model(x))
        assert torch.equal(q(x), q.reference(x))


def test_scales_and_weights_are_kept_exactly():
    model = net(per_channel=True)
    q = qfuse.from_quantized(torch.jit.script(model), images(0))
    nodes = [node for node in q.graph.walk() if node.op in ("conv", "linear")]
    for node, layer in zip(nodes, (model.stem[0], model.conv, model.fc), strict=True):
        weight, theirs = node.operands[1], layer.weight()
        assert np.array_equal(weight.data, theirs.int_repr())
        assert np.array_equal(weight.quant.scales, theirs.q_per_channel_scales())
        quant = node.output.quant
        assert (quant.scale, quant.zero_point) == (layer.scale, layer.zero_point)


@pytest.mark.slow
def test_a_deep_model_keeps_its_batch_size_free():
    """With random weights it magnifies every code that rounds the other way."""
    models = pytest.importorskip("torchvision.models.quantization")
    torch.manual_seed(0)
    model, x = models.mobilenet_v3_large(num_classes=50), images(0, 8, 64, 64)
    for module in model.modules():
        module.momentum = None
    model(x)
    model.eval().fuse_model()
    q = qfuse.from_quantized(torch.jit.script(converted(model, [x], per_channel=True)), x[:1])
    assert {layer.precision for layer in q.report().layers} == {"int8"}
    assert torch.equal(q(x[:3])[:1], q(x[:1]))


LAYERS = {
    "conv1d": lambda: nn.Sequential(nn.Flatten(2), nn.Conv1d(3, 4, 3, stride=2, padding=1)),
    "transposed": lambda: nn.ConvTranspose2d(3, 4, 3, stride=2, padding=1, output_padding=1),
    # Not after a convolution: QNNPACK's clamp scrambles a channels-last tensor.
    "relu6": lambda: nn.Sequential(nn.Linear(8, 8), nn.ReLU6(inplace=True)),
    "hardtanh": lambda: nn.Hardtanh(-0.33, 0.5, inplace=True),
    "hardswish": nn.Hardswish,
    "hardsigmoid": nn.Hardsigmoid,
    "leaky_relu": lambda: nn.LeakyReLU(0.2),
    "sigmoid": nn.Sigmoid,
    "tanh": nn.Tanh,
    "elu": nn.ELU,
    "layer_norm": lambda: nn.LayerNorm(8),
    "upsample": lambda: nn.Upsample(scale_factor=2),
}


@pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)
def test_layers(make):
    x = images(0) * 3
    model = converted(seeded(lambda: nn.Sequential(ao.QuantStub(), make())), [x])
    q = qfuse.from_quantized(torch.jit.script(model), x)
    assert_within(1, model(x).q_scale(), q(x), model(x))
    assert q.report().int8_mac_share == 1 or make is LAYERS["layer_norm"]


SERIAL = itertools.count()


def script_of(body):
    lines = "".join(f"\n    {line}" for line in body.split("; "))
    module = type(f"Script{next(SERIAL)}", (torch.jit.ScriptModule,), {})()
    module.define(f"def forward(self, x, y, z):{lines}\n".replace("q.", "torch.ops.quantized."))
    return module.eval()


def operands(dtype=torch.quint8):
    """Every pair of codes, and a tensor for results."""
    codes = torch.cartesian_prod(torch.arange(256.0), torch.arange(256.0)).T.reshape(2, 256, 256)
    shift = 128 if dtype is torch.qint8 else 0
    grids = [(0.03, 100), (0.05, 140), (0.07, 90)]
    return [
        torch.quantize_per_tensor((part - zero) * scale, scale, zero - shift, dtype)
        for part, (scale, zero) in zip([*codes, codes[0]], grids, strict=True)
    ]


def assert_same(body, dtype=torch.quint8):
    source = script_of(body)
    q = qfuse.from_quantized(source, operands(dtype))
    ours, theirs = q(*operands(dtype)), source(*operands(dtype))
    for a, b in zip(*(r if isinstance(r, tuple) else (r,) for r in (ours, theirs)), strict=True):
        assert_within(1, b.q_scale(), a, b)
    return q


ADDS = [
    "q.add(x, y, 0.07, 90)",
    "q.add_out(x, y, z)",
    "q.add_scalar(x, -1.5)",
    "q.add_scalar(x, 7.0)",
    "q.add_scalar_out(x, -6.0, z)",
]


@pytest.mark.parametrize("relu", ["torch.relu(a)", "a.relu_()"])
@pytest.mark.parametrize("add", ADDS)
def test_a_relu_joins_its_add(add, relu):
    q = assert_same(f"a = {add}; return {relu}")
    steps = [ops for _, ops in int8_layers(q) if ops not in (["quantize"], ["dequantize"])]
    assert steps == [["add", "relu"]]


@pytest.mark.parametrize(
    "body",
    [
        "a = q.add(x, y, 0.07, 90); return torch.relu(a), a",
        "a = q.add_scalar(x, -1.5); return torch.relu(a), q.mul(a, y, 0.1, 128)",
        "a = q.add_out(x, y, z); return torch.relu(a), z",
        "a = q.add_scalar_out(x, -1.5, z); return torch.relu(a), q.add(z, y, 0.1, 128)",
        "v = z.view(-1); a = q.add_out(x, y, z); return torch.relu(a), v",
    ],
)
def test_not_if_the_unclamped_value_is_read(body):
    q = assert_same(body)
    assert ["add", "relu"] not in [ops for _, ops in int8_layers(q)]
    assert any(f.code == "missed-fusion" and "is also" in f.message for f in q.lint())


def test_a_relu_in_place_reaches_the_out_tensor():
    q = assert_same("a = q.add_out(x, y, z); return a.relu_(), z")
    assert ["add", "relu"] in [ops for _, ops in int8_layers(q)]


@pytest.mark.parametrize(
    "body",
    [
        "return q.add_relu(x, y, 0.07, 90), q.add(x, 2.0), q.add_scalar_relu(x, -1.0)",
        "return q.mul(x, y, 0.1, 100), q.mul_scalar(x, -2.0), q.mul_scalar(x, 0.5)",
        "return q.cat([x, y], 1, 0.04, 120), q.cat_relu([x, y], 0, None, None)",
        "o = torch._empty_affine_quantized(x.shape, scale=0.1, zero_point=9, dtype=x.dtype); "
        "return q.add_out(x, y, o)",
    ],
)
@pytest.mark.parametrize("dtype", [torch.quint8, torch.qint8])
def test_operators(body, dtype):
    assert_same(body, dtype)


def test_quantized_inputs_keep_the_examples_scales():
    q, (x, y, z) = assert_same("return q.add_scalar(x, 1.0)"), operands()
    assert torch.equal(q(x.dequantize(), y, z), q(x, y, z))
    with pytest.raises(QfuseError, match="'x' is quantized with a scale"):
        q(y, y, z)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.quant, self.dequant = ao.QuantStub(), ao.DeQuantStub()
        self.left, self.right = nn.Conv2d(3, 4, 1), nn.Conv2d(3, 4, 3, padding=1)

    def forward(self, x):
        h = self.quant(x)
        return self.dequant(self.left(h.relu()) if bool(x.mean() > 0) else self.right(h))


def test_branches_on_data():
    model = converted(seeded(Branching), [images(1), images(-1)])
    q = qfuse.from_quantized(torch.jit.script(model), images(1))
    assert q.report().int8_mac_share == 1
    for sign, layer in ((1, model.left), (-1, model.right)):
        assert_within(1, layer.scale, q(images(sign)), model(images(sign)))


def test_what_cannot_be_imported():
    model = nn.Sequential(nn.Linear(8, 4)).eval()
    with pytest.raises(QfuseError, match="For a float model"):
        qfuse.from_quantized(torch.jit.script(model), images(0))
    with pytest.raises(QfuseError, match="linear_dynamic"):
        qfuse.from_quantized(ao.quantize_dynamic(model), images(0))
