"""Models whose batches are dicts, or hold optional tensors, or that are wrapped for devices."""

import collections

import pytest
import torch
from support.checks import noise
from support.snr import snr_db
from torch import nn

import qfuse


class Featured(nn.Module):
    def __init__(self):
        super().__init__()
        self.kinds, self.head = nn.Embedding(5, 4), nn.Linear(12, 4)
        self.eval()

    def forward(self, features):
        return self.head(torch.cat([features["x"], self.kinds(features.get("kind"))], 1))


def features(seed, **others):
    return {"x": noise(16, 8, seed=seed), "kind": torch.arange(16) % 5, **others}


def test_a_dict_is_one_argument_and_may_hold_what_the_model_ignores(tmp_path):
    model = Featured()
    data = [features(i, label=torch.ones(16), id=[f"row {i}"]) for i in range(8)]
    qfuse.quantize(model, data).save(tmp_path / "m.qf")
    q, batch = qfuse.load(tmp_path / "m.qf"), features(9)
    assert snr_db(model(batch), q(batch)) > 30
    assert torch.equal(q(features=batch | {"id": ["new"]}), q(batch))
    with pytest.raises(qfuse.QfuseError, match="must be a dict with keys"):
        q(batch | {"mask": torch.ones(16)})


Record = collections.namedtuple("Record", "x kind")


class Recorded(Featured):
    def forward(self, record):
        return super().forward({"x": record.x, "kind": record.kind})


def test_a_named_tuple_is_one_argument_if_the_model_needs_it_whole():
    data, batch = [Record(**features(i)) for i in range(8)], Record(**features(9))
    whole, first = Recorded(), nn.Linear(8, 4).eval()
    assert snr_db(whole(batch), qfuse.quantize(whole, data)(batch)) > 30
    assert snr_db(first(batch.x), qfuse.quantize(first, data)(batch.x)) > 30


def test_keys_that_were_meant_as_names_are_told():
    with pytest.raises(qfuse.QfuseError, match=r"keys \['image'\], given whole as 'input'"):
        qfuse.quantize(nn.Sequential(nn.Linear(8, 4)).eval(), [{"image": noise(4, 8)}])


class Step(nn.Module):
    """Without a state, it starts from `start` times ones."""

    def __init__(self, start=0.0):
        super().__init__()
        self.take, self.keep, self.start = nn.Linear(8, 8), nn.Linear(8, 8), start
        self.eval()

    def forward(self, x, state=None):
        if state is None:
            state = torch.full_like(x, self.start)
        return torch.tanh(self.take(x) + self.keep(state))


def pairs(count=8):
    return [(noise(16, 8, seed=i), noise(16, 8, seed=50 + i).tanh()) for i in range(count)]


def test_a_tuple_fills_an_optional_state_which_may_then_be_left_out(tmp_path):
    model, (*data, (x, state)) = Step(), pairs()
    q = qfuse.quantize(model, [(x,), *data])
    assert snr_db(model(x, state), q(x, state)) > 30
    assert snr_db(model(x[:3]), q(x[:3])) > 30
    q.save(tmp_path / "m.qf")
    assert (qfuse.runtime.load(tmp_path / "m.qf")(x.numpy(), None) == q(x).numpy()).all()


def test_a_default_that_is_not_zeros_is_never_taken_for_them():
    model, (*data, (x, state)) = Step(start=0.5), pairs()
    with pytest.raises(qfuse.QfuseError, match="'state' is missing"):
        qfuse.quantize(model, data)(x)
    q = qfuse.quantize(model, [(data[0][0], None), (data[1][0], None), *data])
    assert snr_db(model(x), q(x)) > 25
    assert snr_db(model(x, state), q(x, state)) > 25


class Scored(nn.Linear):
    def forward(self, x, truth=None):
        y = super().forward(x)
        return y if truth is None else (y - truth).square().mean()


class Masked(nn.Linear):
    def forward(self, x, mask=None):
        return super().forward(x if mask is None else x * mask)


@pytest.mark.parametrize(
    ("model", "labels"), [(Scored, noise(8, 8)), (Masked, torch.arange(8) % 2)]
)
def test_labels_that_an_optional_parameter_would_take_are_still_dropped(model, labels):
    q = qfuse.quantize(model(8, 8).eval(), [(noise(8, 8), labels)])
    assert [param.name for param in q.graph.inputs] == ["x"]


def test_data_parallel_takes_its_modules_arguments_and_keeps_its_names():
    model, (*data, (x, state)) = nn.DataParallel(Step()).eval(), pairs()
    q = qfuse.quantize(model, data, recipe=qfuse.Recipe(keep_float=["module.keep"]))
    assert snr_db(model(x, state), q(x=x, state=state)) > 30
    precisions = {layer.name: layer.precision for layer in q.report().layers if layer.macs}
    assert precisions == {"module.take": "int8", "module.keep": "float"}
