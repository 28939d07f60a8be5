"""Small models that keep something between calls, each in a way that real models do."""

import collections
import copy
import types

import torch
from torch import nn


class Streaming(nn.Module):
    """`step(model, features)` sits between two layers. `start(model)` sets the first state."""

    def __init__(self, step, start=None, **attributes):
        super().__init__()
        torch.manual_seed(0)
        self.take, self.keep, self.head = nn.Linear(16, 32), nn.Linear(32, 32), nn.Linear(32, 8)
        self.step = step
        for name, value in copy.deepcopy(attributes).items():
            setattr(self, name, value)
        if start:
            start(self)
        self.eval()

    def forward(self, x):
        return self.head(self.step(self, self.take(x)))


def frames(count, batch=1, seed=1):
    generator = torch.Generator().manual_seed(seed)
    return list(torch.randn(count, batch, 16, generator=generator))


def outputs(model, inputs):
    with torch.no_grad():
        return torch.cat([model(x) for x in inputs])


def recurrent(m, x):
    m.h = 0.7 * m.h + 0.3 * torch.tanh(x + m.keep(m.h))
    return m.h


def in_place(m, x):
    return m.h.mul_(0.7).add_(x.tanh())


def through_data(m, x):
    m.h.data = 0.5 * m.h.data
    return m.h.data.add_(x)


def zeros_at_first(m, x):
    if m.h is None or m.h.shape[0] != x.shape[0]:
        m.h = torch.zeros_like(x)
    return recurrent(m, x)


def first_frame_at_first(m, x):
    m.h = x if m.h is None else 0.8 * m.h + 0.2 * m.keep(x)
    return m.h


def set_by_the_first_call(m, x):
    if not hasattr(m, "first"):
        m.first = x
    return x - m.first


def delay_line(m, x):
    m.line.append(x)
    return m.line.pop(0) + 0.1 * x


def ring(m, x):
    m.ring.append(x)
    return sum(m.ring)


def pair(m, x):
    h, c = m.pair or (torch.zeros_like(x), torch.zeros_like(x))
    m.pair = (x + m.keep(h)).tanh(), 0.5 * c + h
    return m.pair[1]


def in_an_object(m, x):
    m.memory.items["h"] = 0.5 * m.memory.items["h"] + x
    return m.memory.items["h"]


def counter(m, x):
    m.count += 1
    m.total = m.total + x
    return m.total / m.count


def flag(m, x):
    scale, m.is_first = 3 if m.is_first else 1, False
    return scale * x


def python_float(m, x):
    y, m.level = x + m.level, x.abs().mean().item()
    return y


def window(m, x):
    m.past = torch.cat([m.past, x[:, None]], 1)[:, -6:]
    return m.past.mean(1)


def everything_so_far(m, x):
    m.past = x[:, None] if m.past is None else torch.cat([m.past, x[:, None]], 1)
    return nn.functional.scaled_dot_product_attention(x[:, None], m.past, m.past)[:, 0]


def peak(m, x):
    m.h = torch.maximum(m.h, x)
    return m.h


def position(m, x):
    m.at = (m.at + 1) % 5
    return x + m.keep.weight[m.at] * 8


def buffer(m):
    m.register_buffer("h", torch.ones(1, 32))


ZEROS = torch.zeros(1, 32)
# Each with the slots that its graph must have.
CAPTURED = {
    "attribute": (lambda: Streaming(recurrent, h=ZEROS), ["h"]),
    "buffer": (lambda: Streaming(recurrent, buffer), ["h"]),
    "buffer in place": (lambda: Streaming(in_place, buffer), ["h"]),
    "attribute in place": (lambda: Streaming(in_place, h=ZEROS), ["h"]),
    "parameter": (lambda: Streaming(through_data, h=nn.Parameter(ZEROS)), ["h"]),
    "None, then zeros": (lambda: Streaming(zeros_at_first, h=None), ["h"]),
    "None, then data": (lambda: Streaming(first_frame_at_first, h=None), ["h", "started"]),
    "set once": (lambda: Streaming(set_by_the_first_call), ["first", "started"]),
    "list": (lambda: Streaming(delay_line, line=[ZEROS] * 6), [f"line.{i}" for i in range(6)]),
    "deque": (
        lambda: Streaming(ring, ring=collections.deque([ZEROS] * 3, 3)),
        ["ring.0", "ring.1", "ring.2"],
    ),
    "tuple": (lambda: Streaming(pair, pair=None), ["pair.0", "pair.1"]),
    "object": (
        lambda: Streaming(in_an_object, memory=types.SimpleNamespace(items={"h": ZEROS})),
        ["memory.items.h"],
    ),
    "counter": (lambda: Streaming(counter, count=0, total=0), ["count", "total"]),
    "flag": (lambda: Streaming(flag, is_first=True), ["started"]),
    "Python float": (lambda: Streaming(python_float, level=0.0), ["level"]),
    "window": (lambda: Streaming(window, past=torch.zeros(1, 0, 32)), ["past"]),
    "growing": (lambda: Streaming(everything_so_far, past=None), ["past"]),
    "infinite start": (lambda: Streaming(peak, h=ZEROS - torch.inf), ["h"]),
    "position": (lambda: Streaming(position, at=0), ["at"]),
}


def every_tenth(m, x):
    m.count += 1
    m.h = m.keep(x) if m.count % 10 == 0 else m.h
    return x + m.h


def filling_list(m, x):
    m.past = [*m.past, x][-3:]
    return torch.stack(m.past).mean(0)


def clock(m, x):
    m.seconds += 0.032
    return x * m.seconds


def double_sum(m, x):
    m.h += x
    return (m.h - m.h.mean()).float()


def in_numpy(m, x):
    m.h[...] = 0.5 * m.h + 1
    return x + torch.from_numpy(m.h)


# Their Python goes on running.
UNCAPTURED = {
    "branch on a counter": lambda: Streaming(every_tenth, count=0, h=ZEROS),
    "list that fills": lambda: Streaming(filling_list, past=[]),
    "clock": lambda: Streaming(clock, seconds=1.0),
    "float64": lambda: Streaming(double_sum, h=ZEROS.double()),
    "NumPy": lambda: Streaming(in_numpy, h=ZEROS.numpy()),
}


class Detector(nn.Module):
    """For `torch.jit.script`. It keeps its state as Silero's voice detector does."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.take, self.keep, self.head = nn.Linear(20, 32), nn.Linear(32, 32), nn.Linear(32, 8)
        self.sizes = [16]
        self.reset_states()
        self.eval()

    @torch.jit.export
    def reset_states(self):
        self.h, self.context, self.last_batch = torch.zeros(0), torch.zeros(0), 0

    def forward(self, x):
        if self.last_batch and self.last_batch != len(x):
            self.reset_states()
        if not len(self.context):
            self.context = torch.zeros(len(x), 4)
        x = torch.cat([self.context, x], 1)
        self.h = (self.take(x) + (self.keep(self.h) if len(self.h) else self.keep.bias)).tanh()
        self.context, self.last_batch = x[:, -4:], len(x)
        return self.head(self.h)


class Latch(nn.Module):
    """For `torch.jit.script`. Only a loud frame, which the example is not, changes its state."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.head = nn.Linear(16, 8)
        self.register_buffer("loudest", torch.zeros(1, 16))
        self.events = 0
        self.eval()

    def forward(self, x):
        if x.max() > 2.5:
            self.loudest = x
            self.events += 1
        return self.head(x + self.loudest) + self.events
