"""Whatever a model keeps between calls becomes a slot, or capture says why it cannot."""

import copy

import numpy as np
import pytest
import torch
from support.streams import (
    CAPTURED,
    UNCAPTURED,
    ZEROS,
    Detector,
    Latch,
    Streaming,
    frames,
    outputs,
    recurrent,
)
from torch import nn

from qfuse import QfuseError, ops
from qfuse.frontends.torch import NotExportable, capture
from qfuse.runtime import Model


def follows(graph, model, inputs):
    ops.verify(graph)
    stream = Model(graph)
    actual = np.concatenate([stream(x.numpy()) for x in inputs])
    np.testing.assert_allclose(actual, outputs(model, inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", CAPTURED)
def test_the_graph_follows_the_model_through_a_stream(kind):
    make, slots = CAPTURED[kind]
    model = make()
    # Silence, as a recording starts with, must not hide the state.
    graph = capture(model, (torch.zeros(1, 16),))
    assert [slot.name for slot in graph.state] == slots
    follows(graph, model, frames(20))


@pytest.mark.parametrize("kind", UNCAPTURED)
def test_state_that_no_slot_can_hold_is_refused(kind):
    with pytest.raises(NotExportable):
        capture(UNCAPTURED[kind](), (frames(1)[0],))


def test_the_stream_starts_from_the_state_that_the_model_was_handed_in_with():
    model = Streaming(recurrent, h=ZEROS)
    outputs(model, frames(5, seed=2))
    follows(capture(model, (frames(1)[0],)), model, frames(5))


def test_a_first_call_that_differs_shares_its_layers_with_the_later_ones():
    graph = capture(CAPTURED["None, then data"][0](), (frames(1)[0],))
    assert sorted(n.module for n in graph.walk() if n.op == "linear") == ["head", "keep", "take"]
    follows(graph, CAPTURED["None, then data"][0](), frames(4, batch=3))


def test_causal_convolutions_take_chunks_of_any_length():
    def step(m, x):
        x = x.transpose(1, 2)
        x = nn.functional.pad(x, (2, 0)) if m.tail is None else torch.cat([m.tail, x], 2)
        m.tail = x[..., -2:]
        return m.conv(x).transpose(1, 2).flatten(0, 1)

    model = Streaming(step, tail=None, conv=nn.Conv1d(32, 32, 3))
    chunks = [torch.stack(frames(length, batch=2, seed=length), 1) for length in (3, 1, 7, 2)]
    follows(capture(model, (chunks[0],)), model, chunks)


def test_logs_counts_and_caches_are_no_state():
    def step(m, x):
        if m.table is None or m.table.shape[0] < x.shape[0]:
            m.table = torch.arange(x.shape[0])[:, None] / 10
        m.calls += 1
        m.log.append(x)
        m.last, m.shape = x, x.shape
        return x + m.table[: x.shape[0]]

    model = Streaming(step, table=None, calls=0, log=[])
    graph = capture(model, (frames(1, batch=2)[0],))
    assert not graph.state
    assert (model.calls, model.log, model.table) == (0, [], None)
    follows(graph, model, [*frames(1, batch=7), *frames(1)])


def test_attributes_that_share_memory_are_not_taken_for_separate_ones():
    def step(m, x):
        m.h.add_(x)
        return x + m.views[0].sum()

    model = Streaming(step, h=ZEROS)
    model.views = [model.h]
    with pytest.raises(NotExportable, match="'h'"):
        capture(model, (frames(1)[0],))


def test_state_outside_the_model_is_noticed():
    calls = iter(range(100))
    with pytest.raises(NotExportable, match="none of its attributes"):
        capture(Streaming(lambda m, x: x + next(calls)), (frames(1)[0],))


def test_a_script_keeps_its_state_at_any_batch_size_and_is_left_as_it_was():
    script = torch.jit.script(Detector())
    graph = capture(script, (frames(1)[0],))
    assert {slot.name for slot in graph.state} == {"h", "context"}
    assert (len(script.h), script.last_batch) == (0, 0)
    follows(graph, script, [*frames(4), *frames(4, batch=3), *frames(2)])


def test_a_script_inside_a_model_keeps_its_state():
    model = nn.Sequential(nn.Linear(16, 16), torch.jit.script(Detector())).eval()
    graph = capture(model, (frames(1)[0],))
    assert {slot.name for slot in graph.state} == {"1.h", "1.context"}
    follows(graph, model, frames(6))


def test_a_script_may_assign_in_a_branch_that_the_example_does_not_take():
    script, inputs = torch.jit.script(Latch()), frames(40)
    follows(capture(script, (torch.zeros(1, 16),)), script, inputs)
    assert script.events > 1


def test_an_exported_program_keeps_its_buffers():
    model = CAPTURED["buffer in place"][0]()
    with torch.no_grad():
        program = torch.export.export(copy.deepcopy(model), (frames(1)[0],))
    follows(capture(program, (frames(1)[0],)), model, frames(6))


def test_another_batch_size_in_mid_stream_is_an_error_unless_the_model_restarts():
    stream = Model(capture(Streaming(recurrent, h=ZEROS), (frames(1)[0],)))
    stream(frames(1, batch=2)[0].numpy())
    with pytest.raises(QfuseError, match=r"state 'h' with shape \[2, 32\].*reset\(\)"):
        stream(frames(1, batch=3)[0].numpy())
    stream.reset()
    assert stream(frames(1, batch=3)[0].numpy()).shape == (3, 8)
