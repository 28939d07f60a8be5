"""State and settings that are reached by another way than `forward`'s own attributes."""

import dataclasses
import threading

import pytest
import torch
from support.streams import Detector, Streaming, frames, outputs
from torch import nn

import qfuse
from qfuse import QfuseError, QfuseWarning

FRAMES = frames(8, seed=2)


def assert_quantized(actual, expected):
    assert 1e-9 < (actual - expected).square().mean() / expected.var() < 0.01


@dataclasses.dataclass
class Memory:
    h: torch.Tensor
    lock: object = None


def with_view():
    def step(m, x):
        m.newest.mul_(0.5).add_(x[0])
        return x + m.rows.sum(0)

    model = Streaming(step, rows=torch.zeros(2, 32))
    model.newest = model.rows[1]
    return model


def with_memory(memory):
    def step(m, x):
        m.memory.h = 0.5 * m.memory.h + x
        return m.memory.h

    return Streaming(step, lambda m: setattr(m, "memory", memory))


MODELS = {
    "view": with_view,
    "left by training": lambda: with_memory(Memory(torch.ones(1, 32, requires_grad=True) * 2)),
    "beside a lock": lambda: with_memory(Memory(torch.ones(1, 32), threading.Lock())),
}


@pytest.mark.parametrize("kind", MODELS)
def test_each_stream_has_all_of_the_state_to_itself(kind):
    model = MODELS[kind]()
    q = qfuse.quantize(model, frames(16), threads=1)
    actual, expected = outputs(q, FRAMES), outputs(MODELS[kind](), FRAMES)
    assert_quantized(actual, expected)
    assert torch.equal(outputs(q.session(), FRAMES), actual)
    assert torch.equal(outputs(model, FRAMES), expected)


class Conditioned(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.gain = nn.Linear(16, 8), 1.0
        self.register_buffer("context", torch.zeros(16))

    def forward(self, x):
        return self.layer(x + self.context) * self.gain


def holder(part):
    return nn.ModuleDict({"part": part}).eval()


CHANGES = {
    "gain": lambda part, x: setattr(part, "gain", 2 + x[0, 0].item()),
    "context": lambda part, x: part.context.copy_(x[0]),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_submodule_that_call_changes_is_quantized_in_parts(name):
    def call(m, x):
        CHANGES[name](m["part"], x)
        return m["part"](x)

    model, (x,) = holder(Conditioned()), frames(1, 8, seed=3)
    q = qfuse.quantize(model, frames(8, 8), call=call, threads=1)
    assert_quantized(call(q, x), call(model, x))


@pytest.mark.parametrize("name", CHANGES)
def test_a_submodule_that_changes_later_runs_in_float_until_reset(name):
    model, (x,) = holder(Conditioned()), frames(1, 8, seed=3)
    q = qfuse.quantize(model, frames(8, 8), call=lambda m, x: m["part"](x), threads=1)
    before = q["part"](x)
    for module in (q, model):
        CHANGES[name](module["part"], x)
    with pytest.warns(QfuseWarning, match=f"runs in float.*'{name}'"):
        assert torch.equal(q["part"](x), model["part"](x))
    q.reset()
    assert torch.equal(q["part"](x), before)


def test_a_weight_that_a_hook_computes_is_no_change():
    model, (x,) = holder(nn.utils.spectral_norm(nn.Linear(16, 8))), frames(1, 8, seed=3)
    q = qfuse.quantize(model, frames(8, 8), call=lambda m, x: m["part"](x), threads=1)
    assert_quantized(q["part"](x), model["part"](x))


def test_the_state_of_a_script_can_be_read_but_not_assigned():
    model = holder(torch.jit.script(Detector()))
    q = qfuse.quantize(model, frames(24), call=lambda m, x: m["part"](x), threads=1)
    for module in (q, model):
        outputs(module["part"], FRAMES)
    assert_quantized(q["part"].h, model["part"].h)
    q["part"].h = torch.zeros_like(model["part"].h)
    with pytest.raises(QfuseError, match="changes 'h'"):
        q["part"](FRAMES[0])


def test_a_model_may_assign_to_the_state_of_its_script():
    def step(m, x):
        m.script.h = torch.zeros_like(m.script.h)
        return m.widen(m.script(x[:, :16]))

    def make():
        script = torch.jit.script(Detector())
        width = script(FRAMES[0]).shape[1]
        return Streaming(step, lambda m: m.add_module("script", script), widen=nn.Linear(width, 32))

    model = make()
    q = qfuse.quantize(model, frames(24), threads=1)
    assert_quantized(outputs(q, FRAMES), outputs(model, FRAMES))


def test_a_table_that_is_sliced_at_the_stream_s_position_needs_no_pytorch():
    def step(m, x):
        rows = m.table[m.position : m.position + x.shape[0]]
        m.position += x.shape[0]
        return x + rows

    model = Streaming(step, position=0, table=torch.linspace(-1, 1, 3200).view(100, 32))
    q = qfuse.quantize(model, frames(8, 2), threads=1)
    assert "torch" not in {node.op for node in q.graph.walk()}
    assert_quantized(outputs(q, frames(8, 2, seed=2)), outputs(model, frames(8, 2, seed=2)))
