"""Seeded random models: branches, shared modules, in-place spellings and odd shapes.

A model is a list of steps over a growing pool of tensors. Each step is tried on an example as it
is drawn, and kept if PyTorch accepts it and the numbers stay tame.
"""

import collections
import copy
import math
import random

import torch
from support.checks import batch_norm
from torch import nn
from torch.nn import functional as F

CHANNELS = (1, 2, 3, 4, 5, 8, 15, 16, 17, 33)
ACTIVATIONS = [
    *[F.relu, torch.relu_, lambda x: F.relu(x, inplace=True)] * 3,
    F.relu6, F.hardswish, F.hardsigmoid, F.silu, F.gelu, F.mish, F.elu, F.softplus, torch.tanh,
    torch.sigmoid, torch.abs, torch.neg, torch.sigmoid_, torch.sin, torch.erfc,
    lambda x: F.leaky_relu_(x, 0.2),
    lambda x: F.hardtanh_(x, -0.5, 2),
    lambda x: x.clamp(min=-0.25),
    lambda x: x * torch.sigmoid(1.702 * x),
    lambda x: x * F.relu6(x + 3) / 6,
    lambda x: 0.5 * x * (1 + torch.erf(x / math.sqrt(2))),
    lambda x: torch.tanh(x) * 2 + x,
    lambda x: x.mul_(0.5),
    lambda x: 1 - x / 3,
    lambda x: x + x,
    lambda x: x.masked_fill(x.detach() > 1e3, 0),
]  # fmt: skip
COMBINATIONS = [
    *[torch.add, lambda a, b: a.add_(b)] * 4,
    torch.sub, torch.mul, torch.maximum,
    lambda a, b: torch.add(a, b, alpha=-1.5),
    lambda a, b: torch.rsub(a, b, alpha=2),
    lambda a, b: torch.add(a, b, out=torch.empty_like(a)),
    lambda a, b: a.mul_(b.sigmoid()),
    lambda a, b: torch.cat([a, b], 1),
    lambda a, b: torch.cat([b, a, b], -1),
    lambda a, b: a * b.mean(-1, keepdim=True).sigmoid(),
    lambda a, b: a @ b.transpose(-1, -2) / 4,
    lambda a, b: (a @ b.transpose(-1, -2) / 4).softmax(-1) @ b,
]  # fmt: skip
MOVES = [
    lambda x: x.flatten(1),
    lambda x: x.flatten(2),
    lambda x: x.unsqueeze(2),
    lambda x: x.transpose(1, -1),
    lambda x: x.movedim(1, -1).contiguous(),
    lambda x: x[:, 1:],
    lambda x: x[..., ::2],
    lambda x: x.chunk(2, 1)[-1],
    lambda x: x.flip(-1),
    lambda x: x.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2),
    lambda x: F.pad(x, (1, 2)),
    lambda x: F.pad(x, (0, 1, 2, 0), value=0.5),
    lambda x: F.pad(x, (1, 1, 1, 1), mode="reflect"),
    lambda x: F.interpolate(x, scale_factor=2),
    lambda x: F.interpolate(x, size=(5, 4), mode="bilinear"),
    lambda x: x.mean(-1),
    lambda x: x.sum(1, keepdim=True),
    lambda x: x.amax(-1),
    lambda x: x.softmax(1),
    lambda x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.1),
]


