"""From a PyTorch model to a file that ONNX Runtime runs."""

import json

import numpy as np
import onnx
import pytest
import torch
from support import specimens
from support.capturing import Function
from support.onnx_runs import checked, kernels, run, session
from support.snr import snr_db
from torch import nn

import qfuse
from qfuse.export.onnx import export_onnx
from qfuse.ir import Block, Graph, Guard, Value, constant
from qfuse.ir.sizes import call

pytestmark = pytest.mark.filterwarnings("ignore::qfuse.QfuseWarning")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def exported(model, data, folder, **options):
    q = qfuse.quantize(model.eval(), data, **options)
    q.export_onnx(folder / "model.onnx")
    return q, str(folder / "model.onnx")


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
        self.body = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16))
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10))

    def forward(self, image):
        x = self.stem(image)
        return {"logits": self.head((self.body(x) + x).relu())}


@pytest.mark.parametrize("symmetric", [False, True])
def test_a_residual_network_is_all_integer_at_any_size(symmetric, tmp_path):
    model, recipe = Residual(), qfuse.Recipe(symmetric_activations=symmetric)
    q, path = exported(model, torch.randn(8, 1, 3, 16, 16).unbind(), tmp_path, recipe=recipe)
    found = kernels(path, tmp_path)
    assert (found["QLinearConv"], found["QLinearAdd"], found["QGemm"]) == (2, 1, 1)
    for x in (torch.randn(1, 3, 16, 16), torch.randn(3, 3, 20, 14)):
        (logits,) = session(path).run(["logits"], {"image": x.numpy()})
        assert snr_db(q(x)["logits"].numpy(), logits) > 40
        assert snr_db(model(x)["logits"].detach().numpy(), logits) > 30


def test_a_transformer_keeps_its_accuracy_on_integer_kernels(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64}
    model = transformers.BertModel(
        transformers.BertConfig(vocab_size=50, num_hidden_layers=1, **sizes)
    )

    def batch(count, length):
        mask = (torch.arange(length) < length - torch.arange(count)[:, None]).long()
        return {"input_ids": torch.randint(50, (count, length)), "attention_mask": mask}

    q, path = exported(model, [batch(2, 8) for _ in range(4)], tmp_path)
    found = kernels(path, tmp_path)
    linears = sum(node.op == "linear" for node in q.graph.walk())
    assert found["MatMulIntegerToFloat"] + found["QGemm"] == linears
    inputs = batch(3, 11)
    (states,) = session(path).run(["last_hidden_state"], {k: v.numpy() for k, v in inputs.items()})
    expected = model(**inputs).last_hidden_state.detach().numpy()
    ours = snr_db(expected, q(**inputs).last_hidden_state.numpy())
    assert snr_db(expected, states) > ours - 0.5


class Forked(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(6, 3), nn.Linear(6, 3)

    def forward(self, x):
        return torch.cond(x.mean() > 0, self.up, self.down, (x,))


def test_both_branches_are_kept_and_a_loaded_model_exports_alike(tmp_path):
    x = torch.rand(8, 6)
    q, path = exported(Forked(), [x, -x], tmp_path)
    for sample in (x[:3], -x):
        assert snr_db(q(sample).numpy(), run(session(path), [sample.numpy()])[0]) > 60
    q.save(tmp_path / "model.qf")
    qfuse.load(tmp_path / "model.qf").export_onnx(tmp_path / "loaded.onnx")
    assert onnx.load(tmp_path / "loaded.onnx").graph == onnx.load(path).graph


def test_what_runs_in_pytorch_is_named_and_the_old_file_stays(tmp_path):
    (tmp_path / "model.onnx").write_text("old")
    model = nn.Sequential(nn.Linear(6, 6), Function(torch.lgamma))
    with pytest.raises(qfuse.QfuseError, match=r"1 \(aten\.lgamma"):
        exported(model, [torch.randn(5, 2, 6)], tmp_path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_broken_guard_fails_instead_of_giving_a_wrong_number():
    graph = specimens.build("residual_int8")
    graph.guards = (Guard(call("le", specimens.N, 2), "n <= 2"),)
    runner = session(checked(graph))
    assert run(runner, specimens.example(graph, n=2))[0].shape == (2, 5)
    with pytest.raises(Exception, match="must meet n <= 2"):
        run(runner, specimens.example(graph, n=3))


def test_outputs_may_be_inputs_constants_or_repeats():
    x = Value("float32", (specimens.N,), name="output_0")
    graph = Graph.of(Block([x], [], [x, x, constant(np.int64(7))]))
    first, second, seven = run(session(checked(graph)), [np.ones(2, np.float32)])
    assert (first.tolist(), second.tolist(), seven) == ([1, 1], [1, 1], 7)


def test_the_users_metadata_is_kept(tmp_path):
    graph = specimens.build("residual_int8")
    graph.metadata |= {"classes": ["cat", "dog"], "mean": np.float32([0.5]), "qfuse.notes": ["x"]}
    export_onnx(graph, tmp_path / "model.onnx")
    kept = {p.key: json.loads(p.value) for p in onnx.load(tmp_path / "model.onnx").metadata_props}
    assert kept == {"classes": ["cat", "dog"], "mean": [0.5]}
