"""A large language model is quantized in little memory, and its weights are not copied."""

import mmap
import sys
import tempfile
import tracemalloc

import numpy as np
import pytest
import torch
import transformers
from support.language import VOCABULARY, WORDS, Model, ids, quantized, tables, unseen_db
from support.snr import snr_db
from transformers.pytorch_utils import Conv1D

import qfuse
from qfuse import spill
from qfuse.frontends.torch import capture_borrowing
from qfuse.ir.constants import distinct_constants

pytestmark = pytest.mark.filterwarnings("ignore:The quantized model is far")


@pytest.fixture
def large(monkeypatch):
    monkeypatch.setattr(spill, "LARGE_BYTES", 1)


def forbid_copies(monkeypatch):
    clone = torch.Tensor.to

    def to(tensor, *args, **kwargs):
        assert not (kwargs.get("copy") and tensor.numel() > 2**16), "a weight is copied"
        return clone(tensor, *args, **kwargs)

    monkeypatch.setattr(torch.Tensor, "to", to)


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
    forbid_copies(monkeypatch)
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
    model, source = seq2seq(kind)
    forbid_copies(monkeypatch)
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
