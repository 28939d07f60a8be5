"""A quantized module stands where its source stood, also when that is used through methods."""

import copy
import pickle
from typing import NamedTuple

import pytest
import torch
import transformers
from support.streams import CAPTURED, Detector, frames, outputs
from torch import nn

import qfuse
from qfuse import QfuseError, QfuseWarning


class Pair(NamedTuple):
    features: torch.Tensor
    norm: torch.Tensor


class Tower(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 8))

    def forward(self, x, gain=1.0):
        y = super().forward(x) * gain
        return Pair(y, y.norm(dim=1, keepdim=True))


class Towers(nn.Module):
    names = ("image", "text")

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.image, self.text = Tower(), Tower()
        self.temperature, self.labels = 2.0, {0: "cat"}
        self.eval()

    def encode_image(self, rows, **options):
        features, norm = self.image(torch.tensor(rows), **options)
        return features / norm * self.temperature

    def forward(self, x):
        return self.image(x).features + self.text(x).features


def rows(seed, count=8):
    return frames(1, count, seed)[0].tolist()


def encode(model, batch):
    return model.encode_image(batch)


def assert_quantized(actual, expected):
    error = (actual - expected).square().mean() / expected.var()
    assert 1e-9 < error < 10**-2.4


@pytest.fixture(scope="module")
def parts():
    return qfuse.quantize(Towers(), [rows(seed) for seed in range(8)], call=encode, threads=1)


def test_what_call_reaches_is_quantized_and_the_rest_is_named(parts):
    model, x = Towers(), frames(1, 3)[0]
    assert_quantized(parts.encode_image(rows(99, 3)), model.encode_image(rows(99, 3)))
    assert torch.equal(parts.text(x).features, model.text(x).features)
    report = parts.report()
    assert {layer.name for layer in report.layers} >= {"image.0", "image.2"}
    assert any("text.0, text.2" in note for note in report.notes)
    assert isinstance(parts, qfuse.QuantizedModule)
    assert isinstance(parts.lint(), list)


def test_the_report_measures_through_call(parts):
    report = parts.report(model=Towers(), data=[rows(50), rows(51)])
    assert min(report.errors.values()) > 24


def test_a_setting_reaches_the_methods_and_outlasts_a_reset(parts):
    q, before = parts.session(), parts.encode_image(rows(9))
    q.temperature = 4.0
    q.reset()
    for twin in (q, copy.deepcopy(q), pickle.loads(pickle.dumps(q))):
        assert torch.equal(twin.encode_image(rows(9)), 2 * before)
    assert parts.temperature == 2.0


def test_another_kind_of_call_runs_in_float_with_a_warning(parts):
    with pytest.warns(QfuseWarning, match="image runs in float.*'gain'"):
        actual = parts.session().encode_image(rows(9), gain=-1.0)
    assert torch.equal(actual, Towers().encode_image(rows(9), gain=-1.0))


def test_it_loads_around_the_same_model_only(parts, tmp_path):
    with pytest.warns(QfuseWarning, match="model="):
        parts.save(tmp_path / "m.qf")
    loaded = qfuse.load(tmp_path / "m.qf", model=Towers())
    assert torch.equal(loaded.encode_image(rows(9)), parts.encode_image(rows(9)))
    other = Towers()
    other.text[0].bias.data += 1
    for model, problem in ((None, "model="), (other, r"text\.0\.bias")):
        with pytest.raises(QfuseError, match=problem):
            qfuse.load(tmp_path / "m.qf", model=model)
    with pytest.raises(QfuseError, match="submodule"):
        loaded.export_onnx(tmp_path / "m.onnx")


def test_a_recipe_names_layers_as_the_model_does():
    recipe = qfuse.Recipe(keep_float=["image.2"])
    q = qfuse.quantize(Towers(), [rows(0, 64)], call=encode, recipe=recipe)
    precisions = {layer.name: layer.precision for layer in q.report().layers}
    assert (precisions["image.0"], precisions["image.2"]) == ("int8", "float")


