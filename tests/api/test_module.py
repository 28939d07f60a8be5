"""The quantized module, fresh and loaded."""

import copy
import io
import pickle
import warnings
from typing import NamedTuple

import pytest
import torch
from support.checks import Net, assert_close, noise
from torch import nn

import qfuse
from qfuse import QfuseError, QfuseWarning

X, Y = noise(2, 16, 8)


class Result(NamedTuple):
    logits: torch.Tensor
    extras: dict


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x, y, scale=2.0):
        return Result((self.linear(x) + y).relu() * scale, {"none": None, "count": (y > 0).sum(1)})


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return Model().eval()


@pytest.fixture(scope="module")
def quantized(model):
    return qfuse.quantize(model, [(X, Y)], recipe=qfuse.Recipe(seed=3))


def assert_same(left, right):
    torch.testing.assert_close(tuple(left), tuple(right), rtol=0, atol=0)


def test_arguments_and_results_keep_their_structure(model, quantized):
    result = quantized(X, Y)
    assert type(result) is Result
    assert result.extras["none"] is None
    assert torch.equal(result.extras["count"], model(X, Y).extras["count"])
    assert_same(result, quantized(y=Y.numpy(), x=X.clone().requires_grad_(), scale=2.0))
    assert_same(result, quantized.reference(X, y=Y))


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ((X,), "'y' is missing"),
        ((X, Y, 2.0, 1), "4 positional"),
        ((X, Y, 3.0), "fixed at 2.0"),
        ((X[:, :7], Y), r"'x' has shape \[16, 7\]"),
        ((X[0], Y), r"'x' has shape \[8\]"),
        ((X, Y[:5]), r"shared with 'y' of shape \[5, 8\]"),
        ((X.double(), Y), "'x' is float64"),
        ((X.bfloat16(), Y), "'x' is bfloat16"),
        ((X, Y.long()), "'y' is int64"),
        ((X, Y.tolist()), "'y' is of type list"),
        ((X, Y * torch.nan), "'y'.*NaN"),
    ],
)
def test_a_wrong_call_names_its_fault(quantized, args, cause):
    for run in (quantized, quantized.reference):
        with pytest.raises(QfuseError, match=cause):
            run(*args)


def test_every_stage_can_be_printed(quantized):
    assert list(quantized.graphs) == ["captured", "fused", "qdq", "lowered"]
    assert quantized.graphs["lowered"] is quantized.graph
    texts = [str(graph) for graph in quantized.graphs.values()]
    assert ["clamp(" in text for text in texts] == [True, False, False, False]
    assert ["dequantize(" in text for text in texts] == [False, False, True, False]


def test_it_answers_like_a_module(quantized):
    assert quantized.eval().to("cpu").to(device=torch.device("cpu")).cpu() is quantized
    assert (quantized.device, quantized.training) == (torch.device("cpu"), False)
    assert torch.equal(quantized.to(torch.float32)(X, Y)[0], quantized(X, Y)[0])
    for move in (quantized.cuda, lambda: quantized.to("cuda:1"), lambda: quantized.to(0)):
        with pytest.raises(QfuseError, match="runs on the CPU"):
            move()


def through_torch_save(module):
    stream = io.BytesIO()
    torch.save(module, stream)
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda q: pickle.loads(pickle.dumps(q)), through_torch_save]
)
def test_copies_are_equal_and_independent(quantized, duplicate):
    twin = duplicate(quantized)
    assert type(twin(X, Y)) is Result
    assert_same(twin(X, Y), quantized(X, Y))
    twin.metadata["changed"] = True
    assert "changed" not in quantized.metadata


def test_the_state_dict_holds_the_whole_model(quantized):
    other = qfuse.quantize(Model().eval(), [(X, Y)])
    assert not torch.equal(other(X, Y).logits, quantized(X, Y).logits)
    other.load_state_dict(through_torch_save(quantized.state_dict()))
    assert type(other(X, Y)) is Result
    assert_same(other(X, Y), quantized(X, Y))


def test_a_loaded_model_is_the_saved_one(quantized, tmp_path):
    quantized = copy.deepcopy(quantized)
    quantized.metadata["classes"] = ["cat", "dog"]
    quantized.save(tmp_path / "model.qf")
    loaded = qfuse.load(tmp_path / "model.qf", threads=1)
    result = loaded(X, Y)
    assert torch.equal(result.logits, quantized(X, Y).logits)
    assert result["logits"] is result[0] is result.logits
    assert (loaded.recipe.seed, loaded.metadata["classes"]) == (3, ["cat", "dog"])
    assert loaded.report().to_dict() == quantized.report().to_dict()
    assert list(loaded.graphs) == ["lowered"]
    with pytest.raises(QfuseError, match=r"absent\.qf"):
        qfuse.load(tmp_path / "absent.qf")


