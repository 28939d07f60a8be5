"""A quantized model's state: in the module, in sessions, in files, in C and in ONNX."""

import copy
import dataclasses
import functools
import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
import torch
from support.snr import spread_snr_db
from support.streams import CAPTURED, UNCAPTURED, ZEROS, Detector, Streaming, frames, outputs
from support.toolchains import Library

import qfuse
from qfuse import QfuseError, QfuseWarning
from qfuse import format as file
from qfuse.ir import Slot

FRAMES = frames(30, seed=2)
MODELS = {kind: make for kind, (make, _) in CAPTURED.items()} | UNCAPTURED
MODELS["script"] = lambda: torch.jit.script(Detector())


@functools.cache
def calibrated(kind):
    return qfuse.quantize(MODELS[kind](), frames(40), threads=1)


def quantized(kind):
    return calibrated(kind).session()


@pytest.mark.parametrize(
    "kind", ["buffer", "None, then data", "counter", "growing", "infinite start", "script"]
)
def test_a_stream_follows_the_float_model_also_from_a_file(kind, tmp_path):
    q = quantized(kind)
    actual = outputs(q, FRAMES)
    assert spread_snr_db(outputs(MODELS[kind](), FRAMES), actual) > 24
    assert q.report().to_dict()["int8_mac_share"] > 0.75
    q.save(tmp_path / "m.qf")
    assert torch.equal(outputs(qfuse.load(tmp_path / "m.qf"), FRAMES), actual)
    plain = qfuse.runtime.load(tmp_path / "m.qf")
    assert [spec.name for spec in plain.inputs] == ["x"]
    for model in (plain, plain.session()):
        np.testing.assert_array_equal(np.concatenate([model(x.numpy()) for x in FRAMES]), actual)


@pytest.mark.parametrize("kind", UNCAPTURED)
def test_state_that_is_not_captured_goes_on_running_as_python(kind):
    q, expected = quantized(kind), outputs(MODELS[kind](), FRAMES)
    actual = outputs(q, FRAMES)
    assert spread_snr_db(expected, actual) > 24
    assert not torch.allclose(actual, expected, atol=1e-5)


def test_state_in_python_starts_afresh_in_a_file_saved_in_mid_stream(tmp_path):
    q = quantized("branch on a counter")
    expected = outputs(q, FRAMES)
    with pytest.warns(QfuseWarning, match="model="):
        q.save(tmp_path / "m.qf")
    loaded = qfuse.load(tmp_path / "m.qf", model=MODELS["branch on a counter"]())
    assert torch.equal(outputs(loaded, FRAMES), expected)


@pytest.mark.parametrize("kind", ["buffer", "branch on a counter"])
def test_reset_sessions_and_copies(kind):
    q = quantized(kind)
    expected = outputs(q, FRAMES)
    q.reset()
    assert torch.equal(outputs(q, FRAMES[:12]), expected[:12])
    assert torch.equal(outputs(q.session(), FRAMES), expected)
    # Neither of these is a call of the stream.
    torch.testing.assert_close(q.reference(FRAMES[12]), expected[12:13], rtol=0, atol=0.02)
    q.report(model=MODELS[kind](), data=FRAMES[:2])
    for twin in (copy.deepcopy(q), pickle.loads(pickle.dumps(q)), q):
        assert torch.equal(outputs(twin, FRAMES[12:]), expected[12:])


def test_the_models_own_reset_method_works():
    q = quantized("script")
    expected = outputs(q, FRAMES)
    q.reset_states()
    assert torch.equal(outputs(q, FRAMES), expected)
    assert q.sizes == [16]


@pytest.mark.parametrize(("kind", "sessions"), [("script", 100), ("branch on a counter", 8)])
def test_sessions_on_threads_give_the_bits_of_a_lone_stream(kind, sessions):
    q = quantized(kind)
    streams = [frames(12, seed=seed) for seed in range(sessions)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda stream: outputs(q.session(), stream), streams))
    for stream, result in zip(streams, results, strict=True):
        q.reset()
        assert torch.equal(result, outputs(q, stream))


def test_a_failed_call_leaves_the_state_as_it_was():
    q, expected = quantized("buffer"), outputs(quantized("buffer"), FRAMES[:2])
    q(FRAMES[0])
    with pytest.raises(QfuseError, match="'x' holds NaN"):
        q(FRAMES[1] * torch.nan)
    with pytest.raises(QfuseError, match="'x' has shape"):
        q(FRAMES[1][:, :3])
    assert torch.equal(q(FRAMES[1]), expected[1:])


def test_calibration_carries_the_state_and_can_reset_it():
    make = MODELS["buffer"]
    prepared, expected = qfuse.prepare(make(), FRAMES[0]), outputs(make(), FRAMES)
    for _ in range(2):
        torch.testing.assert_close(outputs(prepared, FRAMES), expected, rtol=1e-4, atol=1e-5)
        prepared.reset()


def test_a_slow_average_does_not_drift():
    """Each call moves it by far less than a step of 8 or 16 bits over its range."""

    def step(m, x):
        m.h = 0.9995 * m.h + 0.0005 * x
        return m.h

    model = Streaming(step, h=ZEROS + torch.linspace(-2, 2, 32))
    q, stream = qfuse.quantize(model, frames(64), threads=1), frames(3000, seed=3)
    # The state shrinks to a fifth. A rounded one would stay where it began.
    assert spread_snr_db(outputs(model, stream)[-100:], outputs(q, stream)[-100:]) > 20


@pytest.mark.parametrize("kind", ["buffer", "None, then data", "counter"])
def test_c_gives_the_streams_bits_and_resets(kind, tmp_path):
    q = quantized(kind)
    q.export_c(tmp_path, name="m")
    library, expected = Library(tmp_path), outputs(q, FRAMES).numpy()
    assert library.c.m_self_test() == 0

    def run(x):
        return library.run("m_run", [x.numpy()], [expected[:1]])[0]

    for _ in range(2):
        first = run(FRAMES[0])
        assert np.isnan(run(FRAMES[1] * torch.nan)).all()
        np.testing.assert_array_equal(np.concatenate([first, *map(run, FRAMES[1:])]), expected)
        library.c.m_reset()


def test_c_refuses_state_that_grows(tmp_path):
    with pytest.raises(QfuseError, match="'past' changes its size"):
        quantized("growing").export_c(tmp_path)


@pytest.mark.parametrize("kind", ["buffer", "None, then data", "counter", "growing"])
def test_onnx_takes_and_gives_the_state(kind, tmp_path):
    quantized(kind).export_onnx(tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    slots = json.loads(session.get_modelmeta().custom_metadata_map["qfuse.state"])
    state = {s["input"]: np.resize(np.array(s["initial"], s["dtype"]), s["shape"]) for s in slots}
    results = []
    for x in FRAMES:
        y, *new = session.run(["output", *(s["output"] for s in slots)], {"x": x.numpy(), **state})
        state = dict(zip(state, new, strict=True))
        results.append(torch.from_numpy(y))
    assert spread_snr_db(outputs(MODELS[kind](), FRAMES), torch.cat(results)) > 24


@pytest.mark.parametrize(
    "initial", [np.zeros((1, 32), np.int64), np.zeros(32, np.float32), np.zeros((1, 5), np.float32)]
)
def test_a_slot_that_does_not_fit_is_refused_in_a_file(initial):
    graph = dataclasses.replace(quantized("buffer").graph, state=(Slot("h", initial),))
    with pytest.raises(QfuseError, match="state 'h' does not fit"):
        file.to_bytes([graph])
