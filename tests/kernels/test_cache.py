"""The kernels of a step of generation give the bits of the operators that they replace."""

import numpy as np
import pytest
from support.random_cases import Case, cases

from qfuse import QfuseError
from qfuse.ir import Block, Graph, Value
from qfuse.runtime import isas
from qfuse.runtime.executor import Executor


def assert_replaces(check, c, fused, plain, kernel):
    both = c.graph([*fused, *plain])
    graphs = both.copy(), both.copy()
    for graph, part in zip(graphs, (slice(len(fused)), slice(len(fused), None)), strict=True):
        graph.body.results = graph.body.results[part]
        graph.body.prune()
    check.gives(Graph.of(graphs[0].body), c.arrays, Executor(graphs[1]).run(c.arrays), kernel)


def turned(c, x, cosines, sines):
    size = cosines.shape[-1]
    lower, upper = (c("slice", x, axis=3, start=at, length=size // 2) for at in (0, size // 2))
    partners = c("cat", c("mul", upper, c.given(np.float32(-1))), lower, axis=3)
    y = c("add", c("mul", c("cat", lower, upper, axis=3), cosines), c("mul", partners, sines))
    if size == x.shape[3]:
        return y
    return c("cat", y, c("slice", x, axis=3, start=size, length=x.shape[3] - size), axis=3)


def repeated(c, x, times):
    batch, heads, *rest = x.shape
    copies = c("reshape", x, shape=(batch, heads, 1, *rest))
    copies = c("expand", copies, shape=(batch, heads, times, *rest))
    return c("reshape", copies, shape=(batch, heads * times, *rest))


def attentions(c, query, key, value, queries, mask=None, angles=(), **attrs):
    """With a cache and without, for the last `queries`."""
    heads, keys, group = *key.shape[1:3], query.shape[1] // key.shape[1]

    def last(x):
        return x and c("slice", x, axis=2, start=keys - queries, length=queries)

    cache = c("cache", key, value, None, *angles, length=keys, compact=attrs.get("compact", False))
    sizes = {"heads": heads, "keys": keys, "value_size": value.shape[3]}
    cached = c(
        "cached_attention", last(query), cache, *map(last, (mask, *angles)), **sizes, **attrs
    )
    if angles:
        query, key = (turned(c, x, *angles) for x in (query, key))
    whole = c("attention", query, *(repeated(c, x, group) for x in (key, value)), mask, **attrs)
    return [cached], [last(whole)]


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize("causal", [False, True])
def test_cached_attention(check, causal, compact):
    for c in cases(16, seed=causal + 2 * compact):
        (batch, heads), group = c.between(1, 2, 2), c.pick(1, 1, 3, 7)
        keys, size, value_size = c.edge() + c.pick(0, 64, 128), c.edge() + 1, c.edge()
        turns = c.pick(0, size // 2 * 2, c.between(1, size // 2) * 2)
        angles = [c.tensor((1, 1, keys, turns)) for _ in range(2 if turns else 0)]
        query, key = (
            c.tensor((batch, n, keys, size), None if turns else c.any_q())
            for n in (heads * group, heads)
        )
        value = c.tensor((batch, heads, keys, value_size), c.any_q())
        mask = c.tensor((batch, c.pick(1, heads * group), keys, keys)) if c.chance() else None
        attrs = {"scale": 0.3 / size, "causal": causal, "compact": compact, "quant": c.any_q()}
        pair = attentions(
            c, query, key, value, min(c.pick(1, c.edge()), keys), mask, angles, **attrs
        )
        assert_replaces(check, c, *pair, "cached_attention")


def test_a_compact_cache_rounds_as_numpy_does(check):
    """One key has all the weight, so its value comes back: each float16, and what lies between."""
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = halves + np.diff(halves, append=np.float32(65536)) / 2
    values = np.stack([halves, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    values[0, 1], values[1:, -1] = 1e-40, values[2, -1]
    values = np.stack([values, -values]).reshape(1, 8, 1, -1)
    expected = values.astype(np.float16).astype(np.float32) + 0
    for form, kernel in enumerate(["cached_attention", "attention"]):
        c = Case(0)
        query, key = (c.tensor((1, 8, 1, 2)) for _ in "qk")
        results = attentions(c, query, key, c.given(values), 1, scale=1.0, compact=True)[form]
        graph = c.graph(results)
        graph.body.prune()
        check.gives(graph, c.arrays, [expected], kernel)


@pytest.mark.parametrize("isa", isas())
@pytest.mark.parametrize("form", [0, 1])
@pytest.mark.parametrize("operand", [1, 2])
def test_what_float16_cannot_hold_is_an_error(isa, form, operand):
    c, arrays = Case(0), np.ones((3, 1, 2, 70, 35), np.float32)
    arrays[operand, 0, 1, 66, 34] = -65520
    operands = [Value("float32", array.shape) for array in arrays]
    results = attentions(c, *operands, 70, scale=1.0, compact=True)[form]
    graph = Graph.of(Block(operands, c.nodes, results))
    graph.body.prune()
    with pytest.raises(QfuseError, match="overflow its cache"):
        Executor(graph, isa=isa).run(list(arrays))


@pytest.mark.parametrize("hidden", [-np.inf, np.finfo(np.float32).min])
def test_keys_outside_a_window_are_skipped(check, hidden):
    c, distance = Case(3), np.subtract.outer(np.arange(150), np.arange(150))
    mask = np.where((distance >= 0) & (distance < 37), 0, hidden).astype(np.float32)
    mask[140] = hidden
    operands = [c.tensor((1, heads, 150, 16)) for heads in (2, 1, 1)]
    pair = attentions(c, *operands, 120, c.given(mask[None, None]), scale=4.0)
    assert_replaces(check, c, *pair, "cached_attention")


def test_gated_rows(check):
    for c in cases(14):
        block = c.pick(1, 1, 16, 32, 64)
        shape = c.between(1, 5), c.edge() if block == 1 else block * c.between(1, 3)
        factors, terms = [c.tensor(shape) for _ in "xy"], [c.maybe_floats(shape[1]) for _ in "xy"]
        plain = c("quantize_rows", c("mul", *factors), *terms, rotation=block)
        assert_replaces(check, c, c("gated_rows", *factors, *terms, rotation=block), plain, "rows")
