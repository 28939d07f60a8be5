"""The public life of a model whose Python runs: quantize, call, inspect, save and load."""

import copy
import pickle
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support.branching import Gated, assert_quantized, both_signs, images, int8_layers, seeded
from torch import nn

import qfuse
from qfuse import QfuseError, QfuseWarning
from qfuse import format as file

pytestmark = pytest.mark.filterwarnings("error::qfuse.QfuseWarning")


@pytest.fixture(scope="module")
def model():
    return seeded(Gated)


@pytest.fixture(scope="module")
def q(model):
    return qfuse.quantize(model, both_signs(batch=1))


@pytest.fixture(scope="module")
def saved(q, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "gated.qf"
    with pytest.warns(QfuseWarning, match=r"model=\.\.\."):
        q.save(path)
    return path


def test_every_branch_is_fused_and_native(q):
    layers = int8_layers(q)
    assert ("stem", ["conv2d", "batch_norm", "relu"]) in layers
    assert ("left", ["conv2d", "add", "relu"]) in layers
    assert ("right", ["conv2d", "relu"]) in layers
    report = q.report().to_dict()
    assert report["int8_mac_share"] == 1
    assert {layer["engine"] for layer in report["layers"]} == {"native"}
    assert all(layer["reason"] for layer in report["layers"] if layer["precision"] == "float")
    assert q.lint() == []


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("sizes", [(1, 8, 8), (5, 8, 8), (3, 11, 6)])
def test_sizes_are_free_after_batches_of_one(q, model, sign, sizes):
    x = images(sign, *sizes, seed=9)
    assert_quantized(q, model, x)
    assert torch.equal(q(x), q.reference(x))


def test_graphs_print(q):
    assert list(q.graphs) == ["captured", "fused", "qdq", "lowered"]
    assert "batch_norm(" in str(q.graphs["captured"])
    assert sum(node.op == "conv" for node in q.graph.walk()) == 3
    assert str(q.graph).count("# graph") == len(q.graph)


def test_a_path_never_taken_runs_in_float_with_one_warning(model):
    prepared = qfuse.prepare(model, images(-1))
    assert "observe" in str(prepared.graph)
    with pytest.raises(QfuseError, match="no calibration data"):
        qfuse.convert(prepared)
    for seed in range(3):
        x = images(1, seed=seed)
        assert torch.equal(prepared(x), model(x))
    q = qfuse.convert(prepared)
    assert [(f.code, f.layer) for f in q.lint()] == [("uncalibrated-branch", "right")]
    x = images(-1).clamp(-1, 1)
    with pytest.warns(QfuseWarning, match="right.*never took this path") as caught:
        results = [q(x), q(x), q(images(-1, batch=3))]
    assert len(caught) == 1
    assert_quantized(q, model, x, least=30)
    assert torch.equal(results[0], results[1])


def test_the_users_model_is_left_alone():
    model = seeded(Gated).train()

    def snapshot():
        attributes = [(n, list(vars(m)), m.training) for n, m in model.named_modules()]
        hooks = [len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules()]
        return attributes, hooks, {k: v.tolist() for k, v in model.state_dict().items()}

    before, x = snapshot(), images(1)
    with pytest.warns(QfuseWarning, match="training mode"):
        q = qfuse.quantize(model, [x])
    expected = q(x)
    assert snapshot() == before
    assert_quantized(q, model.eval(), x)
    nn.init.zeros_(model.head.weight)
    assert torch.equal(q(x), expected)


def test_the_users_torch_compile_is_left_alone(q, model):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    x = images(1)
    expected = q(x)
    try:
        assert torch.equal(torch.compile(model, backend=backend)(x), model(x))
        compiled = len(graphs)
        assert compiled >= 2
        assert torch.equal(q(x), expected)
        assert torch.equal(torch.compile(q, backend=backend)(x), expected)
        assert len(graphs) == compiled
    finally:
        torch.compiler.reset()


def test_threads_get_the_single_threaded_bits(q):
    inputs = [images((-1) ** i, 1 + i % 3, 6 + i % 5, seed=i) for i in range(64)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(q, inputs))
    assert all(torch.equal(result, q(x)) for x, result in zip(inputs, results, strict=True))


def test_any_grad_mode_and_arrays(q):
    x = images(1)
    expected = q(x)
    with torch.inference_mode():
        assert torch.equal(q(x.clone()), expected)
    assert torch.equal(q(x.clone().requires_grad_()), expected)
    assert torch.equal(q(x=x.numpy()), expected)
    assert torch.equal(q(x.contiguous(memory_format=torch.channels_last)), expected)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([torch.full((1, 3, 8, 8), torch.nan)], "NaN"),
        ([torch.ones(1, 4, 8, 8)], "channels"),
        ([torch.ones(1, 3, 8, 8).double()], "float64"),
        ([], "missing"),
    ],
)
def test_bad_input(q, args, message):
    with pytest.raises(QfuseError, match=message):
        q(*args)


