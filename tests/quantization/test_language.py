"""Language models are quantized layer by layer, with rotated inputs and a tied table held once."""

import numpy as np
import onnxruntime
import pytest
import torch
from safetensors.numpy import load_file
from support.language import VOCABULARY, WIDTH, WORDS, Model, ids, quantized, tables, unseen_db
from support.snr import snr_db
from torch import nn
from transformers import BertConfig, BertForMaskedLM, LlamaConfig, LlamaForCausalLM

import qfuse
from qfuse.quantization.language.fitting import _inverted
from qfuse.quantization.weights import weight_bits

pytestmark = pytest.mark.filterwarnings("ignore:The quantized model is far")


# A promise of accuracy takes the search that other models get.
@pytest.mark.parametrize("settings", [{}, {"smooth": False}, {"min_snr_db": 20}])
def test_a_tied_table_is_stored_once(settings, tmp_path):
    model = Model()
    q = quantized(model, **settings)
    q.save(tmp_path / "tied.qf")
    assert [table.dtype for table in tables(q)] == [np.int8]
    assert unseen_db(q, model) > 35
    assert torch.equal(qfuse.load(tmp_path / "tied.qf")(ids(3)), q(ids(3)))
    assert not q.report().to_dict()["findings"]


def test_a_table_keeps_its_own_codes_if_its_layer_stays_in_float():
    model = Model()
    q = quantized(model, keep_float=["head"])
    assert sorted(table.dtype.name for table in tables(q)) == ["float32", "int8"]
    assert unseen_db(q, model) > 35


def test_rotation_tames_outliers_that_no_channel_owns():
    model = Model(tied=False, width=1024, depth=0, outliers=100)
    plain, rotated = (quantized(model, smooth=s, keep_float=["table"]) for s in (False, True))
    assert unseen_db(rotated, model) > unseen_db(plain, model) + 3


def test_a_sparse_input_that_cannot_be_rotated_keeps_its_zeros(monkeypatch):
    model = Model(tied=False, width=200, depth=0)
    model.table.weight.data = (torch.randn(VOCABULARY, 200) - 1.5).relu()
    kept = quantized(model)
    monkeypatch.setattr("qfuse.quantization.language.statistics.SPARSE", 0)
    assert unseen_db(kept, model) > unseen_db(quantized(model), model) + 1


def test_four_bits_gain_from_fitting_and_the_report_tells_the_truth():
    model = Model()
    nearest, fitted = (quantized(model, weight_bits=4, error_feedback=f) for f in (False, True))
    assert unseen_db(fitted, model) > unseen_db(nearest, model) + 3
    (reported,) = fitted.report().to_dict()["errors"].values()
    assert reported == pytest.approx(unseen_db(fitted, model), abs=1.5)


@pytest.mark.parametrize("rows", [16, 1])
def test_random_tokens_help_on_text_of_another_kind(rows, monkeypatch):
    model, other = Model(tied=False), ids(3) + WORDS
    # Each kind of text has directions of its own.
    for start in range(0, VOCABULARY, WORDS):
        model.table.weight[start : start + WORDS] = torch.randn(1, 8) @ torch.randn(8, WIDTH) / 8
        part = model.table.weight[start : start + WORDS]
        part += torch.randn(len(part), 8) @ torch.randn(8, WIDTH) / 3
    recipe = qfuse.Recipe(weight_bits=4, rules=[qfuse.Rule("table", weight_bits=8)])
    batches = torch.cat([ids(1), ids(2)]).view(rows, -1).split(8)
    helped = qfuse.quantize(model, batches, recipe=recipe)
    monkeypatch.setattr("qfuse.quantization.language.calibrator.scrambled", lambda *_: [])
    plain = qfuse.quantize(model, batches, recipe=recipe)
    assert snr_db(model(other), helped(other)) > snr_db(model(other), plain(other)) + 0.2


def test_only_a_rule_gives_the_last_layer_four_bits():
    def bits(q):
        weights = [node["weight"] for node in q.graph.walk() if node.operator.has_weight]
        return {hasattr(w.quant, "codebooks") for w in weights if w.shape[0] == VOCABULARY}

    model = Model()
    ruled = quantized(model, weight_bits=4, rules=[qfuse.Rule("head", weight_bits=4)])
    assert (bits(quantized(model, weight_bits=4)), bits(ruled)) == ({False}, {True})
    assert len(tables(ruled)) == 1
    assert unseen_db(ruled, model) > 15


