"""Published architectures, unmodified, with random weights and small inputs."""

import dataclasses

import pytest
import torch
from support.checks import Net, assert_close, checked, fusions, is_all_int8, layers, noise
from support.snr import snr_db
from torch import nn

import qfuse

RESNETS = {
    "torchvision-18": ("torchvision.models", lambda library: library.resnet18()),
    "torchvision-50": ("torchvision.models", lambda library: library.resnet50()),
    "timm-18": ("timm", lambda library: library.create_model("resnet18", zero_init_last=False)),
    "timm-50": ("timm", lambda library: library.create_model("resnet50", zero_init_last=False)),
    "transformers-50": (
        "transformers",
        lambda library: library.ResNetForImageClassification(library.ResNetConfig(num_labels=1000)),
    ),
}
# The methods that improve accuracy are slow, and have no bearing on structure.
QUICK = qfuse.Recipe(range="minmax", equalize=False, error_feedback=False, bias_correction=False)


def logits(result):
    return getattr(result, "logits", result)


@pytest.mark.slow
@pytest.mark.parametrize("name", RESNETS)
def test_a_resnet_is_wholly_fused_int8_at_any_size(name, tmp_path):
    library, create = RESNETS[name]
    torch.manual_seed(0)
    model = create(pytest.importorskip(library)).eval()
    quantized = qfuse.quantize(model, noise(1, 3, 64, 64), recipe=QUICK)
    assert is_all_int8(quantized)
    assert not {step["ops"][0] for step in layers(quantized)} & {"relu", "batch_norm", "add"}
    blocks = 8 if name.endswith("18") else 16
    assert fusions(quantized).count("conv2d+batch_norm+add+relu") == blocks
    assert [node.op for node in quantized.graph.walk() if "quantize" in node.op] == ["quantize"]

    x = noise(2, 3, 48, 70, seed=1)
    with torch.no_grad():
        assert snr_db(logits(model(x)), logits(quantized(x))) > 20
    quantized.save(tmp_path / "model.qf")
    float_size = sum(weight.nbytes for weight in model.parameters())
    assert (tmp_path / "model.qf").stat().st_size <= 0.27 * float_size


@pytest.mark.slow
def test_a_mobile_network_passes_codes_between_all_its_steps():
    torch.manual_seed(0)
    model = pytest.importorskip("torchvision.models").mobilenet_v3_small()
    # A random network whose activations bend at zero magnifies every error; a trained one does not.
    for norm in (module for module in model.modules() if isinstance(module, nn.BatchNorm2d)):
        nn.init.constant_(norm.weight, 0.5)
        nn.init.ones_(norm.bias)
    x, unseen = noise(64, 3, 32, 32), noise(16, 3, 32, 32, seed=1)
    # Without statistics of their own, the batch norms let the signal die out.
    torch.optim.swa_utils.update_bn([x], model)
    quantized = qfuse.quantize(
        model.eval(), x, recipe=dataclasses.replace(QUICK, per_token=False, activation_bits=8)
    )
    # Less their mean, so that logits which ignored the input would score 0 dB.
    expected, actual = (y - y.mean(0) for y in (model(unseen), quantized(unseen)))
    assert snr_db(expected, actual) > 13
    assert is_all_int8(quantized)
    firsts = {step["ops"][0] for step in layers(quantized)}
    assert firsts == {"conv2d", "adaptive_avg_pool2d", "mul", "linear"}
    assert [node.op for node in quantized.graph.walk() if "quantize" in node.op] == ["quantize"]


@pytest.mark.parametrize("attention", ["eager", pytest.param("sdpa", marks=pytest.mark.slow)])
def test_a_hugging_face_encoder_as_it_comes(attention, tmp_path):
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 64}
    config = transformers.BertConfig(
        **sizes, num_hidden_layers=2, num_attention_heads=2, attn_implementation=attention
    )
    model = transformers.BertForSequenceClassification(config).eval()

    def batch(size, length):
        mask = torch.arange(length) < torch.randint(1, length + 1, (size, 1))
        return {"input_ids": torch.randint(50, (size, length)), "attention_mask": mask.long()}

    quantized = qfuse.quantize(model, [{**batch(4, n), "labels": torch.ones(4)} for n in (6, 9)])
    assert {step["engine"] for step in layers(quantized)} == {"native"}
    kinds = [node.op for node in quantized.graph.walk()]
    # The last layer's query is apart from its key and value, since only one token needs it.
    assert (kinds.count("linear"), kinds.count("attention")) == (4 + 5 + 2, 2)
    assert not {"quantize", "dequantize", "softmax"} & set(kinds)

    quantized.save(tmp_path / "model.qf")
    loaded, inputs = qfuse.load(tmp_path / "model.qf"), batch(3, 13)
    expected, result = model(**inputs), quantized(**inputs)
    assert type(result) is type(expected)
    assert snr_db(expected.logits, result.logits) > 25
    assert torch.equal(loaded(**inputs).logits, result.logits)
    assert loaded.config.id2label == quantized.config.id2label == config.id2label


def rotate(m, x):
    positions = torch.arange(x.shape[1]).float().expand(x.shape[0], 1, -1)
    angles = (m.frequencies[None, :, None] @ positions).mT
    real, imaginary = m.project(x).chunk(2, -1)
    return m.head(real * angles.cos() - imaginary * angles.sin())


def test_rotary_positions_are_native_and_hold_far_past_the_calibrated_length():
    torch.manual_seed(0)
    parts = {"project": nn.Linear(16, 16), "head": nn.Linear(8, 8, bias=False)}
    model = Net(rotate, frequencies=0.3 ** torch.arange(8), **parts)
    quantized = checked(model, noise(64, 12, 16))
    assert {step["engine"] for step in layers(quantized)} == {"native"}
    assert quantized.report().to_dict()["int8_mac_share"] == 1
    assert_close(model, quantized, noise(2, 2000, 16, seed=1) / 2, least_db=25)


@pytest.mark.parametrize("inputs", [1, 3])
@pytest.mark.parametrize(
    "waves",
    [torch.sin, lambda a: (6 * a).cos(), lambda a: a.sin() + a.cos()],
    ids=["fused", "scaled", "both"],
)
def test_angles_that_a_layer_makes_from_positions_hold_past_the_calibrated_ones(inputs, waves):
    torch.manual_seed(0)
    parts = {"angles": nn.Linear(inputs, 8), "head": nn.Linear(8, 8, bias=False)}
    model = Net(lambda m, positions: m.head(waves(m.angles(positions))), **parts)
    quantized = checked(model, 10 * noise(256, inputs))
    assert "sin or cos" in str(quantized.report())
    assert_close(model, quantized, 300 * noise(64, inputs, seed=1), least_db=30)


def test_angles_of_many_turns_are_not_rounded_to_8_bits():
    model = Net(lambda m, t: m.head((1000 * t).sin()), head=nn.Linear(8, 8))
    checked(model, noise(64, 8))
