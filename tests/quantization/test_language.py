"""Language models are quantized layer by layer, with rotated inputs and a tied table held once."""

import mmap
import sys
import tempfile
import tracemalloc

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from safetensors.numpy import load_file
from support.snr import snr_db
from torch import nn
from transformers import BertConfig, BertForMaskedLM, LlamaConfig, LlamaForCausalLM
from transformers.pytorch_utils import Conv1D

import qfuse
from qfuse import spill
from qfuse.frontends.torch import capture_borrowing
from qfuse.ir.constants import distinct_constants
from qfuse.quantization.language.fitting import _inverted
from qfuse.quantization.weights import weight_bits

pytestmark = pytest.mark.filterwarnings("ignore:The quantized model is far")
WIDTH, WORDS, VOCABULARY = 64, 200, 1100


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.RMSNorm(width)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


class Model(nn.Module):
    """Its tokens have correlated channels, and each has one large channel of its own."""

    def __init__(self, tied=True, width=WIDTH, depth=3, outliers=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(VOCABULARY, width)
        rows = torch.randn(VOCABULARY, 16) @ torch.randn(16, width) / 4 + self.table.weight / 4
        rows[range(VOCABULARY), torch.randint(width, (VOCABULARY,))] += outliers
        self.table.weight.data = rows.detach()
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.norm, self.head = nn.RMSNorm(width), nn.Linear(width, VOCABULARY, bias=False)
        if tied:
            self.head.weight = self.table.weight
        self.eval().requires_grad_(False)

    def forward(self, input_ids, attention_mask=None):
        return self.head(self.norm(self.blocks(self.table(input_ids))))


def ids(seed, rows=8):
    return torch.randint(1, WORDS, (rows, 64), generator=torch.Generator().manual_seed(seed))


def quantized(model, **settings):
    return qfuse.quantize(model, [ids(1), ids(2)], recipe=qfuse.Recipe(**settings))


def unseen_db(q, model):
    return snr_db(model(ids(3)), q(ids(3)))


def tables(q):
    return [a for _, a in distinct_constants([q.graph]) if a.shape == (VOCABULARY, WIDTH)]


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


@pytest.fixture
def large(monkeypatch):
    monkeypatch.setattr(spill, "LARGE_BYTES", 1)


def test_a_large_model_gives_the_same_result_and_owns_its_weights(monkeypatch):
    model = Model(width=192, depth=2)
    expected = quantized(model, keep_float=["blocks.0.up"])(ids(3))
    monkeypatch.setattr(spill, "LARGE_BYTES", 1)
    q = quantized(model, keep_float=["blocks.0.up"])
    for weight in model.parameters():
        weight.zero_()
    assert torch.equal(q(ids(3)), expected)
    assert q.graphs["captured"].body.nodes[0]["weight"].data.any()


def test_a_large_model_is_quantized_in_a_fraction_of_its_memory(large, monkeypatch):
    model = Model(width=256, depth=32)
    clone = torch.Tensor.to

    def to(tensor, *args, **kwargs):
        assert not (kwargs.get("copy") and tensor.numel() > 2**16), "a weight is copied"
        return clone(tensor, *args, **kwargs)

    monkeypatch.setattr(torch.Tensor, "to", to)
    monkeypatch.setattr("qfuse.quantization.language.judging.LOGITS", 2**16)
    peaks = []

    def begin(self, title, total=None):
        if title == "Calibrating":
            tracemalloc.start()

    monkeypatch.setattr("qfuse.api.progress.Stages.begin", begin)
    try:
        qfuse.quantize(model, [ids(1, 2)])
        peaks.append(tracemalloc.get_traced_memory()[1])
    finally:
        tracemalloc.stop()
    assert 0 < peaks[0] < sum(weight.nbytes for weight in model.parameters()) / 2


@pytest.mark.skipif(sys.platform != "linux", reason="It reads Linux's list of resident pages.")
@pytest.mark.parametrize("bits", [8, 4])
def test_saving_holds_few_of_the_codes_at_once(bits, large, monkeypatch, tmp_path):
    q = quantized(Model(width=256, depth=12), weight_bits=bits)
    peaks, forget = [], spill.forget_spilled
    codes = [a for _, a in distinct_constants([q.graph]) if isinstance(a.base, mmap.mmap)]

    def resident():
        with open("/proc/self/pagemap", "rb", buffering=0) as pages:
            for array in codes:
                pages.seek(array.ctypes.data // mmap.PAGESIZE * 8)
                entries = np.frombuffer(pages.read(array.nbytes // mmap.PAGESIZE * 8), np.uint64)
                yield from (entries >> 63).tolist()

    def measured():
        peaks.append(np.mean([*resident()]))
        forget()

    forget()
    monkeypatch.setattr(spill, "forget_spilled", measured)
    q.save(tmp_path / "large.qf")
    measured()
    assert len(codes) > 24
    assert 0 < max(peaks) < 0.5


def test_a_large_model_that_writes_to_its_weights_is_left_as_it_was(large):
    model = Model()
    model.table.max_norm = 1.0
    before = model.table.weight.clone()
    quantized(model)
    assert torch.equal(model.table.weight, before)


def test_a_poor_result_gets_the_search_though_a_large_model_is_not_run(large, monkeypatch):
    monkeypatch.setattr("qfuse.quantization.language.calibrator.POOR_DB", 100)
    monkeypatch.setattr("qfuse.quantization.language.calibrator.result_errors", lambda *_: (1, 1))
    model = Model(depth=1)
    q = quantized(model)
    assert q.report().to_dict()["trials"]
    assert unseen_db(q, model) > 35


def test_a_large_model_of_bfloat16_is_widened_into_a_file(large):
    model = Model(depth=1).bfloat16()
    table = capture_borrowing(model, (ids(1),), {}).body.nodes[0]["weight"].data
    assert isinstance(table.base, mmap.mmap)
    q = quantized(model)
    assert len(tables(q)) == 1
    assert snr_db(model.float()(ids(3)), q(ids(3)).float()) > 35


def test_a_large_models_transposed_weights_go_into_a_file(large):
    model = Model(depth=0, width=128, tied=False)
    model.head = Conv1D(VOCABULARY, 128).eval()
    graph = capture_borrowing(model, (ids(1),), {})
    (weight,) = (node["weight"].data for node in graph.walk() if node.op == "linear")
    assert isinstance(weight.base, mmap.mmap)
    assert np.array_equal(weight, model.head.weight.detach().T)


def seq2seq(kind):
    """A model of tokens or of sound, with its inputs by seed."""
    torch.manual_seed(0)
    shared = {"vocab_size": VOCABULARY, "d_model": 64, "pad_token_id": 0, "eos_token_id": 2}
    shared |= {"decoder_start_token_id": 1, "bos_token_id": 1}
    if kind == "t5":
        config = transformers.T5Config(d_kv=32, d_ff=64, num_layers=1, num_heads=2, **shared)
        model = transformers.T5ForConditionalGeneration(config)
        return model.eval().requires_grad_(False), lambda seed: {"input_ids": ids(seed, 4)}
    sides = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
    shared |= {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sides.items()}
    config = transformers.WhisperConfig(
        num_mel_bins=8, max_source_positions=64, begin_suppress_tokens=None, **shared
    )
    model = transformers.WhisperForConditionalGeneration(config).eval().requires_grad_(False)
    return model, lambda seed: {"input_features": (ids(seed, 64) / WORDS).view(4, 8, 128)}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["t5", "whisper"])
def test_a_large_encoder_decoder_takes_the_sweep_and_is_not_copied(kind, large, monkeypatch):
    (model, source), to = seq2seq(kind), torch.Tensor.to

    def without_copies(tensor, *args, **kwargs):
        assert not (kwargs.get("copy") and tensor.numel() > 2**16), "a weight is copied"
        return to(tensor, *args, **kwargs)

    monkeypatch.setattr(torch.Tensor, "to", without_copies)
    monkeypatch.setattr("qfuse.quantization.regions._STEM_SHARE", 0.2)
    monkeypatch.setattr("qfuse.frontends.torch.borrowing._HEAVY", 2**10)
    q = qfuse.quantize(model, [source(1), source(2)])
    report = q.report().to_dict()
    assert not report["trials"]
    bits = [node.attrs["bits"] for node in q.graph.walk() if node.op == "attention"]
    assert [*map(bool, bits)] == [True, False, False]
    assert ("quantized layer by layer" in str(report)) == (kind == "whisper")
    unseen = source(3) | {"decoder_input_ids": ids(4, 4)[:, :9]}
    expected, actual = model(**unseen), q(**unseen)
    assert snr_db(expected.logits, actual.logits) > 30
    encoded = snr_db(expected.encoder_last_hidden_state, actual.encoder_last_hidden_state)
    assert q.graph.metadata["qfuse.errors"][1]["snr_db"] == pytest.approx(encoded, abs=2)
    steps = q.generate(
        **source(3), max_new_tokens=5, output_logits=True, return_dict_in_generate=True
    )
    whole = q(**source(3), decoder_input_ids=steps["sequences"][:, :-1]).logits
    assert torch.equal(steps["logits"][-1], whole[:, -1])


def test_a_bad_id_names_its_batch_though_a_large_model_is_not_run(large):
    with pytest.raises(qfuse.QfuseError, match="batch 1"):
        qfuse.quantize(Model(), [ids(1), ids(2) + VOCABULARY])


def test_without_a_temporary_folder_everything_stays_in_memory(large, monkeypatch, tmp_path):
    model = Model()
    expected = quantized(model)(ids(3))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    q = quantized(model)
    model.table.weight.zero_()
    assert torch.equal(q(ids(3)), expected)
    assert q.graphs["fused"].body.nodes[0]["weight"].data.any()
