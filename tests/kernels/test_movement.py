"""Views, joins, padding and indexing; empty tensors; and whole graphs."""

import math

import numpy as np
import pytest
from support import specimens
from support.random_cases import Case, cases

from qfuse.ir import QuantParams, constant


def any_tensor(c, shape):
    kind = c.pick("codes", "float32", "bool", "int32", "int64")
    return c.tensor(shape, c.q() if kind == "codes" else None, kind)


def regrouped(c, count):
    """Another shape with as many elements."""
    sizes = []
    for _ in range(c.between(0, 3)):
        sizes.append(c.pick(*[n for n in range(1, 9) if count % n == 0]))
        count //= sizes[-1]
    return tuple(c.rng.permutation([*sizes, count]).tolist())


def test_chains_of_views(check):
    for c in cases(40):
        results = [any_tensor(c, c.shape(c.between(1, 5)))]
        for _ in range(2):
            x = c("reshape", results[-1], shape=regrouped(c, math.prod(results[-1].shape)))
            results.append(c("permute", x, axes=c.axes(x.rank)))
        check(c, *results[1:])


@pytest.mark.parametrize("dtype", ["uint8", "float32", "int64"])
def test_transposes(check, dtype):
    c = Case(1)
    shapes = [(2, rows, n) for rows in (3, 8, 16, 33, 70) for n in (3, 16, 49, 130)]
    inputs = [c.given(c.elements(shape, dtype)) for shape in shapes]
    check(c, *[c("permute", x, axes=(0, 2, 1)) for x in inputs], kernel="copy")


def test_cat(check):
    for c in cases(25):
        shape, shared = c.shape(), c.any_q()
        axis, kind = c.axes(len(shape))[0], c.pick("float32", "float32", "int64")
        quants = [c.pick(shared, c.any_q()) if kind == "float32" else None for _ in range(4)]
        shapes = [(*shape[:axis], c.pick(0, 1, 3, c.edge()), *shape[axis + 1 :]) for _ in range(3)]
        parts = [c.tensor(*part, kind) for part in zip(shapes, quants, strict=False)]
        check(c, c("cat", *parts, axis=axis, quant=quants[-1]))


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_pad(check, mode):
    for c in cases(10):
        x = any_tensor(c, c.shape())
        padding = tuple(c.between(0, min(size - (mode == "reflect"), 3), 2) for size in x.shape)
        check(c, c("pad", x, padding=padding, mode=mode, value=c.pick(0, 1)))


def test_index(check):
    for c in cases(25):
        x, shape = any_tensor(c, c.shape()), c.between(1, 4, c.between(0, 2))
        axis = c.between(0, x.rank - 1)
        sizes = x.shape[axis : axis + c.between(1, 2)]
        indices = [np.asarray(c.rng.integers(-n, n, c.broadcastable(shape))) for n in sizes]
        check(c, c("index", x, *[c.pick(c.given, constant)(i) for i in indices], axis=axis))


@pytest.mark.parametrize("kind", ["full", "float32"])
def test_embedding(check, kind):
    for c in cases(10):
        ids = c.given(c.rng.integers(0, 11, c.between(1, 5, c.between(0, 2))))
        check(
            c, c("embedding", c.weights((11, c.pick(c.edge(), 300)), kind), ids), kernel="embedding"
        )


@pytest.mark.parametrize("bad", [5, -6, 2**32, 2**63 - 1, -(2**63)])
def test_an_index_out_of_range_is_an_error(check, bad):
    for at in (0, -1):
        c, indices = Case(2), np.zeros(3000, np.int64)
        indices[at] = bad
        check.refuses(c, c("index", c.tensor((2, 5, 3)), c.given(indices), axis=1), "out of range")


@pytest.mark.parametrize("bad", [5, -1, 2**32, -(2**63)])
def test_an_unknown_token_is_an_error(check, bad):
    c = Case(3)
    y = c("embedding", c.weights((5, 8), "full"), c.given(np.array([[0, 4], [bad, 1]])))
    check.refuses(c, c("tanh", y), "out of range")