def test_bad_calibration(model):
    with pytest.raises(QfuseError, match=r"batch 1 .*NaN.*'x'"):
        qfuse.quantize(model, [images(1), images(torch.nan)])
    with pytest.raises(QfuseError, match="matches no layer"):
        qfuse.quantize(model, [images(1)], recipe=qfuse.Recipe(keep_float=["lfet"]))


def test_rules_reach_the_segments(model):
    recipe = qfuse.Recipe(keep_float=["head", "right"])
    q = qfuse.quantize(model, [images(1)], recipe=recipe)
    assert q.recipe == recipe
    assert {"stem", "left", "head"} & dict(int8_layers(q)).keys() == {"stem", "left"}


@pytest.mark.slow
def test_a_new_process_gives_the_same_bits(q, saved, tmp_path):
    script = """
import sys, torch, warnings, qfuse
from support.branching import Gated, images, seeded
warnings.simplefilter("error", qfuse.QfuseWarning)
q = qfuse.load(sys.argv[1], model=seeded(Gated))
torch.save([q(images(sign, 3, 9)) for sign in (1, -1)], sys.argv[2])
"""
    command = [sys.executable, "-c", script, saved, tmp_path / "out.pt"]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[1])
    for sign, result in zip((1, -1), torch.load(tmp_path / "out.pt"), strict=True):
        assert torch.equal(result, q(images(sign, 3, 9)))


def test_a_loaded_model_reports_and_saves_again(q, model, saved, tmp_path):
    loaded = qfuse.load(saved, model=model)
    assert loaded.report().to_dict() == q.report().to_dict()
    measured = loaded.report(model=model, data=both_signs()).to_dict()["layers"]
    assert all(20 < layer["snr_db"] < 90 for layer in measured if layer["ops"][0] == "conv2d")
    with warnings.catch_warnings(action="ignore"):
        loaded.save(tmp_path / "again.qf")
    again = qfuse.load(tmp_path / "again.qf", model=model)
    assert torch.equal(again(images(1)), q(images(1)))


def test_loading_needs_the_same_model(saved):
    with pytest.raises(QfuseError, match=r"model=\.\.\."):
        qfuse.load(saved)
    with pytest.raises(QfuseError, match=r"model="):
        qfuse.runtime.load(saved)
    with pytest.raises(QfuseError, match=r"other values in 'stem.weight'"):
        qfuse.load(saved, model=seeded(Gated, seed=1))
    with pytest.raises(QfuseError, match=r"lacks 'stem.weight'"):
        qfuse.load(saved, model=nn.Linear(2, 2))
    with pytest.raises(QfuseError, match="is a str"):
        qfuse.load(saved, model="gated")


def test_a_damaged_list_of_segments(model, saved, tmp_path):
    graphs, extra = file.read(saved)
    file.write(tmp_path / "cut.qf", graphs[:1], extra)
    with pytest.raises(QfuseError, match="damaged"):
        qfuse.load(tmp_path / "cut.qf", model=model)


def test_copies(q):
    x = images(-1)
    for twin in (copy.deepcopy(q), pickle.loads(pickle.dumps(q))):
        assert torch.equal(twin(x), q(x))


def test_a_state_dict_holds_the_segments(q, model):
    other = qfuse.quantize(model, [images(1) * 3])
    other.load_state_dict(q.state_dict())
    assert torch.equal(other(images(-1)), q(images(-1)))


def test_export_says_why_not(q, tmp_path):
    with pytest.raises(QfuseError, match=r"torch.cond"):
        q.export_onnx(tmp_path / "gated.onnx")
    with pytest.raises(QfuseError, match=r"torch.cond"):
        q.export_c(tmp_path)
