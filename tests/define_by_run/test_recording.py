"""Making tensor work wait must not change what any Python computes."""

import dataclasses
import random
import threading

import numpy as np
import pytest
import torch
from torch import nn

from qfuse.frontends.torch.lazy import Host


class Program(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.fc = nn.Linear(4, 4)
        self.register_buffer("table", torch.arange(4.0))

    def forward(self, x):
        return self.function(self, x)


def view_then_write(m, x):
    h = m.fc(x)
    row = h[1]
    h.relu_()
    row.mul_(3)
    return h, row


def write_after_a_test(m, x):
    h = m.fc(x)
    flat = h.view(-1)
    if h.sum() > -1e6:
        doubled = h * 2
        flat[0] = 7
        h += doubled
    return h, flat, doubled


def read_then_overwrite_the_input(m, x):
    h = m.fc(x)
    x.zero_()
    return h, m.fc(x)


def write_through_numpy(m, x):
    h = m.fc(x)
    array = h.numpy()
    before = h + 1
    array[0] = 5
    return before, h + 1, torch.from_numpy(np.tanh(array))


def reshape_in_place(m, x):
    h = m.fc(x).unsqueeze_(0).transpose_(1, 2)
    return h * h.shape[1], h.dim()


def random_numbers(m, x):
    h = m.fc(x)
    return h + torch.randn_like(h), torch.rand(2), nn.functional.dropout(h, 0.5, training=True)


def write_to_a_buffer(m, x):
    before = x + m.table
    m.table[:2].add_(10)
    return before, x + m.table


def out_and_identity(m, x):
    h, other = m.fc(x), x * 1
    same = torch.add(h, x, out=other)
    alias = nn.functional.dropout(h, training=False).contiguous()
    alias.neg_()
    return same is other, other, h


def tensors_as_numbers(m, x):
    count = (m.fc(x) > 0).sum()
    return torch.zeros(count), x[: count % 3], torch.tensor([count, count]), f"{count}", x.tolist()


def several_results(m, x):
    h = m.fc(x)
    best = h.max(dim=1)
    left, right = h.chunk(2, dim=1)
    left += right
    return best.values, best.indices, h, h.T.reshape(-1), h.nonzero()


def gradients(m, x):
    with torch.enable_grad():
        h = m.fc(x).detach().requires_grad_()
        return torch.autograd.grad(h.square().sum(), h)


def through_torchscript(m, x):
    twice = torch.jit.CompilationUnit("def twice(x):\n    return x.mul_(2) + 1\n").twice
    h = m.fc(x)
    return twice(h), h


PROGRAMS = [
    view_then_write, write_after_a_test, read_then_overwrite_the_input, write_through_numpy,
    reshape_in_place, random_numbers, write_to_a_buffer, out_and_identity, tensors_as_numbers,
    several_results, gradients, through_torchscript,
]  # fmt: skip


def assert_same_as_eager(model, x):
    host = Host(model)
    torch.manual_seed(1)
    actual = host.call([x], {}).result
    torch.manual_seed(1)
    with torch.no_grad():
        expected = model(x.clone())
    for ours, theirs in zip(actual, expected, strict=True):
        assert type(ours) is type(theirs)
        assert torch.equal(ours, theirs) if torch.is_tensor(theirs) else ours == theirs


@pytest.mark.parametrize("function", PROGRAMS)
def test_python_sees_what_it_would_have(function):
    torch.manual_seed(0)
    assert_same_as_eager(Program(function).eval(), torch.randn(4, 4))


MOVES = [
    lambda m, a, b: m.fc(a),
    lambda m, a, b: a + b,
    lambda m, a, b: a * m.table,
    lambda m, a, b: a.relu_(),
    lambda m, a, b: a.add_(b.clone(), alpha=0.5),
    lambda m, a, b: a.t(),
    lambda m, a, b: a.reshape(-1).view(4, 4),
    lambda m, a, b: a.contiguous(),
    lambda m, a, b: a.detach().expand_as(b),
    lambda m, a, b: a.__setitem__(1, 0.5) or a,
    lambda m, a, b: a if a.sum() > 0 else b,
    lambda m, a, b: torch.cat([a[:2], b[2:]]),
    lambda m, a, b: a @ m.fc.weight.t(),
]


@pytest.mark.parametrize("seed", range(60))
def test_random_programs_of_views_writes_and_tests(seed):
    def function(m, x):
        choices, values = random.Random(seed), [x, m.fc(x), m.fc(x)]
        for _ in range(16):
            move, (a, b) = choices.choice(MOVES), choices.choices(values, k=2)
            values[choices.randrange(3)] = move(m, a, b)
        return values

    torch.manual_seed(seed)
    assert_same_as_eager(Program(function).eval(), torch.randn(4, 4))


def test_results_in_any_object_are_ordinary_tensors():
    @dataclasses.dataclass
    class Output:
        logits: torch.Tensor

    model, x = Program(lambda m, x: Output(m.fc(x))).eval(), torch.ones(1, 4)
    logits = Host(model).call([x], {}).result.logits
    assert type(logits) is torch.Tensor
    assert torch.equal(logits, model(x).logits)


def test_hooks_reach_the_copy_and_locks_are_shared():
    model = Program(lambda m, x: (m.fc(x), m.features.pop("fc") + 1)).eval()
    model.features, model.lock = {}, threading.Lock()
    model.fc.register_forward_hook(lambda module, args, out: model.features.update(fc=out))
    assert_same_as_eager(model, torch.ones(2, 4))