def test_the_report_measures_when_it_has_both_the_model_and_data(model, quantized):
    plain, measured = quantized.report(), quantized.report(model=model, data=[(X, Y)])
    assert plain.float_seconds is None
    assert measured.float_seconds > 0
    for arguments, cause in [({}, "both"), ({"data": []}, "no batches")]:
        with pytest.raises(QfuseError, match=cause):
            quantized.report(model=model, **arguments)


def test_exports(quantized, tmp_path):
    quantized.export_onnx(tmp_path / "model.onnx")
    assert (tmp_path / "model.onnx").stat().st_size
    for name, example in [("a", None), ("b", (X[:1], Y[:1])), ("c", {"x": X, "y": Y})]:
        quantized.export_c(tmp_path / name, name=name, example=example)
        assert f"{name}_run" in (tmp_path / name / f"{name}.h").read_text()


def test_results_are_the_callers_own():
    model = Net(lambda m, x: (x, m.table, m.linear(x)), table=noise(3), linear=nn.Linear(8, 8))
    quantized, x = qfuse.quantize(model, X), X.clone()
    for run in (quantized, quantized.reference):
        for result in run(x):
            result.zero_()
        assert torch.equal(x, X)
        assert_close(model, quantized, x)


@torch.library.custom_op("qfuse_module_test::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2


double.register_fake(torch.empty_like)


def test_a_custom_operator_needs_the_model_to_load(tmp_path):
    model = Net(lambda m, x: double(m.linear(x)), linear=nn.Linear(8, 8))
    with pytest.warns(QfuseWarning, match="model="):
        qfuse.quantize(model, X).save(tmp_path / "model.qf")
    with pytest.raises(QfuseError, match="model="):
        qfuse.load(tmp_path / "model.qf")
    assert_close(model, qfuse.load(tmp_path / "model.qf", model=model), X)


def test_leaving_out_an_argument_that_was_not_at_its_default_warns(model, quantized, tmp_path):
    qfuse.quantize(model, {"x": X, "y": Y, "scale": 5.0}).save(tmp_path / "model.qf")
    loaded = qfuse.load(tmp_path / "model.qf")
    with pytest.warns(QfuseWarning, match=r"'scale' is left out.*5\.0"):
        loaded(X, Y)
    with pytest.warns(QfuseWarning, match="'scale' is left out"):
        qfuse.runtime.load(tmp_path / "model.qf")(X.numpy(), Y.numpy())
    with warnings.catch_warnings(action="error"):
        loaded(X, Y, 5.0), loaded(X, Y, scale=5.0), quantized(X, Y)


def test_an_output_that_a_half_model_widens_stays_wide(tmp_path):
    model = Net(lambda m, x: (y := m.linear(x), y.float() * 1e6), linear=nn.Linear(8, 8)).half()
    qfuse.quantize(model, X.half()).save(tmp_path / "model.qf")
    assert_close(model, qfuse.load(tmp_path / "model.qf"), X.half())


def test_a_sparse_input_is_read_as_dense_and_a_nested_one_refused():
    model, edges = Net(lambda m, a, x: a @ m.linear(x), linear=nn.Linear(8, 8)), torch.eye(16)
    quantized = qfuse.quantize(model, [(edges.to_sparse(), X)], inputs=tuple)
    assert_close(model, quantized, edges.to_sparse(), X)
    with pytest.raises(QfuseError, match="nested"):
        quantized(edges, torch.nested.nested_tensor([X, X[:3]], layout=torch.jagged))


def test_a_prepared_model_says_that_it_cannot_be_copied(model):
    with pytest.raises(QfuseError, match="Convert it"):
        copy.deepcopy(qfuse.prepare(model, (X, Y)))


def test_another_default_device_is_no_obstacle():
    model = Net(lambda m, x: m.linear(x) + torch.ones(8), linear=nn.Linear(8, 8))
    with torch.device("meta"):
        prepared = qfuse.prepare(model, X[:1])
        prepared(X)
        results = [qfuse.convert(prepared), qfuse.quantize(model, X)]
        assert torch.get_default_device().type == "meta"
    for quantized in results:
        assert_close(model, quantized, X)