@pytest.mark.parametrize(
    ("data", "call", "problem"),
    [
        ([rows(0)], "encode_image", "must be a function"),
        ([], encode, "is empty"),
        ([rows(0)], lambda m, batch: m.encode_text(batch), "batch 0.*encode_text"),
        ([rows(0)], lambda m, batch: None, "ran no submodule"),
        ([rows(0), [[torch.nan] * 16]], encode, "batch 1.*NaN"),
    ],
)
def test_a_wrong_call_is_named(data, call, problem):
    with pytest.raises(QfuseError, match=problem):
        qfuse.quantize(Towers(), data, call=call)


@pytest.mark.parametrize("make", [CAPTURED["buffer"][0], lambda: torch.jit.script(Detector())])
def test_state_is_kept_under_call(make):
    model, stream = make(), frames(20, seed=2)
    q = qfuse.quantize(model, frames(40), call=lambda m, x: m(x), threads=1)
    actual = outputs(q, stream)
    assert_quantized(actual, outputs(model, stream))
    assert torch.equal(outputs(q.session(), stream), actual)
    getattr(q, "reset_states", q.reset)()
    assert torch.equal(outputs(q, stream), actual)


def test_plain_attributes_stay_also_in_a_file(tmp_path):
    q = qfuse.quantize(Towers(), frames(4, 8))
    q.save(tmp_path / "m.qf")
    for module in (q, qfuse.load(tmp_path / "m.qf")):
        assert (module.temperature, module.labels) == (2.0, {0: "cat"})
        assert module.names == ("image", "text")
        with pytest.raises(AttributeError, match="call="):
            module.encode_image(rows(0))


WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "good", "bad", "film", "not"]
SENTENCES = ["a good film", "not a good film", "bad", "a bad bad film", "not bad"]
SMALL = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 32}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=10, num_hidden_layers=1, num_labels=3, initializer_range=0.2, **SMALL
    )
    model = transformers.BertForSequenceClassification(config).eval()
    tokenizer = transformers.BertTokenizer(vocab={word: i for i, word in enumerate(WORDS)})
    q = qfuse.quantize(model, [dict(tokenizer(SENTENCES, padding=True, return_tensors="pt"))])
    q.save(path := tmp_path_factory.mktemp("bert") / "m.qf")
    return model, tokenizer, {"fresh": q, "loaded": qfuse.load(path)}


@pytest.mark.parametrize("which", ["fresh", "loaded"])
def test_it_takes_return_dict_and_its_kin(bert, which):
    _, tokenizer, modules = bert
    q, batch = modules[which], tokenizer("a film", return_tensors="pt")
    logits = q(**batch).logits
    flags = {"output_attentions": False, "output_hidden_states": None, "use_cache": False}
    assert torch.equal(q(**batch, return_dict=True, **flags)["logits"], logits)
    (alone,) = q(**batch, return_dict=False)
    assert torch.equal(alone, logits)
    assert q.num_labels == q.config.num_labels == 3
    with pytest.raises(QfuseError, match="output_hidden_states"):
        q(**batch, output_hidden_states=True)


@pytest.mark.parametrize("which", ["fresh", "loaded"])
def test_it_works_in_a_text_pipeline(bert, which):
    model, tokenizer, modules = bert

    def scores(module):
        classify = transformers.pipeline("text-classification", module, tokenizer=tokenizer)
        results = classify(["a bad film", "good"], top_k=None, batch_size=2)
        return [{entry["label"]: entry["score"] for entry in result} for result in results]

    for actual, expected in zip(scores(modules[which]), scores(model), strict=True):
        assert actual == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("which", ["fresh", "loaded"])
def test_it_works_in_a_pipeline_that_numbers_the_outputs(bert, which):
    model, tokenizer, modules = bert
    actual, expected = (
        torch.tensor(transformers.pipeline("feature-extraction", m, tokenizer=tokenizer)("a film"))
        for m in (modules[which], model)
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=0.1)
