"""Recordings: reading them, their spectrogram, and a tiny model that transcribes them."""

from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import transformers
from support.decoders import word_tokenizer

import qfuse
from qfuse.cli.recordings import windows


def tones(seconds, rate):
    time = np.arange(int(seconds * rate)) / rate
    return 0.3 * np.sin(2 * np.pi * 440 * time) + 0.2 * np.sin(2 * np.pi * 1234 * time)


@pytest.mark.parametrize(
    ("name", "subtype", "rate", "channels"),
    [
        ("a.wav", "PCM_16", 16000, 1),
        ("a.WAV", "PCM_U8", 8000, 1),
        ("a.wav", "PCM_24", 44100, 2),
        ("a.wav", "FLOAT", 48000, 6),
        ("a.wav", "ULAW", 8000, 1),
        ("a.flac", "PCM_16", 22050, 2),
    ],
)
def test_any_usual_recording_is_read_at_the_models_rate(tmp_path, name, subtype, rate, channels):
    soundfile.write(tmp_path / name, np.tile(tones(1, rate)[:, None], channels), rate, subtype)
    (window,) = windows(tmp_path / name, 30)
    np.testing.assert_allclose(window.read(16000)[200:-200], tones(1, 16000)[200:-200], atol=0.03)


@pytest.mark.parametrize("gains", [(1, -1), (1, -0.98), (32768,), (1e30, 1e30)])
def test_opposed_channels_and_unscaled_floats_keep_their_sound(tmp_path, gains):
    soundfile.write(tmp_path / "a.wav", np.outer(tones(1, 8000), gains), 8000, "FLOAT")
    sound = windows(tmp_path / "a.wav", 30)[0].read(8000)
    np.testing.assert_allclose(sound, tones(1, 8000) * (2 if gains[0] > 1 else 1), atol=0.01)


def test_silence_with_an_offset_stays_silent_when_it_is_resampled(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.full(8000, -0.01), 8000, "PCM_U8")
    assert np.ptp(windows(tmp_path / "a.wav", 30)[0].read(16000)) < 1e-6


def test_a_codec_that_cannot_seek_is_read_in_windows(tmp_path):
    soundfile.write(tmp_path / "a.wav", tones(5, 8000), 8000, "GSM610")
    parts = [part.read(8000) for part in windows(tmp_path / "a.wav", 2)]
    assert len(parts) > 2
    whole, _ = soundfile.read(tmp_path / "a.wav")
    np.testing.assert_allclose(np.concatenate(parts), whole, atol=1e-6)


def test_a_long_recording_is_cut_in_its_pauses_and_nothing_is_lost(tmp_path):
    sound = tones(25, 8000)
    for second in (8.5, 17):
        sound[int(8000 * second) :][:4000] = 0
    soundfile.write(tmp_path / "a.wav", sound, 8000, "FLOAT")
    parts = windows(tmp_path / "a.wav", 10)
    assert [int(2 * part.stop / 8000) / 2 for part in parts] == [8.5, 17, 25]
    np.testing.assert_allclose(np.concatenate([p.read(8000) for p in parts]), sound, atol=1e-6)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: path.write_bytes(b"RIFF is not enough"), "cannot be read as sound"),
        (lambda path: soundfile.write(path, np.zeros(0), 8000), "holds no sound"),
        (lambda path: soundfile.write(path, [0, np.nan], 8000, "FLOAT"), "not finite"),
    ],
)
def test_a_damaged_recording_is_refused(tmp_path, write, message):
    write(tmp_path / "a.wav")
    with pytest.raises(qfuse.QfuseError, match=message):
        [window.read(16000) for window in windows(tmp_path / "a.wav", 30)]


@pytest.mark.slow
def test_a_recording_is_transcribed_as_hugging_face_would(cli):
    torch.manual_seed(0)
    sides = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    special = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    config = transformers.WhisperConfig(
        **{f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sides.items()},
        **{"d_model": 32, "num_mel_bins": 8, "max_source_positions": 50, "init_std": 0.2},
        **{"vocab_size": 96, "begin_suppress_tokens": None, **special},
    )
    model = transformers.WhisperForConditionalGeneration(config)
    model.generation_config = transformers.GenerationConfig(
        **special,
        suppress_tokens=[0, 1, 2, *range(40, 96)],
        begin_suppress_tokens=list(range(3, 30)),
        is_multilingual=True,
        lang_to_id={"<|en|>": 90, "<|de|>": 91, "<|fr|>": 92},
        task_to_id={"transcribe": 93, "translate": 94},
        no_timestamps_token_id=95,
    )
    extractor = transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1)
    for part in (model, extractor, word_tokenizer()):
        part.save_pretrained("source")
    Path("clips").mkdir()
    noise = np.random.default_rng(0).normal(0, 0.1, 40000).astype(np.float32)
    soundfile.write("clips/long.wav", noise, 16000)
    soundfile.write("short.wav", noise[:9000], 16000, "FLOAT")
    soundfile.write("silent.wav", 0 * noise, 16000)
    assert cli("quantize", "hf:source", "-c", "clips", "-o", "model.qf", "--json")["samples"] == 3

    features = extractor(noise[:9000], sampling_rate=16000, return_tensors="pt").input_features
    command = ("generate", "model.qf", "--max-new-tokens", 6)
    for language in (None, "en", "de"):
        options = {"language": language, "task": "transcribe", "max_new_tokens": 6}
        expected = qfuse.load("model.qf").generate(features, **options)[0]
        printed = cli(*command, "short.wav", *(["--language", language] if language else []))
        assert printed.out.split() == [str(token) for token in expected.tolist()]
        assert "cut off" in printed.err
    result = cli(*command, "clips/long.wav", "--json")
    assert (result["new_tokens"], result["sound_seconds"]) == (18, pytest.approx(2.5))
    printed = cli(*command, "silent.wav")
    assert (printed.out, "is silent" in printed.err) == ("", True)
    assert "de, en, fr" in cli(*command, "short.wav", "--language", "xx", code=1).err
    assert "Name a WAV file" in cli(*command, "Hello", code=1).err