def _convolution(rng, x):
    channels, axes = x.shape[1], x.ndim - 2
    groups = rng.choice([1, 1, *[n for n in (2, channels) if channels % n == 0]])
    options = {
        "in_channels": channels,
        "out_channels": rng.choice([channels, channels, groups * rng.choice(CHANNELS[:7])]),
        "kernel_size": [rng.choice([1, 1, 2, 3, 3, 5]) for _ in range(axes)],
        "stride": rng.choice([1, 1, 1, 2]),
        "dilation": rng.choice([1, 1, 2]),
        "groups": groups,
        "bias": rng.random() < 0.7,
    }
    padding = [size // 2 * options["dilation"] for size in options["kernel_size"]]
    if rng.random() < 0.15:
        extra = rng.randrange(options["stride"])
        return getattr(nn, f"ConvTranspose{axes}d")(**options, output_padding=extra)
    return getattr(nn, f"Conv{axes}d")(**options, padding=rng.choice([padding, padding, 0, 1]))


def _pool(rng, x):
    kind, size = rng.choice(["Max", "Avg"]), rng.choice([2, 3])
    if rng.random() < 0.3:
        return getattr(nn, f"Adaptive{kind}Pool{x.ndim - 2}d")(size - rng.randrange(2))
    window = size, rng.choice([1, 2]), rng.randrange(2)
    return getattr(nn, f"{kind}Pool{x.ndim - 2}d")(*window, ceil_mode=rng.random() < 0.5)


def _constant(rng, x):
    shape = [size if rng.random() < 0.4 else 1 for size in x.shape[1:]]
    constant, operator = torch.rand(shape) + 0.5, rng.choice([torch.add, torch.mul, torch.sub])
    return lambda x: operator(constant, x)


def _linear(rng, x):
    features = rng.choice([x.shape[-1], rng.choice(CHANNELS)])
    return nn.Linear(x.shape[-1], features, bias=rng.random() < 0.7)


class Block(nn.Module):
    """A layer with what usually fuses into it. Single draws seldom line these up."""

    def __init__(self, rng, x):
        super().__init__()
        if x.ndim == 2:
            self.layer = nn.Linear(x.shape[1], x.shape[1])
        else:
            kind = getattr(nn, f"Conv{x.ndim - 2}d")
            self.layer = kind(x.shape[1], x.shape[1], rng.choice([1, 3]), padding="same")
        self.norm = rng.choice([nn.Identity(), _batch_norm(rng, x)])
        self.combine = rng.choice([lambda a, b: a, *COMBINATIONS[:14]])
        self.swap = rng.random() < 0.3
        self.activation = rng.choice([F.relu, rng.choice(ACTIVATIONS)])

    def forward(self, x):
        y = self.norm(self.layer(x))
        return self.activation(self.combine(x.clone(), y) if self.swap else self.combine(y, x))


def _batch_norm(rng, x):
    return batch_norm(x.shape[1], nn.BatchNorm2d if x.ndim == 4 else nn.BatchNorm1d)


MAKERS = [
    *[Block] * 6,
    *[_convolution] * 6,
    *[_linear] * 3,
    *[_batch_norm] * 2,
    *[lambda rng, x: rng.choice(ACTIVATIONS)] * 5,
    *[lambda rng, x: rng.choice(MOVES)] * 3,
    _pool,
    _pool,
    _constant,
    lambda rng, x: nn.LayerNorm(x.shape[-1], eps=0.1),
]


def _in_8_bits(x, low, high):
    step = (max(high, 0) - min(low, 0)) / 255
    return (x.clamp(min(low, 0), max(high, 0)) / step).round() * step if step else x


class RandomModel(nn.Module):
    """`example` is its input. `steps` holds each function with its operands' places in the pool."""

    def __init__(self, seed):
        super().__init__()
        rng = random.Random(seed)
        torch.manual_seed(seed)
        sizes = [rng.randint(2, 9) for _ in range(rng.choice([0, 1, 2, 2, 2]))]
        self.example = torch.randn(rng.randint(2, 5), rng.choice(CHANNELS[1:]), *sizes)
        self.parts, self.steps = nn.ModuleList(), []
        length, pool = rng.randint(3, 12), [self.example]
        while len(self.steps) < length:
            pool = self._try_step(rng, pool)
        read = {index for _, operands in self.steps for index in operands}
        self.returned = [i for i in range(1, len(pool)) if i not in read or rng.random() < 0.07]
        self.eval()

    def _try_step(self, rng, pool):
        last = len(pool) - 1 if rng.random() < 0.8 else rng.randrange(len(pool))
        try:
            if rng.random() < 0.3:
                step = rng.choice(COMBINATIONS), rng.sample([last, rng.randrange(len(pool))], 2)
            elif self.parts and rng.random() < 0.15:
                step = rng.choice(self.parts), [last]
            else:
                step = rng.choice(MAKERS)(rng, pool[last]), [last]
            with torch.no_grad():
                grown = self._run(self.example, [*self.steps, step])
        except (RuntimeError, ValueError, IndexError, AttributeError, AssertionError, TypeError):
            return pool
        result = grown[-1]
        batched = result.ndim in (2, 3, 4) and self._is_batched([*self.steps, step])
        if not (batched and 1 < result.numel() < 20_000 and 0.02 < result.std() < 50):
            return pool
        self.steps.append(step)
        if isinstance(step[0], nn.Module) and step[0] not in self.parts:
            self.parts.append(step[0])
        return grown

    @torch.no_grad()
    def _is_batched(self, steps):
        """Whether the result has a row for each sample, so that the batch size is dynamic."""
        try:
            return self._run(self.example[[0] * 7], steps)[-1][0].shape == (
                self._run(self.example, steps)[-1][0].shape
            )
        except RuntimeError:
            return False

    def _run(self, x, steps, on_result=lambda index, result: None):
        pool = [x.clone()]
        on_result(0, pool[0])
        for function, operands in steps:
            pool.append(function(*[pool[index] for index in operands]))
            on_result(len(pool) - 1, pool[-1])
        return pool

    def forward(self, x):
        pool = self._run(x, self.steps)
        return tuple(pool[index] for index in self.returned)

    @torch.no_grad()
    def rounded(self, x, calibration):
        """The result with 8-bit weights and 8 bits after each step: what rounding alone costs."""
        seen = collections.defaultdict(list)
        for batch in calibration:
            self._run(batch, self.steps, lambda index, y: seen[index].extend(y.aminmax()))
        model = copy.deepcopy(self)
        for weight in model.parameters():
            weight.copy_(_in_8_bits(weight, *weight.aminmax()) if weight.ndim > 1 else weight)

        def round_in_place(index, y):
            y.copy_(_in_8_bits(y, min(seen[index]), max(seen[index])))

        pool = self._run(x, model.steps, round_in_place)
        return tuple(pool[index] for index in self.returned)

    def recipe(self, seed):
        rng = random.Random(seed)
        layers = [
            f"parts.{i}" for i, part in enumerate(self.parts) if hasattr(part, "out_channels")
        ]
        return {
            "symmetric_activations": rng.random() < 0.2,
            "per_token": rng.choice(["auto", "auto", False, True]),
            "keep_float": [name for name in layers if rng.random() < 0.08],
        }
