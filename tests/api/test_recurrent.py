"""Recurrent layers and bags of embeddings, from the float model to files and exports."""

import numpy as np
import pytest
import torch
from support import onnx_runs
from support.checks import Net, assert_close, layers, noise, quantize
from torch import nn
from torch.nn.utils import rnn
from torch.utils._pytree import tree_leaves

import qfuse

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


def steps_in(q, *names):
    """The precision and the engine of each step that stands for one of these operators."""
    return [(s["precision"], s["engine"]) for s in layers(q) if set(names) & set(s["ops"])]


def test_a_deep_lstm_is_int8_in_files_and_exports(tmp_path):
    torch.manual_seed(0)
    model = nn.LSTM(12, 40, 2, batch_first=True, bidirectional=True, proj_size=24).eval()
    q, x = quantize(model, noise(16, 10, 12)), noise(3, 25, 12, seed=1)
    assert_close(model, q, x)
    assert q.report().to_dict()["int8_mac_share"] == 1
    weights = [v for node in q.graphs["lowered"].walk() for v in node.operands if v.rank == 2]
    assert {v.dtype for v in weights if v.data is not None} == {"int8"}
    q.save(tmp_path / "model.qf")
    ours = [y.numpy() for y in tree_leaves(q(x))]
    np.testing.assert_equal(tree_leaves(qfuse.runtime.load(tmp_path / "model.qf")(x.numpy())), ours)
    q.export_onnx(tmp_path / "model.onnx")
    exported = onnx_runs.run(onnx_runs.session(tmp_path / "model.onnx"), [x.numpy()])
    assert min(map(onnx_runs.snr_db, ours, exported)) > 35


def test_error_does_not_build_up_over_a_long_sequence():
    torch.manual_seed(0)
    model = nn.LSTM(8, 32).eval()
    with torch.no_grad():
        model.bias_hh_l0[32:64] += 3  # Forget gates that remember, as trained ones do.
    q, x = quantize(model, noise(40, 8, 8)), noise(5000, 1, 8, seed=1)
    with torch.no_grad():
        assert onnx_runs.snr_db(model(x)[0][-500:], q(x)[0][-500:].numpy()) > 30


def test_a_layer_that_the_recipe_keeps_is_native_float():
    torch.manual_seed(0)
    model = Net(lambda m, x: m.head(m.gru(x)[0]), gru=nn.GRU(6, 9), head=nn.Linear(9, 4))
    q = quantize(model, noise(9, 8, 6), keep_float=["gru"])
    assert {engine for _, engine in steps_in(q, "gru")} == {"native"}
    assert "int8" not in {precision for precision, _ in steps_in(q, "gru")}
    assert_close(model, q, noise(5, 2, 6, seed=1))


@pytest.mark.parametrize("python_runs", [False, True])
def test_packed_sequences(python_runs):
    def body(m, x, lengths):
        lengths = lengths.tolist() if python_runs and x.sum() != 0 else lengths
        packed = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        y, last = m.gru(packed)
        return rnn.pad_packed_sequence(y, batch_first=True)[0], last

    torch.manual_seed(0)
    model = Net(body, gru=nn.GRU(16, 24, bidirectional=True))
    batches = [(noise(4, 10, 16, seed=i), torch.randint(2, 11, (4,))) for i in range(4)]
    q = qfuse.quantize(model, batches, inputs=lambda batch: batch, threads=1)
    assert q.report().to_dict()["int8_mac_share"] == 1
    assert ("int8", "native") in steps_in(q, "gru")
    assert all(engine == "native" for _, engine in steps_in(q, "gru"))
    for lengths in ([5, 12, 1], [1]):
        x = noise(len(lengths), max(lengths), 16, seed=9)
        assert_close(model, q, x, torch.tensor(lengths))


def test_bags_have_int8_rows_and_load(tmp_path):
    torch.manual_seed(0)
    model = Net(
        lambda m, ids, offsets: m.head(m.bag(ids, offsets)),
        bag=nn.EmbeddingBag(2000, 32),
        head=nn.Linear(32, 4),
    )
    q = quantize(model, torch.randint(2000, (200,)), torch.arange(0, 200, 2))
    assert steps_in(q, "embedding_bag") == [("int8", "native")]
    q.save(tmp_path / "model.qf")
    assert (tmp_path / "model.qf").stat().st_size < 2000 * 32 * 1.5
    loaded = qfuse.load(tmp_path / "model.qf")
    assert_close(model, loaded, torch.randint(2000, (40,)), torch.tensor([0, 3, 3, 10, 35]))
    assert_close(model, loaded, torch.tensor([7]), torch.tensor([0]), least_db=25)
    with pytest.raises(qfuse.QfuseError, match="out of range"):
        loaded(torch.tensor([7, 8]), torch.tensor([0, 5]))
