"""Draws small graphs and their inputs, with operands in every layout that views can give them."""

import numpy as np
from support.specimens import Sketch

from qfuse import ops
from qfuse.ir import Block, ChannelQuantParams, Graph, QuantParams, constant

# On either side of every instruction set's vectors, panels and tiles.
EDGES = (1, 2, 3, 4, 5, 6, 7, 8, 9, 15, 16, 17, 24, 31, 32, 33, 48, 63, 64, 65)
INT8 = ("narrow", "full", "bell")
CLAMPS = (None, (0.0, np.inf), (0.0, 6.0), (-1.0, 0.5), (-np.inf, 0.25))


class Case(Sketch):
    """A block in the making, and an array for each of its parameters."""

    def __init__(self, seed, bits=(8,)):
        super().__init__(np.random.default_rng(seed), codes=True, bits=bits)
        self.arrays = []

    def graph(self, results):
        graph = Graph.of(Block(self.params, self.nodes, results))
        ops.verify(graph)
        return graph

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def between(self, low, high, count=None):
        """An integer, or a tuple of them, with both ends included."""
        drawn = self.rng.integers(low, high + 1, count)
        return int(drawn) if count is None else tuple(drawn.tolist())

    def chance(self, probability=0.5):
        return bool(self.rng.random() < probability)

    def edge(self):
        return self.pick(*EDGES)

    def shape(self, rank=None):
        """Short axes, but for one."""
        sizes = list(self.between(1, 4, self.between(1, 4) if rank is None else rank))
        sizes[self.rng.integers(len(sizes))] = self.edge()
        return tuple(sizes)

    def axes(self, rank):
        return tuple(self.rng.permutation(rank).tolist())

    def q(self):
        zero_point = self.pick(0, 255, 128, *self.between(0, 255, 5))
        return self.refined(QuantParams(self.rng.uniform(0.01, 0.04), zero_point))

    def any_q(self):
        """Codes or floats."""
        return self.q() if self.chance() else None

    def given(self, array, quant=None):
        self.arrays.append(np.asarray(array))
        return self.input(*self.arrays[-1].shape, dtype=self.arrays[-1].dtype.name, quant=quant)

    def elements(self, shape, kind):
        """A kind is a dtype, or `eighths`: floats whose sums are exact in any order."""
        if kind == "float32":
            return np.asarray(self.rng.normal(size=shape), np.float32)
        if kind == "eighths":
            return np.asarray(self.rng.integers(-16, 17, shape) / 8, np.float32)
        low, high = {"bool": (0, 2), "uint8": (0, 256), "uint16": (0, 65536)}.get(kind, (-9, 10))
        return np.asarray(self.rng.integers(low, high, shape), kind)

    def tensor(self, shape, quant=None, kind="float32"):
        """An operand that may be a sliced, flipped, broadcast and permuted view of an input."""
        kind, rank = quant.type.dtype if quant else kind, len(shape)
        if not rank or not all(shape) or self.chance(0.2):
            return self.given(self.elements(shape, kind), quant)
        channels_last = (0, *range(2, rank), 1)[:rank]
        order = self.pick(tuple(range(rank)), channels_last, self.axes(rank))
        stored, views = list(shape), []
        for axis in self.axes(rank)[: self.pick(0, 0, 1, 1, 2)]:
            step, margin = self.pick(0, 1, 1, 1, 2, -1, -3), self.between(0, 3)
            stored[axis] = (shape[axis] - 1) * abs(step) + 1 + (margin if step else 0)
            start = margin if step > 0 else stored[axis] - 1
            views += [{"axis": axis, "start": start, "length": shape[axis], "step": step}]
        x = self.given(self.elements([stored[axis] for axis in order], kind), quant)
        x = self("permute", x, axes=tuple(order.index(axis) for axis in range(rank)))
        for view in views:
            x = self("slice", x, **view) if view["step"] else x
        return self("expand", x, shape=shape)

    def broadcastable(self, shape):
        kept = shape[self.pick(0, 0, self.between(0, len(shape))) :]
        return tuple(1 if self.chance(0.25) else size for size in kept)

    def with_nans(self, array):
        """Inputs may not hold NaN, so this divides zero by zero."""
        holes = np.isnan(array)
        parts = np.where(holes, np.float32(0), array), (~holes).astype(np.float32)
        return self("div", *map(self.given, parts))

    def int8(self, codes):
        size = 50 * np.sqrt(codes[0].size)
        scales = (self.rng.uniform(0.5, 1.5, len(codes)) / size).astype(np.float32)
        return constant(codes.astype(np.int8), ChannelQuantParams(scales))

    def weights(self, shape, kind):
        """Of int8, `narrow` is within the pair limit, `full` mostly not, and `bell` like trained
        weights. Other kinds are floats."""
        if kind == "bell":
            return self.int8(np.clip(self.rng.normal(0, 16, shape), -64, 64))
        if kind in INT8:
            limit = 64 if kind == "narrow" else 128
            return self.int8(self.rng.integers(-limit, limit, shape))
        return constant(self.elements(shape, kind) / np.float32(8))

    def maybe_floats(self, *shape):
        return self.floats(*shape) if self.chance() else None

    def activation_attrs(self):
        name = self.pick(*ops.FUNCTIONS) if self.chance(0.3) else None
        return {"activation": name, "parameter": self.pick(1.0, 0.2), "clamp": self.pick(*CLAMPS)}

    def weighted(self, op, x, weight, *rows, **attrs):
        """A convolution or linear layer with a random epilogue."""
        probe = ops.build(op, x, weight, None, None, None, *rows, **attrs)
        probe.detach()
        residual = self.tensor(probe.output.shape, self.any_q()) if self.chance(0.4) else None
        bias, gain = (self.maybe_floats(weight.shape[0]) for _ in range(2))
        attrs = {**self.activation_attrs(), "quant": self.any_q(), **attrs}
        return self(op, x, weight, bias, residual, gain, *rows, **attrs)

    def factors(self, kind, x_shape, weight_shape):
        """An input, and weights of this kind."""
        quant = self.q() if kind in INT8 else None
        return self.tensor(x_shape, quant, kind), self.weights(weight_shape, kind)


def cases(count, seed=0, bits=(8,)):
    """The seed of the one that fails is the last line of the test's captured output."""
    for index in range(count):
        print("case", (seed, index))
        yield Case((seed, index), bits)
