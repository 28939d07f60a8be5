"""`from_quantized` on torchao's converted graphs, against those graphs' own float emulation."""

import numpy as np
import pytest
import torch
from support.branching import images, int8_layers, seeded
from torch import nn

import qfuse
from qfuse import QfuseError

pt2e = pytest.importorskip("torchao.quantization.pt2e")
flow = pytest.importorskip("torchao.quantization.pt2e.quantize_pt2e")
specs = pytest.importorskip("torchao.quantization.pt2e.quantizer")
x86 = pytest.importorskip("torchao.quantization.pt2e.quantizer.x86_inductor_quantizer")

pytestmark = pytest.mark.filterwarnings("error::qfuse.QfuseWarning")
aten = torch.ops.aten


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, padding=1)
        self.norm = nn.BatchNorm2d(8)
        self.conv = nn.Conv2d(8, 8, 3, padding=1, groups=2)
        self.fc = nn.Linear(16, 10)

    def forward(self, x):
        h = torch.relu(self.norm(self.stem(x)))
        y = self.conv(h)
        y += h
        y = nn.functional.max_pool2d(torch.cat([y.relu_(), h], 1), 2)
        return self.fc(nn.functional.adaptive_avg_pool2d(y, 1).flatten(1))


class Everywhere(specs.Quantizer):
    """Quantizes every operand and result, but not between an operator and its ReLU."""

    def __init__(self, dtype=torch.int8, limits=(-128, 127), weights=None, dynamic=False):
        super().__init__()
        observer = pt2e.PlaceholderObserver if dynamic else pt2e.MinMaxObserver
        self.activations = specs.QuantizationSpec(
            dtype, observer, *limits, torch.per_tensor_affine, is_dynamic=dynamic
        )
        self.weights = weights or specs.QuantizationSpec(
            torch.int8, pt2e.PerChannelMinMaxObserver, -127, 127, torch.per_channel_symmetric, 0
        )

    def annotate(self, model):
        for node in model.graph.nodes:
            if node.op != "call_function":
                continue
            inputs = node.all_input_nodes
            if node.target in (aten.conv2d.default, aten.linear.default):
                operands = {inputs[0]: self.activations, inputs[1]: self.weights}
            else:
                operands = dict.fromkeys([] if "relu" in node.name else inputs, self.activations)
            fused = any("relu" in user.name for user in node.users)
            node.meta["quantization_annotation"] = specs.QuantizationAnnotation(
                operands, None if fused else self.activations, _annotated=True
            )
        return model

    def validate(self, model):
        pass


def converted(quantizer, model=None, *, qat=False, dynamic_shapes=None, **options):
    model = (model or seeded(Net)).train(qat)
    program = torch.export.export(model, (images(0),), dynamic_shapes=dynamic_shapes)
    prepared = (flow.prepare_qat_pt2e if qat else flow.prepare_pt2e)(program.module(), quantizer)
    for seed in range(4):
        result = prepared(images(0, seed=seed))
        if qat:
            result.square().mean().backward()
            torch.optim.SGD(prepared.parameters(), lr=0.01).step()
    return flow.convert_pt2e(prepared, **options)


def x86_quantizer(**options):
    config = x86.get_default_x86_inductor_quantization_config(**options)
    return x86.X86InductorQuantizer().set_global(config)


def calls(source, name):
    return [node for node in source.graph.nodes if f".{name}." in str(node.target)]


def assert_agrees(q, source, x):
    """Within a step of the output's scale or, for a float output, of 8 bits."""
    expected = source(x).detach()
    (last,) = source.graph.output_node().all_input_nodes
    step = last.args[1] if "dequantize" in last.name else float(expected.abs().max()) / 128
    assert (q(x) - expected).abs().max() <= 1.01 * step
    assert torch.equal(q(x), q.reference(x))


PER_TENSOR = specs.QuantizationSpec(
    torch.int8, pt2e.MinMaxObserver, -128, 127, torch.per_tensor_symmetric
)
SOURCES = {
    "uint8": lambda: converted(x86_quantizer()),
    "uint8, 7 bits": lambda: converted(x86_quantizer(reduce_range=True)),
    "trained": lambda: converted(x86_quantizer(is_qat=True), qat=True),
    "int8": lambda: converted(Everywhere()),
    "int8, 7 bits": lambda: converted(Everywhere(limits=(-64, 63))),
    "one scale a weight, not folded": lambda: converted(
        Everywhere(weights=PER_TENSOR), fold_quantize=False
    ),
}