def test_empty_tensors(check):
    c = Case(4)
    none, hollow = c.tensor((0, 4, 5, 5), c.q()), c.tensor((3, 0))
    window = {"stride": (1, 1), "dilation": (1, 1), "padding": ((0, 0), (0, 0))}
    no_keys = c.tensor((1, 2, 0, 4))
    check(
        c,
        c("conv", none, c.weights((6, 4, 3, 3), "full"), **window),
        c("linear", none, c.weights((6, 5), "full")),
        c("adaptive_avg_pool", none, size=(1, 1)),
        c("add", hollow, c.tensor((3, 1))),
        c("softmax", hollow, axis=1),
        c("sum", hollow, axes=(1,)),
        c("matmul", hollow, c.tensor((0, 2))),
        c("attention", c.tensor((1, 2, 3, 4)), no_keys, no_keys, scale=1.0),
        c("pad", hollow, padding=((0, 0), (1, 1)), value=2.0),
        c("cat", hollow, c.tensor((3, 2)), axis=1),
        c("slice", c.tensor((3, 2)), axis=0, start=3, length=0),
        c("embedding", c.weights((5, 8), "full"), c.tensor((0,), kind="int64")),
        *c("quantize_rows", hollow),
    )


def any_layer(c, maps, quant):
    """A layer that keeps the size of the map, on some of those so far."""
    x, axes = c.pick(*maps[-3:]), maps[0].rank - 2
    channels, ones, kernel = x.shape[1], (1,) * axes, c.pick(1, 3)
    window = {"stride": ones, "dilation": ones, "padding": ((kernel // 2,) * 2,) * axes}
    match c.pick("conv", "conv", "depthwise", "cat", "cat", "add", "pool", "flip"):
        case "conv":
            weight = c.weights((c.pick(3, 16, 20, 32), channels, *[kernel] * axes), "bell")
            like = [m for m in maps if m.shape[1] == weight.shape[0]]
            return c("conv", x, weight, None, c.pick(None, *like), quant=quant, **window)
        case "depthwise":
            weight = c.weights((channels, 1, *[kernel] * axes), "full")
            return c("conv", x, weight, groups=channels, quant=quant, **window)
        case "cat":
            parts = [c.pick(*maps[-4:]) for _ in range(c.between(1, 3))]
            return c("cat", *parts, axis=1, quant=quant)
        case "add":
            return c("add", x, c.pick(*[m for m in maps if m.shape == x.shape]), quant=quant)
        case "pool":
            return c("max_pool", x, kernel=(3,) * axes, stride=ones, padding=ones, dilation=ones)
    axis = c.between(1, x.rank - 1)
    return c("slice", x, axis=axis, start=x.shape[axis] - 1, length=x.shape[axis], step=-1)


def test_branching_networks(check):
    """Layers write into concatenations, read from them, and share the arena."""
    for c in cases(30):
        shared = QuantParams(0.03, 128)
        maps = [c.tensor((c.between(1, 2), 16, *c.between(1, 6, c.pick(1, 2, 2))), shared)]
        for _ in range(9):
            maps.append(any_layer(c, maps, c.pick(shared, shared, shared, c.q())))
        check(c, *[m for m in maps[1:] if not m.users or c.chance(0.15)])


@pytest.mark.parametrize("name", specimens.SPECIMENS)
def test_whole_graphs(check, name):
    graph = specimens.build(name)
    # After a float sum, a code may round the other way.
    tolerance = {"encoder_int8": 0.02}.get(name, 0 if name.endswith("int8") else 1e-5)
    shortest = 3 if name.startswith("recurrent") else 1  # Its integers are lengths of up to 3.
    for sizes in ({}, {"n": 1, "h": 4, "w": 18, "t": shortest}, {"n": 3, "h": 17, "w": 5, "t": 12}):
        check.graph(graph, specimens.example(graph, **sizes), tolerance=tolerance)


@pytest.mark.parametrize("shape", [(2, 67, 8), (3, 17, 21), (1, 1030, 16), (2, 19, 150), (5, 4, 4)])
def test_words_are_transposed_in_squares(check, shape):
    c = Case(0)
    x = c.given(np.arange(np.prod(shape), dtype=np.int32).reshape(shape))
    check(c, c("permute", x, axes=(0, 2, 1)), kernel="copy")
