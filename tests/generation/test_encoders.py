"""Models with an encoder, which are quantized on what `generate` takes."""

import copy
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from support.decoders import token_ids

import qfuse
from qfuse.runtime import Model
from qfuse.runtime.executor import profiling
from qfuse.runtime.generation import Decoder, Speculator
from qfuse.runtime.generation.speculation import Pricer

pytestmark = pytest.mark.slow
SPECIAL = {"vocab_size": 96, "pad_token_id": 0, "eos_token_id": 2, "decoder_start_token_id": 1}
LENGTH = {"min_new_tokens": 8, "max_new_tokens": 8}


def quantized(model, batch):
    return qfuse.quantize(model.eval(), [batch], recipe=qfuse.Recipe(activation_bits=8))


@pytest.fixture(scope="module")
def t5():
    torch.manual_seed(0)
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2}
    config = transformers.T5Config(num_heads=4, **sizes, **SPECIAL)
    model = transformers.T5ForConditionalGeneration(config)
    return model, quantized(model, token_ids(4, 12, seed=5))


def without_a_cache(model, q, name, source):
    """The float model's own `generate`, on whole passes of the quantized model."""

    def whole_pass(module, args, kwargs, output):
        ids = kwargs["decoder_input_ids"]
        rows = source.repeat_interleave(len(ids) // len(source), 0)
        output.logits = q(**{name: rows}, decoder_input_ids=ids).logits
        return output

    twin = copy.deepcopy(model)
    twin.generation_config.use_cache = False
    twin.register_forward_hook(whole_pass, with_kwargs=True)
    return twin


@pytest.mark.parametrize("beams", [1, 3])
def test_t5_gives_the_scores_of_whole_passes(t5, beams):
    (model, q), source = t5, token_ids(2, 7)
    options = {"num_beams": beams, "output_logits": True, "return_dict_in_generate": True, **LENGTH}
    ours = q.generate(source, **options)
    theirs = without_a_cache(model, q, "input_ids", source).generate(source, **options)
    assert torch.equal(ours.sequences, theirs.sequences)
    assert torch.equal(torch.stack(ours.logits), torch.stack(theirs.logits))
    first = model.generate(source, **options).logits[0]
    assert (ours.logits[0] - first).norm() < 0.1 * first.norm()


def test_a_tuple_gives_t5_its_mask(t5):
    source, mask = (
        token_ids(4, 12, seed=5),
        (torch.arange(12) < torch.arange(9, 13)[:, None]).long(),
    )
    q = quantized(t5[0], (source, mask))
    assert [v.name for v in q.graph.inputs] == ["input_ids", "attention_mask", "decoder_input_ids"]


def test_words_of_the_source_are_guessed(t5):
    model, source = Model(t5[1].graph), token_ids(1, 9, seed=2).numpy()
    ids, speculator = np.c_[[1], source], Speculator(model.decoder())
    whole = model(input_ids=source, decoder_input_ids=ids).logits
    with mock.patch.object(Pricer, "price", return_value=0), profiling() as timings:
        for end in range(1, 11):
            logits = speculator.logits(ids[:, :end], {"input_ids": source})
            np.testing.assert_array_equal(logits, whole[:, end - 1])
    assert sum(timing.name == "lm_head" and timing.op == "linear" for timing in timings) == 3


def test_a_step_computes_only_its_own_rows_of_the_position_bias(t5):
    step = Decoder(t5[1].graph).step.graph
    (length,) = [param.shape[1] for param in step.inputs if param.name == "decoder_input_ids"]
    assert max(v.shape.count(length) for node in step.walk() for v in node.outputs) == 1


def test_t5_leaves_padding_out_and_generates_from_its_file(t5, tmp_path):
    (_, q), source = t5, token_ids(2, 7)
    mask = (torch.arange(7) < torch.tensor([[7], [4]])).long()
    options = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    alone = q.generate(source[1:, :4], **options)
    q.save(tmp_path / "t5.qf")
    padded = qfuse.load(tmp_path / "t5.qf").generate(source * mask, attention_mask=mask, **options)
    assert torch.equal(padded.logits[0][1:], alone.logits[0])
    tokens = qfuse.runtime.load(tmp_path / "t5.qf").generate(source[1, :4], 6)
    assert list(tokens) == alone.sequences[0, 1:].tolist()


@pytest.mark.parametrize("padding", [0, SPECIAL["eos_token_id"]])
def test_the_runtime_leaves_the_padding_of_a_source_out(t5, padding, tmp_path):
    t5[1].save(tmp_path / "t5.qf")
    model, source = qfuse.runtime.load(tmp_path / "t5.qf"), [5, 6, 7, SPECIAL["eos_token_id"]]
    expected = list(model.generate(source, 40, temperature=1, seed=0))
    model.metadata["qfuse.generation"]["pad_token_id"] = padding
    assert list(model.generate(source + [padding] * 9, 40, temperature=1, seed=0)) == expected


@pytest.fixture(scope="module")
def whisper():
    torch.manual_seed(0)
    sides = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    config = transformers.WhisperConfig(
        **{f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sides.items()},
        **{"d_model": 32, "num_mel_bins": 8, "max_source_positions": 20, "init_std": 0.2},
        **{"bos_token_id": 1, "begin_suppress_tokens": None, **SPECIAL},
    )
    model = transformers.WhisperForConditionalGeneration(config)
    return model, quantized(model, {"input_features": torch.randn(4, 8, 40)})


def test_whisper_may_guess(whisper):
    assert Decoder(whisper[1].graph).is_exact


def test_whispers_test_for_silence_reads_the_start_of_the_transcript(whisper, monkeypatch):
    (_, q), features, seen = whisper, torch.randn(2, 8, 40), []
    kind = transformers.generation.logits_process.WhisperNoSpeechDetection
    detect = kind.__call__

    def spy(self, ids, scores):
        scores = detect(self, ids, scores)
        seen.append((ids, self.no_speech_prob, self.no_speech_token))
        return scores

    monkeypatch.setattr(kind, "__call__", spy)
    settings = copy.deepcopy(q.generation_config)
    vars(settings).update(no_timestamps_token_id=50, prev_sot_token_id=7, _from_model_config=False)
    options = {"no_speech_threshold": 0.6, "logprob_threshold": -1.0, "temperature": 0.0}
    q.generate(features, settings, prompt_ids=torch.tensor([7, 8, 9]), max_new_tokens=2, **options)
    ids, chances, token = seen[0]
    assert ids[0].tolist() == [7, 8, 9, 1, 50]
    whole = q(input_features=features, decoder_input_ids=ids).logits
    torch.testing.assert_close(chances, whole[:, 3].softmax(-1)[:, token])


def test_whisper_keeps_its_own_generate(whisper, tmp_path):
    (model, q), features = whisper, torch.randn(2, 8, 40)
    q.save(tmp_path / "whisper.qf")
    expected = without_a_cache(model, q, "input_features", features).generate(features, **LENGTH)
    assert expected.shape == (2, 8)
    assert torch.equal(q.generate(features, **LENGTH), expected)
    loaded = qfuse.load(tmp_path / "whisper.qf")
    assert torch.equal(loaded.generate(input_features=features, **LENGTH), expected)
    with pytest.raises(qfuse.QfuseError, match="one sample"):
        qfuse.runtime.load(tmp_path / "whisper.qf").generate(features.numpy())
