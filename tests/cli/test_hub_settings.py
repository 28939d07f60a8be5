"""What a hub model's authors set beside its weights: sides, labels, scores and pooling."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

from qfuse import QfuseError
from qfuse.cli.preprocessing import text_settings
from qfuse.cli.sources import load_source

TEXTS = ["a good film", "not " + "very " * 20 + "bad", "bad"]


def edited(original, folder, files):
    """A copy of a model's folder, with these entries in its JSON files."""
    shutil.copytree(original, folder, dirs_exist_ok=True)
    for name, entries in files.items():
        path = folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(
            json.dumps(json.loads(path.read_text()) | entries if path.exists() else entries)
        )
    return f"hf:{folder}"


def tokens(source, texts=TEXTS):
    settings = text_settings(json.loads(json.dumps(source.metadata)))
    return {k: torch.from_numpy(v) for k, v in settings.apply([(t,) for t in texts]).items()}


@pytest.mark.parametrize("side", ["truncation_side", "padding_side"])
def test_the_tokenizers_sides(tiny_bert, tmp_path, side):
    source = load_source(edited(tiny_bert, tmp_path, {"tokenizer_config.json": {side: "left"}}))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    theirs = tokenizer(TEXTS, padding=True, truncation=True, max_length=16)
    assert getattr(tokenizer, side) == "left"
    assert {name: tensor.tolist() for name, tensor in tokens(source).items()} == dict(theirs)


def test_a_text_is_cut_to_the_positions_after_robertas_padding(tiny_bert, tmp_path):
    name = edited(tiny_bert, tmp_path, {})
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    config = transformers.RobertaConfig(vocab_size=11, max_position_embeddings=10, **sizes)
    transformers.RobertaModel(config).save_pretrained(tmp_path)
    source = load_source(name)
    assert source.model(**tokens(source))[0].shape == (3, 8, 8)


@pytest.mark.parametrize(
    ("entries", "scores"),
    [
        ({}, "sigmoid"),
        ({"problem_type": "regression"}, "raw"),
        ({"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}, "raw"),
        ({"sentence_transformers": {"activation_fn": "torch.nn.Identity"}}, "raw"),
    ],
)
def test_the_score_of_a_single_label(tiny_bert, tmp_path, entries, scores):
    name = edited(tiny_bert, tmp_path, {})
    config = transformers.AutoConfig.from_pretrained(tiny_bert, num_labels=1)
    config.update(entries)
    transformers.BertForSequenceClassification(config).save_pretrained(tmp_path)
    assert load_source(name).metadata["scores"] == scores


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        ({"label_names": {2: "owl", 0: "cat", 1: "dog"}}, ["cat", "dog", "owl"]),
        ({"label_names": {2: "owl"}}, ["0", "1", "owl"]),
        (
            {"label_names": ["n1", "n2", "n3"], "label_descriptions": {"n2": "dog"}},
            ["n1", "dog", "n3"],
        ),
    ],
)
def test_timms_labels(tmp_path, labels, classes):
    timm = pytest.importorskip("timm")
    model = timm.create_model("test_resnet", num_classes=3)
    timm.models.save_for_hf(model, tmp_path, model_config=labels, safe_serialization=True)
    assert load_source(f"timm:local-dir:{tmp_path}").metadata["classes"] == classes


def sentence_model(bert, folder, pooling, stages=(), files=None):
    kinds = ["Transformer", "Pooling", *stages]
    modules = [
        {"type": f"sentence_transformers.models.{kind}", "path": f"{i}_{kind}" if i else ""}
        for i, kind in enumerate(kinds)
    ]
    usual = {
        "modules.json": modules,
        "1_Pooling/config.json": pooling,
        "sentence_bert_config.json": {"max_seq_length": 8},
    }
    return edited(bert, folder, usual | (files or {}))


def token_vectors(bert, text):
    """Of one text, which needs no padding."""
    ids = transformers.AutoTokenizer.from_pretrained(bert)(text, truncation=True, max_length=8)
    return transformers.AutoModel.from_pretrained(bert)(torch.tensor([ids["input_ids"]]))[0][0]


def weighted(x):
    weights = torch.arange(1.0, len(x) + 1)
    return weights @ x / weights.sum()


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [
        ({"pooling_mode_mean_tokens": True}, lambda x: x.mean(0)),
        (
            {"pooling_mode_max_tokens": True, "pooling_mode_cls_token": True},
            lambda x: torch.cat([x[0], x.amax(0)]),
        ),
        (
            {"pooling_mode": ["lasttoken", "weightedmean", "mean_sqrt_len_tokens"]},
            lambda x: torch.cat([x[-1], weighted(x), x.sum(0) / len(x) ** 0.5]),
        ),
    ],
)
def test_pooling_and_length(tiny_bert, tmp_path, pooling, pool):
    source = load_source(sentence_model(tiny_bert, tmp_path, pooling))
    expected = torch.stack([pool(token_vectors(tiny_bert, text)) for text in TEXTS])
    torch.testing.assert_close(source.model(**tokens(source))["sentence_embedding"], expected)


def test_a_prompt_a_dense_layer_and_normalisation_reach_the_command(tiny_bert, tmp_path, cli):
    files = {
        "2_Dense/config.json": {"in_features": 32, "out_features": 12},
        "config_sentence_transformers.json": {"prompts": {"q": "a "}, "default_prompt_name": "q"},
    }
    folder, dense = tmp_path / "model", torch.nn.Linear(32, 12)
    name = sentence_model(
        tiny_bert, folder, {"include_prompt": False}, ["Dense", "Normalize"], files
    )
    safetensors.torch.save_file(
        dense.state_dict(prefix="linear."), folder / "2_Dense/model.safetensors"
    )
    (tmp_path / "a.txt").write_text("\n".join(TEXTS))
    assert cli("quantize", name, "-c", "a.txt", "-o", "m.qf", "--json")["torch_steps"] == 0
    (result,) = cli("run", "m.qf", "not a good film", "--json")
    expected = dense(token_vectors(tiny_bert, "a not a good film")[2:].mean(0)).tanh()
    embedding = next(iter(result["outputs"].values()))
    np.testing.assert_allclose(embedding, (expected / expected.norm()).detach(), atol=0.03)


def test_a_stage_that_cannot_be_rebuilt_is_refused(tiny_bert, tmp_path):
    with pytest.raises(QfuseError, match="has a Router stage"):
        load_source(sentence_model(tiny_bert, tmp_path, {}, ["Router"]))