@pytest.mark.parametrize("make", SOURCES.values(), ids=SOURCES)
def test_agrees_with_its_source_in_int8(make):
    source = make()
    q = qfuse.from_quantized(source, images(0))
    assert q.report().int8_mac_share == 1
    assert not any(node.op == "torch" for node in q.graph.walk())
    assert ("stem", ["conv2d", "relu"]) in int8_layers(q)
    for x in (images(0, seed=8), images(0, seed=9) * 4):
        assert_agrees(q, source, x)
    one_by_one = torch.cat([q(sample[None]) for sample in images(0, batch=3)])
    assert torch.equal(q(images(0, batch=3)), one_by_one)


def test_scales_and_weights_are_kept_exactly(tmp_path):
    source = converted(Everywhere())
    qfuse.from_quantized(source, images(0)).save(tmp_path / "net.qf")
    q = qfuse.load(tmp_path / "net.qf")
    weights = [node.operands[1] for node in q.graph.walk() if node.op in ("conv", "linear")]
    for ours, node in zip(weights, calls(source, "dequantize_per_channel"), strict=True):
        codes, scales = (source.get_buffer(arg.target).numpy() for arg in node.args[:2])
        assert np.array_equal(ours.data, codes)
        assert np.array_equal(ours.quant.scales, scales)
    theirs = {(n.args[1], n.args[2] + 128) for n in calls(source, "quantize_per_tensor")}
    quants = {value.quant for node in q.graph.walk() for value in node.outputs if value.quant}
    assert {(quant.scale, quant.zero_point) for quant in quants} == theirs
    assert_agrees(q, source, images(0, seed=5))


def test_sizes_are_as_free_as_they_were_exported():
    free = dict.fromkeys((0, 2, 3), torch.export.Dim.AUTO)
    source = converted(Everywhere(), dynamic_shapes=(free,))
    assert_agrees(qfuse.from_quantized(source, images(0)), source, images(0, 3, 12, 6))
    fixed = converted(Everywhere())
    q = qfuse.from_quantized(torch.export.export(fixed, (images(0),)), images(0))
    assert_agrees(q, fixed, images(0))
    with pytest.raises(QfuseError, match="shape"):
        q(images(0, height=12))


def test_a_batch_size_that_is_built_in_stays():
    class Flat(nn.Conv2d):
        def forward(self, x):
            return super().forward(x).reshape(len(x), -1)

    q = qfuse.from_quantized(converted(Everywhere(), Flat(3, 4, 1)), images(0))
    with pytest.raises(QfuseError, match="shape"):
        q(images(0, batch=4))


def test_asymmetric_weights_stay_exact_in_float():
    weights = specs.QuantizationSpec(
        torch.uint8, pt2e.MinMaxObserver, 0, 255, torch.per_tensor_affine
    )
    model = seeded(Net)
    model.fc.weight.data += 0.2
    source = converted(Everywhere(weights=weights), model)
    q = qfuse.from_quantized(source, images(0))
    (fc,) = [layer for layer in q.report().layers if layer.name == "fc"]
    assert "not symmetric" in fc.reason
    assert_agrees(q, source, images(0))


def test_what_cannot_be_imported():
    x, model = images(0), seeded(Net)
    program = torch.export.export(model, (x,))
    refused = {
        "qfuse.quantize": model,
        "no form": program,
        "observers": flow.prepare_pt2e(program.module(), Everywhere()),
        "int16": converted(Everywhere(torch.int16, (-(2**15), 2**15 - 1))),
        "fixed scale": converted(Everywhere(dynamic=True), nn.Linear(8, 4)),
    }
    for message, source in refused.items():
        with pytest.raises(QfuseError, match=message):
            qfuse.from_quantized(source, x)
    with pytest.raises(QfuseError, match="fails on the example"):
        qfuse.from_quantized(converted(Everywhere()), torch.ones(2, 5))