def test_the_last_layers_keep_8_bits_as_far_as_they_are_few(monkeypatch):
    monkeypatch.setattr("qfuse.quantization.language.sparing.LAST_SHARE", 0.15)
    report = quantized(Model(), weight_bits=4).report()
    bits = [x.weight_bits for x in report.layers if x.weight_bits and "linear" in x.ops]
    assert bits == [4, 4, 4, 4, 8, 8, 8]
    assert any("blocks.2.up" in note and "keep 8 bits" in note for note in report.notes)


@pytest.fixture
def rare_rows_pay(monkeypatch):
    monkeypatch.setattr("qfuse.quantization.language.vocabulary.FEWEST_WEIGHTS", 1)


def bits_of(q, name):
    nodes = [node for node in q.graph.walk() if node.operator.has_weight and node.name == name]
    return [bits for node in nodes if (bits := weight_bits(node))]


@pytest.mark.parametrize("tied", [True, False])
def test_rare_tokens_take_four_bits_and_layers_get_the_bytes(tied, request, tmp_path):
    model = Model(tied, depth=8)
    whole = quantized(model, weight_bits=4)
    request.getfixturevalue("rare_rows_pay")
    split = quantized(model, weight_bits=4)
    assert (bits_of(whole, "head"), bits_of(split, "head")) == ([8], [8, 4])
    assert bits_of(split, "table") == ([8, 4] if tied else [4])
    downs = [bits for index in range(8) for bits in bits_of(split, f"blocks.{index}.down")]
    assert downs == [8, 8, 8, 4, 4, 8, 8, 8]
    sizes = []
    for q in (whole, split):
        q.save(tmp_path / "model.qf")
        sizes.append(sum(a.nbytes for a in load_file(tmp_path / "model.qf").values()))
    assert sizes[1] < 1.02 * sizes[0]
    unseen = ids(3)
    assert torch.equal(qfuse.load(tmp_path / "model.qf")(unseen), split(unseen))
    common = [snr_db(model(unseen)[..., :WORDS], q(unseen)[..., :WORDS]) for q in (whole, split)]
    assert common[1] > common[0] + (1 if tied else 0)
    (reported,) = split.report().to_dict()["errors"].values()
    assert reported == pytest.approx(unseen_db(split, model), abs=1.5)


def test_a_split_vocabulary_has_every_token_and_no_other(rare_rows_pay, monkeypatch):
    monkeypatch.setattr("qfuse.quantization.language.fitting.CHUNK", {8: 2**13, 4: 2**13})
    model = Model(depth=1)
    model.head.bias = nn.Parameter(8 * torch.randn(VOCABULARY), requires_grad=False)
    q, every = quantized(model, weight_bits=4), torch.arange(VOCABULARY)[None]
    assert bits_of(q, "head") == [8, 4]
    expected, actual = model(every)[0], q(every)[0]
    for axis in (0, 1):
        assert ((actual - expected).norm(dim=axis) < 0.3 * expected.norm(dim=axis)).all()
    for bad in (-1, VOCABULARY):
        with pytest.raises(qfuse.QfuseError, match="out of range in table"):
            q(torch.tensor([[1, bad]]))


def test_a_last_layer_with_a_slope_for_each_token_stays_whole(rare_rows_pay):
    class Sloped(Model):
        def forward(self, input_ids):
            y = super().forward(input_ids)
            return y.relu() + torch.linspace(0, 1, VOCABULARY) * y.clamp(max=0)

    model = Sloped(depth=1)
    q = quantized(model, weight_bits=4)
    assert bits_of(q, "head") == [8]
    assert unseen_db(q, model) > 30


