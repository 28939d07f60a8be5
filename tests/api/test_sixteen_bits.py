"""16-bit activations, from the recipe to the file."""

import pytest
import torch
from support.checks import Net, batch_norm, noise, quantize
from support.snr import snr_db
from torch import nn
from torch.nn import functional as F

import qfuse
from qfuse import ops
from qfuse.quantization.steps import reason, steps


def network():
    def forward(m, x):
        x = F.max_pool2d(F.relu(m.norm(m.stem(F.pad(x, (1, 1, 1, 1))))), 2)
        y = F.relu6(m.project(F.silu(m.depthwise(x))) + x)
        y = y * torch.sigmoid(m.gate(y.mean((2, 3), keepdim=True)))
        y = torch.cat([m.up(y), F.interpolate(x, scale_factor=2, mode="bilinear")], 1)
        return m.head(F.avg_pool2d(torch.tanh(y), 4).flatten(1))

    torch.manual_seed(0)
    model = Net(
        forward,
        stem=nn.Conv2d(3, 16, 3),
        norm=batch_norm(16),
        depthwise=nn.Conv2d(16, 16, 3, padding=1, groups=16),
        project=nn.Conv2d(16, 16, 1),
        gate=nn.Conv2d(16, 16, 1),
        up=nn.ConvTranspose2d(16, 8, 2, 2),
        head=nn.Linear(96, 10),
    )
    return model, noise(16, 3, 8, 8), noise(4, 3, 8, 8, seed=1)


def layer_bits(quantized):
    """For each layer, the bits of its input and of its output. Floats have 32."""

    def bits(value):
        return value.quant.bits if value.quant else 32

    layers = [node for node in quantized.graph.walk() if node.operator.is_layer]
    return {node.name: (bits(node["x"]), bits(node.output)) for node in layers}


def accuracy(model, quantized, x):
    with torch.no_grad():
        return snr_db(model(x), quantized(x))


@pytest.fixture(scope="module")
def wide():
    model, calibration, unseen = network()
    return model, quantize(model, calibration, activation_bits=16), unseen


def test_every_tensor_has_sixteen_bits_and_every_step_runs_on_them(wide):
    graph = wide[1].graph
    assert {v.quant.bits for node in graph.walk() for v in node.outputs if v.quant} == {16}
    assert not [node for node in steps(graph.body) if reason(node)]
    assert [node.op for node in graph.walk() if node.operator.is_conversion] == ["quantize"]


def test_the_kernels_and_the_saved_file_give_the_references_bits(wide, tmp_path):
    _, quantized, x = wide
    (expected,) = ops.Interpreter(quantized.graph).run([x.numpy()])
    quantized.save(tmp_path / "model.qf")
    for runner in (quantized, qfuse.load(tmp_path / "model.qf")):
        assert torch.equal(runner(x), torch.from_numpy(expected))


def test_inputs_three_times_beyond_calibration_do_not_saturate(wide):
    model, quantized, x = wide
    assert accuracy(model, quantized, 3 * x) > 38


@pytest.mark.filterwarnings("ignore::qfuse.QfuseWarning")
def test_a_signal_that_eight_bits_lose_beside_an_outlier_survives():
    torch.manual_seed(0)
    model = Net(lambda m, x: m.second(m.first(x)), first=nn.Linear(32, 32), second=nn.Linear(32, 8))
    calibration, unseen = noise(64, 32), noise(64, 32, seed=1)
    calibration[0] *= 200
    settings = {"range": "minmax", "per_token": False}
    narrow, wide = (quantize(model, calibration, activation_bits=n, **settings) for n in (8, 16))
    assert accuracy(model, narrow, unseen) < 15
    assert accuracy(model, wide, unseen) > 35


@pytest.mark.parametrize(("default", "ruled"), [(8, 16), (16, 8)])
def test_a_rule_sets_what_its_layer_reads_and_writes_at_no_extra_step(wide, default, ruled):
    model, calibration, unseen = network()
    rules = [qfuse.Rule("gate", activation_bits=ruled)]
    quantized = quantize(model, calibration, activation_bits=default, rules=rules)
    bits = layer_bits(quantized)
    assert bits.pop("gate") == (ruled, ruled)
    assert {pair[0] for pair in bits.values()} == {default}
    assert len(quantized.graph.body.nodes) == len(wide[1].graph.body.nodes)
    assert accuracy(model, quantized, unseen) > 30


def test_a_transformers_linear_layers_take_sixteen_bits_in_place_of_per_token_scales():
    torch.manual_seed(0)
    model = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    quantized = quantize(model, noise(8, 6, 16), activation_bits=16)
    assert {pair[0] for pair in layer_bits(quantized).values()} == {16}
    assert accuracy(model, quantized, noise(2, 6, 16, seed=1)) > 45


@pytest.mark.parametrize("name", ["*", "left"])
def test_a_product_of_sixteen_bit_activations_runs_in_float_and_says_why(name):
    torch.manual_seed(0)
    model = Net(lambda m, x: m.left(x) @ m.right(x).mT, left=nn.Linear(8, 8), right=nn.Linear(8, 8))
    rules = [qfuse.Rule(name, activation_bits=16)]
    quantized = quantize(model, noise(8, 5, 8), activation_bits=8, per_token=False, rules=rules)
    (product,) = (node for node in quantized.graph.walk() if node.op == "matmul")
    assert "16-bit" in product.reason
    assert accuracy(model, quantized, noise(2, 5, 8, seed=1)) > 28


@pytest.mark.parametrize("bits", [4, 32, "16", 16.0, True, None])
def test_other_widths_are_refused(bits):
    with pytest.raises(qfuse.QfuseError, match='Make it 8, 16 or "auto"'):
        qfuse.Recipe(activation_bits=bits)
    with pytest.raises(qfuse.QfuseError, match="activation_bits"):
        qfuse.Rule("head", activation_bits=bits)


def test_the_setting_is_saved_with_the_recipe(tmp_path):
    recipe = qfuse.Recipe(activation_bits=16, rules=[qfuse.Rule("head", activation_bits=8)])
    recipe.save(tmp_path / "recipe.toml")
    assert qfuse.Recipe.load(tmp_path / "recipe.toml") == recipe
