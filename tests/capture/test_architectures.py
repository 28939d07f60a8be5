"""Well-known architectures, shrunk and with random weights, need no step in PyTorch."""

import pytest
import torch
from support.capturing import Function, assert_matches, captured, operators, randn
from torch import nn

pytestmark = pytest.mark.slow

ENCODER = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 32}
ENCODER["num_hidden_layers"] = 1


def tokens(batch, length):
    ids = torch.arange(batch * length).view(batch, length) % 50
    mask = torch.ones_like(ids)
    mask[-1, length // 2 + 1 :] = 0
    return {"input_ids": ids, "attention_mask": mask}


def hugging_face(name, config, **options):
    transformers = pytest.importorskip("transformers")
    return getattr(transformers, name)(getattr(transformers, config)(**options)).eval()


def check(model, example, *others):
    graph = captured(model, **example)
    assert [node.reason for node in graph.walk() if node.op == "torch"] == []
    for other in others:
        assert_matches(graph, model, **other)
    return graph


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_bert(attention):
    model = hugging_face("BertModel", "BertConfig", attn_implementation=attention, **ENCODER)
    graph = check(model, tokens(4, 7), tokens(1, 1), tokens(1, 12), tokens(3, 1))
    assert [guard.text for guard in graph.guards] == ["length <= 512"]
    masks = [node.inputs[3].shape[1:3] for node in graph.walk() if node.op == "attention"]
    assert masks == [(1, 1)] * (attention == "sdpa")


def test_distilbert():
    options = {"n_layers": 1, "dim": 16, "n_heads": 2, "hidden_dim": 32}
    model = hugging_face("DistilBertForSequenceClassification", "DistilBertConfig", **options)
    check(model, tokens(1, 7), tokens(3, 12))


@pytest.mark.parametrize("names", [("input_ids",), ("input_ids", "attention_mask")])
def test_gpt2(names):
    options = {"n_layer": 1, "n_embd": 16, "n_head": 2, "use_cache": False}
    model = hugging_face("GPT2Model", "GPT2Config", **options)
    calls = [tokens(1, 7), tokens(3, 12), tokens(2, 1)]
    check(model, *({name: call[name] for name in names} for call in calls))


def test_vit():
    model = hugging_face("ViTForImageClassification", "ViTConfig", image_size=32, **ENCODER)
    graph = check(model, *({"pixel_values": randn(n, 3, 32, 32)} for n in (1, 3)))
    assert [node.inputs[3] for node in graph.walk() if node.op == "attention"] == [None]


def test_whisper_encoder():
    sizes = {"d_model": 12, "num_mel_bins": 8, "max_source_positions": 10, "encoder_ffn_dim": 16}
    model = hugging_face(
        "WhisperModel", "WhisperConfig", encoder_layers=1, decoder_layers=0, **sizes
    )
    check(model.encoder, *({"input_features": randn(n, 8, 20)} for n in (1, 3)))


def test_hugging_face_resnet():
    options = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
    model = hugging_face("ResNetForImageClassification", "ResNetConfig", **options)
    check(model, {"pixel_values": randn(1, 3, 32, 32)}, {"pixel_values": randn(2, 3, 45, 20)})


@pytest.mark.parametrize("name", ["resnet10t", "mobilenetv3_small_050", "test_efficientnet"])
def test_timm(name):
    model = pytest.importorskip("timm").create_model(name).eval()
    check(model, {"x": randn(1, 3, 32, 32)}, {"x": randn(2, 3, 45, 70)})


def test_pytorchs_own_transformer():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)

    def forward(model, x, padding):
        y = model.encoder(x, src_key_padding_mask=padding)
        return model.attention(y, x, x)

    model = Function(
        forward, encoder=encoder, attention=nn.MultiheadAttention(8, 2, batch_first=True)
    )
    calls = [(randn(n, t, 8), tokens(n, t)["attention_mask"] == 0) for n, t in ((1, 5), (3, 7))]
    graph = captured(model, *calls[0])
    assert "attention" in operators(graph)
    assert "torch" not in operators(graph)
    assert_matches(graph, model, *calls[1])