def test_a_split_vocabulary_exports_to_onnx(rare_rows_pay, tmp_path):
    q, every = quantized(Model(depth=1), weight_bits=4), torch.arange(VOCABULARY)[None]
    assert bits_of(q, "table") == [8, 4]
    q.export_onnx(tmp_path / "split.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "split.onnx")
    (logits,) = session.run(None, {session.get_inputs()[0].name: every.numpy()})
    assert snr_db(q(every), torch.from_numpy(logits)) > 40


def test_the_vocabulary_stays_whole_if_its_end_is_in_use_or_a_rule_speaks(rare_rows_pay):
    model, recipe = Model(depth=1), qfuse.Recipe(weight_bits=4)
    late = qfuse.quantize(model, [VOCABULARY - ids(seed) for seed in (1, 2)], recipe=recipe)
    ruled = quantized(model, weight_bits=4, rules=[qfuse.Rule("table", weight_bits=8)])
    assert (
        bits_of(late, "head") == bits_of(ruled, "head") == bits_of(quantized(model), "head") == [8]
    )


def test_padding_is_no_token_in_use(rare_rows_pay):
    mask = (torch.arange(64) < 30).long().repeat(8, 1)
    batches = [(ids(seed).where(mask == 1, VOCABULARY - 1), mask) for seed in (1, 2)]
    recipe = qfuse.Recipe(weight_bits=4)
    q = qfuse.quantize(Model(depth=1), batches, inputs=lambda batch: batch, recipe=recipe)
    assert bits_of(q, "head") == [8, 4]


def test_a_split_vocabulary_generates_what_whole_passes_give(rare_rows_pay, tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 128, "num_hidden_layers": 1}
    settings = {"use_cache": False, "tie_word_embeddings": True, "eos_token_id": None}
    config = LlamaConfig(
        vocab_size=VOCABULARY, num_attention_heads=2, initializer_range=0.3, **sizes, **settings
    )
    q = quantized(LlamaForCausalLM(config).eval(), weight_bits=4)
    assert bits_of(q, "lm_head") == [8, 4]
    q.save(tmp_path / "split.qf")
    prompt = [5, 900, 7]
    tokens = prompt + list(
        qfuse.runtime.load(tmp_path / "split.qf").generate(prompt, max_new_tokens=8)
    )
    assert q(torch.tensor([tokens])).logits[0, 2:-1].argmax(-1).tolist() == tokens[3:]


@pytest.mark.parametrize(("key_heads", "spared"), [(1, True), (8, False)])
def test_attentions_values_keep_8_bits_if_their_layers_are_narrow(key_heads, spared):
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 32, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 8, "num_key_value_heads": key_heads}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=WORDS, use_cache=False, **sizes, **heads))
    layers = quantized(model.eval(), weight_bits=4).report().layers
    bits = {x.name.split(".")[-1]: x.weight_bits for x in layers if "linear" in x.ops}
    assert (bits["q_proj"], bits.get("v_proj")) == (4, 8 if spared else None)  # Else it is merged.


@pytest.mark.parametrize(("bits", "least_db"), [(8, 35), (4, 22)])
def test_a_masked_language_model_takes_the_sweep(bits, least_db):
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 128, "num_hidden_layers": 1}
    config = BertConfig(
        vocab_size=VOCABULARY, num_attention_heads=2, initializer_range=0.1, **sizes
    )
    model = BertForMaskedLM(config).eval().requires_grad_(False)
    model.cls.predictions.decoder.bias.normal_(0, 0.5)
    real, second = torch.arange(64) < torch.arange(29, 65, 5)[:, None], torch.arange(64) > 20
    given = {"attention_mask": real.long(), "token_type_ids": second.long().repeat(8, 1)}
    *batches, unseen = ({"input_ids": ids(seed) * real, **given} for seed in (1, 2, 3))
    q = qfuse.quantize(model, batches, recipe=qfuse.Recipe(weight_bits=bits))
    assert not q.report().to_dict()["trials"]
    assert len(tables(q)) == 1
    assert snr_db(model(**unseen).logits[real], q(**unseen).logits[real]) > least_db


def test_a_covariance_with_a_loud_direction_is_inverted_accurately():
    x = np.random.default_rng(0).standard_normal((2000, 768), np.float32)
    x[0] *= 100
    covariance, identity = x.T @ x / len(x), np.eye(768, dtype=np.float32)
    covariance += 0.4 * covariance.diagonal().mean() * identity
    assert np.abs(_inverted(covariance) @ covariance - identity).max() < 1e-3


def test_what_is_under_the_padding_changes_nothing():
    mask = (torch.arange(64) < 40).long().expand(8, -1)
    results = []
    for padding in (0, VOCABULARY - 1):
        batches = [(ids(seed).where(mask == 1, padding), mask) for seed in (1, 2)]
        q = qfuse.quantize(Model(), batches, inputs=lambda batch: batch)
        results.append(q(ids(3), mask))
    assert torch.equal(*results)
