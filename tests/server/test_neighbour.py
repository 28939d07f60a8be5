"""What the rest of a process sees while a model is quantized, and afterwards."""

import logging
import queue
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.checks import noise
from torch import nn

import qfuse
from qfuse import torch_internals

X = noise(2, 4, 8, 8)


def convnet():
    return nn.Sequential(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 3))


def process_state():
    return (
        sys.stderr,
        logging.root.manager.disable,
        torch.backends.mha.get_fastpath_enabled(),
        torch.backends.mkldnn.enabled,
        torch.compiler.is_compiling(),
        torch.compiler.is_exporting(),
    )


def patches():
    functions = nn.Module.__call__, max, torch.compiler.is_compiling.__code__, warnings.showwarning
    filters = [list(handler.filters) for handler in logging.getLogger("torch").handlers]
    return (
        *functions,
        filters,
        torch.utils._python_dispatch.is_in_torch_dispatch_mode(),
        list(warnings.filters),
    )


def in_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result(timeout=60)


def quantize_beside(model, neighbour, data=(X,)):
    """Runs `neighbour` in another thread in the middle of each of qfuse's runs and traces."""
    results, main = [], threading.get_ident()
    # Outside a list, the function would be turned toward qfuse's copy of the model.
    jobs = [neighbour]

    def hook(module, args):
        if threading.get_ident() == main:
            results.append((torch.compiler.is_exporting(), in_another_thread(*jobs)))

    with model[-1].register_forward_pre_hook(hook):
        quantized = qfuse.quantize(model, data)
    assert {exporting for exporting, _ in results} == {False, True}
    return quantized, [result for _, result in results]


def test_a_model_serves_the_same_bits_while_it_is_quantized():
    model = convnet().eval()
    # A module that is used twice makes the tracer wrap every module that it sees.
    model.append(model[0]).append(nn.ReLU()).eval()
    expected = model(X)
    quantized, served = quantize_beside(model, lambda: model(X))
    assert all(type(y) is torch.Tensor and torch.equal(y, expected) for y in served)
    assert [node.name for node in quantized.graph.walk() if node.op == "conv"][1] == "3"


def test_a_model_in_training_goes_on_training():
    model = convnet()
    with pytest.warns(qfuse.QfuseWarning, match="training mode"):
        _, served = quantize_beside(model, lambda: model(X).sum().backward())
    assert model[1].num_batches_tracked == len(served)
    assert model[0].weight.grad is not None


def test_other_threads_keep_their_settings_warnings_logs_and_random_numbers(caplog):
    def neighbour():
        warnings.warn("theirs", stacklevel=1)
        logging.getLogger("neighbour").warning("theirs")
        return process_state(), max(torch.arange(3)), torch.rand(()).item()

    with pytest.warns(UserWarning, match="theirs") as caught:
        _, seen = quantize_beside(convnet().eval(), neighbour)
    assert all(state == process_state() and largest == 2 for state, largest, _ in seen)
    assert len(caught) == len(caplog.records) == len({number for *_, number in seen}) == len(seen)


class Branching(nn.Sequential):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


def test_a_model_whose_python_runs_stays_in_int8_beside_a_trace():
    quantized = qfuse.quantize(Branching(*convnet()).eval(), [X])
    expected, traced = quantized(X), convnet().eval()
    _, served = quantize_beside(traced, lambda: quantized(X))
    assert all(torch.equal(y, expected) for y in served)


def test_a_model_whose_python_runs_stays_in_int8_beside_compiled_code():
    quantized = qfuse.quantize(Branching(*convnet()).eval(), [X])
    expected, entered, finished = quantized(X), queue.SimpleQueue(), queue.SimpleQueue()

    @torch.compile(backend="eager")
    def compiled(x):
        entered.put(x + 1)
        return finished.get(timeout=60)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(compiled, X)
        entered.get(timeout=60)
        served = quantized(X)
        finished.put(None)
    assert torch.equal(served, expected)


def test_threads_that_quantize_at_once_get_what_each_would_alone(capfd):
    models = [convnet().eval(), convnet().eval(), Branching(*convnet()).eval()]
    alone = [qfuse.quantize(model, [X]) for model in models]
    before = process_state(), patches()
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda model: qfuse.quantize(model, [X]), [*models, models[0]]))
    assert (process_state(), patches()) == before
    for ours, theirs in zip(together, [*alone, alone[0]], strict=True):
        assert type(ours) is type(theirs)
        assert torch.equal(ours(X), theirs(X))
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("owner", "name"),
    [("torch.export._trace", "_ignore_backend_decomps"), ("torch._C", "_select_conv_backend")],
)
def test_a_private_interface_that_is_gone_names_the_version(owner, name, monkeypatch):
    monkeypatch.delattr(torch_internals._find(owner), name)
    before = process_state()
    with pytest.raises(qfuse.QfuseError, match=name) as caught:
        qfuse.quantize(convnet().eval(), [X])
    assert torch.__version__ in str(caught.value)
    assert process_state() == before
