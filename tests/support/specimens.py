"""Small hand-built graphs that between them use every operator, in float and on codes.

They need no PyTorch. The file tests, the C export's tests and the fuzzer's seeds share them.
"""

import functools
import zlib

import numpy as np

from qfuse import ops
from qfuse.ir import (
    Block,
    ChannelQuantParams,
    Graph,
    GroupQuantParams,
    Node,
    QuantParams,
    Source,
    Value,
    constant,
    symbol,
)

N, H, W, T = map(symbol, "nhwt")
RELU = (0.0, float("inf"))
SPECIMENS = {}


class Sketch:
    """Builds a block. With `codes`, operators that are given `quant=s.q()` produce codes.

    Each tensor of codes has one of `bits`.
    """

    def __init__(self, rng, codes, bits=(8,)):
        self.bits = bits
        self.rng, self.codes, self.params, self.nodes = rng, codes, [], []

    def input(self, *shape, dtype="float32", quant=None):
        self.params.append(Value(dtype, shape, quant, f"x{len(self.params)}"))
        return self.params[-1]

    def activation(self, *shape):
        x = self.input(*shape)
        return self("quantize", x, quant=self.q()) if self.codes else x

    def q(self):
        if not self.codes:
            return None
        return self.refined(QuantParams(self.rng.uniform(0.02, 0.04), self.rng.integers(100, 156)))

    def refined(self, quant):
        """The same range in one of `bits`."""
        if self.bits == (8,) or self.rng.choice(self.bits) == 8:
            return quant
        inside = 0 < quant.zero_point < 255
        zero_point = 257 * quant.zero_point + inside * self.rng.integers(-128, 129)
        return QuantParams(quant.scale / 257, zero_point, 16)

    def narrow(self, x):
        """For the operators that take no 16-bit codes."""
        if x.dtype != "uint16":
            return x
        quant = QuantParams(x.quant.scale * 257, x.quant.zero_point // 257)
        return self("requantize", x, quant=quant)

    def floats(self, *shape):
        return constant(self.rng.uniform(0.25, 1, shape).astype(np.float32))

    def weight(self, *shape):
        codes = self.rng.integers(-127, 128, shape).astype(np.int8)
        size = 100 * np.sqrt(np.prod(shape[1:]))
        scales = (self.rng.uniform(0.5, 1.5, shape[0]) / size).astype(np.float32)
        if self.codes:
            return constant(codes, ChannelQuantParams(scales))
        return constant(codes * scales.reshape(-1, *[1] * (len(shape) - 1)))

    def four_bits(self, rows, columns, limit=64):
        """Random positions in random codebooks, by default within the pair limit."""
        group, count = map(int, (self.rng.choice([32, 32, 64, 160]), self.rng.choice([1, 7, 256])))
        codebooks = self.rng.integers(-limit, limit, (count, 16), np.int8)
        selectors = self.rng.integers(0, count, (rows, -(-columns // group)), np.uint8)
        positions = self.rng.integers(0, 16, (rows, columns))
        codes = codebooks[selectors[:, np.arange(columns) // group], positions]
        scales = self.rng.uniform(0.5, 1.5, rows) / (0.7 * limit * np.sqrt(columns))
        return constant(codes, GroupQuantParams(np.float32(scales), codebooks, selectors, group))

    def __call__(self, op, *inputs, **attrs):
        sources = [Source(op, f"layer{len(self.nodes)}")]
        return self.add(ops.build(op, *inputs, sources=sources, **attrs))

    def add(self, node):
        self.nodes.append(node)
        return node.output if len(node.outputs) == 1 else node.outputs

    def conv(self, x, channels, kernel, stride=1, dilation=1, groups=1, residual=None, **attrs):
        axes, pad = x.rank - 2, kernel // 2 * dilation
        weight = self.weight(channels, x.shape[1] // groups, *[kernel] * axes)
        window = {"stride": (stride,) * axes, "dilation": (dilation,) * axes, "groups": groups}
        attrs = {"quant": self.q(), "padding": ((pad, pad),) * axes, **window, **attrs}
        return self("conv", x, weight, self.floats(channels), residual, **attrs)

    def block(self, results):
        real = [self("dequantize", v) if v.quant else v for v in results]
        return Block(self.params, self.nodes, real)


def specimen(*kinds):
    def register(draw):
        for kind in kinds:
            SPECIMENS[f"{draw.__name__}_{kind}"] = draw, kind == "int8"

    return register


def build(name, bits=(8,)):
    draw, codes = SPECIMENS[name]
    sketch = Sketch(np.random.default_rng(zlib.crc32(name.encode())), codes, bits)
    return Graph.of(sketch.block(draw(sketch)))


def wide_builds():
    """Each specimen on codes, by name: wholly in 16 bits, and in a mixture of 8 and 16."""
    names = [name for name, (_, codes) in SPECIMENS.items() if codes]
    kinds = {"16": (16,), "mixed": (8, 16)}
    return {f"{n}_{k}": functools.partial(build, n, kinds[k]) for n in names for k in kinds}


def example(graph, seed=0, **sizes):
    """Inputs that fit a specimen: floats around zero, and small positive integers."""
    from qfuse.ir.sizes import resolve

    rng, sizes = np.random.default_rng(seed), {"n": 2, "h": 9, "w": 7, "t": 5, **sizes}
    shapes = [(resolve(p.shape, sizes), p.dtype) for p in graph.body.params]
    return [
        np.asarray(
            rng.normal(size=shape) if dtype == "float32" else rng.integers(1, 4, shape), dtype
        )
        for shape, dtype in shapes
    ]


@specimen("int8", "float")
def residual(s):
    x = s.conv(s.activation(N, 3, H, W), 16, 3, clamp=RELU)
    x = s("max_pool", x, kernel=(3, 3), stride=(2, 2), padding=(1, 1), dilation=(1, 1))
    x = s.conv(s.conv(x, 16, 3, clamp=RELU), 16, 3, residual=x, clamp=RELU)
    x = s("adaptive_avg_pool", s.conv(x, 10, 1, stride=2), size=(1, 1), quant=s.q())
    return [s("linear", s("reshape", x, shape=(N, 10)), s.weight(5, 10), s.floats(5))]


@specimen("int8", "float")
def mobile(s):
    x = s.conv(s.activation(N, 4, H, W), 12, 1, activation="hardswish")
    x = s.conv(s.conv(x, 12, 3, groups=12, clamp=(0.0, 6.0)), 12, 5, 2, groups=12)
    gate = s.conv(s("mean", x, axes=(2, 3), keepdim=True, quant=s.q()), 12, 1, activation="sigmoid")
    x = s("mul", x, gate, quant=s.q())
    return [s.conv(x, 6, 3, dilation=2, groups=3, quant=None)]


@specimen("int8", "float")
def decoder(s):
    x = s.activation(N, 4, H, W)
    window = {"stride": (2, 2), "padding": ((1, 1),) * 2, "dilation": (1, 1)}
    up = s("conv_transpose", x, s.weight(3, 4, 3, 3), output_padding=(1, 1), quant=s.q(), **window)
    near = s("resize_nearest", x, size=(H * 2, W * 2), factors=(2.0, 2.0))
    linear = s("resize_linear", x, size=(H * 2, W * 2), quant=s.q())
    x = s("cat", up, near, linear, axis=1, quant=s.q())
    x = s("batch_norm", x, s.floats(11), s.floats(11), clamp=RELU, quant=s.q())
    x = s("avg_pool", x, kernel=(3, 3), stride=(2, 2), padding=(1, 1), ceil_mode=True, quant=s.q())
    return [x, s("adaptive_max_pool", x, size=(2, 3))]


@specimen("int8", "float")
def sequence(s):
    x = s.conv(s.activation(N, 3, W), 5, 3)
    modes = ("constant", "reflect", "replicate", "circular")
    padded = [s("pad", x, padding=((0, 0), (0, 0), (2, 1)), mode=mode) for mode in modes]
    x = s("add", padded[0], padded[1], weights=(1, -0.5), clamp=RELU, quant=s.q())
    x = s("slice", x, axis=2, start=W, length=W, step=-1)
    picked = s("index", padded[2], constant(np.array([2, -1, 0])), axis=1)
    x = s.narrow(x)
    x = s("matmul", x, s("permute", x, axes=(0, 2, 1)), factor=0.25, quant=s.q())
    wide = s("expand", s("amax", x, axes=(2,), keepdim=True), shape=(N, 5, 3))
    return [wide, picked, s("amin", padded[3], axes=(1,)), s("sum", x, axes=(0, 2), quant=s.q())]


@specimen("int8", "float")
def encoder(s):
    ids, mask = s.input(N, T, dtype="int64"), s.input(N, T)
    places = s("embedding", s.weight(12, 16), s("arange", length=T))
    x = s("add", s("embedding", s.weight(9, 16), ids), places)
    if s.codes:
        x, codes, *rows = s("layer_norm_rows", x, s.floats(16), s.floats(16), s.floats(16))
    else:
        x = codes = s("layer_norm", x, s.floats(16), s.floats(16))
        rows = []
    merged = s("linear", codes, s.weight(48, 16), s.floats(48), None, None, *rows)
    parts = [s("slice", merged, axis=2, start=16 * i, length=16) for i in range(3)]
    heads = [s("permute", s("reshape", p, shape=(N, T, 2, 8)), axes=(0, 2, 1, 3)) for p in parts]
    y = s("attention", *heads, s("reshape", mask, shape=(N, 1, 1, T)), scale=0.35)
    y = s("reshape", s("permute", y, axes=(0, 2, 1, 3)), shape=(N, T, 16))
    results = [s("attention", *heads, scale=0.5, causal=True, compact=bool(s.codes))]
    if s.codes:
        y, *rows = s("quantize_rows", y, s.floats(16), s.floats(16), rotation=16)
        results.append(s("dequantize_rows", y, *rows))
    y = s("linear", y, s.weight(16, 16), None, x, s.floats(16), *rows, activation="gelu")
    y = s("layer_norm", y, rms=True, quant=s.q())
    return [s("softmax", y, axis=2), s("softmax", y, axis=1, log=True), *results]


@specimen("int8", "float")
def pointwise(s):
    x, y = s.activation(N, W), s.activation(W)
    positive = s("clamp", x, clamp=(0.25, 2.0), quant=s.q())
    results = [s(name, positive, parameter=0.5) for name in ops.FUNCTIONS]
    results += [s("div", y, positive), s("maximum", x, y), s("minimum", x, y, quant=s.q())]
    if s.codes:
        entries = s.rng.integers(0, 256, 256)
        codes, quant = s.narrow(s("requantize", x, quant=s.q())), s.q()
        table = constant((entries * (quant.type.max // 255)).astype(quant.type.dtype))
        results.append(s("lookup", codes, table, quant=quant))
        results.append(s("lookup", s.narrow(x), s.floats(256)))
    return [s("cat", *results, axis=1)]


@specimen("float")
def integers(s):
    a, b, x = s.input(N, T, dtype="int64"), s.input(T, dtype="int64"), s.input(N, T)
    either = s("or", s("and", s("lt", a, b), s("ne", a, b)), s("eq", a, b))
    total = s("add", s("cumsum", a, axis=1), s("size", value=T), weights=(1, -2))
    chosen = s("where", s("floor_divide", total, b), s("remainder", total, b), either)
    negative = s("le", x, constant(np.float32(0)))
    return [chosen, negative, s("argmax", x, axes=(1,)), s("cast", chosen, dtype="float32")]


@specimen("int8", "float")
def recurrent(s):
    x, state, lengths = s.input(T, N, 24), s.input(N, 6), s.input(N, dtype="int64")
    gates = [s("slice", x, axis=2, start=0, length=6 * count) for count in (1, 3)]
    narrow, weight = s("slice", state, axis=1, start=1, length=4), s.weight(18, 6)
    return [
        *s("lstm", x, s.weight(24, 4), narrow, state, s.weight(4, 6), lengths, reverse=True),
        *s("gru", gates[1], weight, state, s.floats(6)),
        *s("gru", gates[1], weight, state, s.floats(6), lengths, linear_before_reset=False),
        *s("rnn", gates[0], s.weight(6, 6), state, nonlinearity="relu"),
    ]


@specimen("int8", "float")
def bags(s):
    ids, factors, table = s.input(7, dtype="int64"), s.input(7), s.weight(4, 9)
    offsets = constant(np.array([0, 2, 2, 3, 7]))
    return [
        s("embedding_bag", table, ids, offsets, factors, mode="sum"),
        s("embedding_bag", table, ids, offsets, mode="mean", padding_id=2, last_offset=True),
        s("embedding_bag", table, ids, offsets, mode="max", padding_id=1),
        s("search_sorted", offsets, ids, right=True),
    ]


@specimen("int8")
def four_bits(s):
    """The first table is tied to a layer."""
    ids, table = s.input(N, T, dtype="int64"), s.four_bits(21, 72)
    x, *rows = s("quantize_rows", s("embedding", table, ids))
    logits = s("linear", x, table, s.floats(21), None, None, *rows)
    y = s("linear", s.activation(N, 64), s.four_bits(35, 64), s.floats(35), quant=s.q(), clamp=RELU)
    bags = s.four_bits(5, 40), s.input(7, dtype="int64"), constant(np.array([0, 2, 2]))
    return [logits, s("linear", y, s.four_bits(9, 35)), s("embedding_bag", *bags, mode="sum")]


@specimen("int8", "float")
def experts(s):
    x, y = s.activation(T, 24), s.floats()
    for _ in range(2):
        chosen = s("lt", s.input(T, 1), s.input(T, 1))
        y = s("where", s("linear", x, s.weight(20, 24), s.floats(20)), y, chosen)
    return [y]


@specimen("int8", "float")
def volume(s):
    x = s.conv(s.activation(N, 2, T, H, W), 4, 3, stride=2)
    x = s("prelu", x, s.floats(4, 1, 1, 1), quant=s.q())
    x = s("resize_linear", s.conv(x, 4, 3, groups=4), size=(4, 4, 4), quant=s.q())
    x = s("avg_pool", x, kernel=(2, 2, 2), stride=(2, 2, 2), padding=(0, 0, 0), quant=s.q())
    window = {"stride": (2, 1, 2), "padding": ((0, 0),) * 3, "dilation": (1, 1, 1)}
    operands = s.weight(3, 4, 2, 2, 2), s.floats(3), None, None, s.floats(3)
    fused = {"activation": "leaky_relu", "output_padding": (0, 0, 0)}
    return [s("conv_transpose", x, *operands, **window, **fused)]


def nested(s, operands, draw):
    inner = Sketch(s.rng, s.codes)
    results = draw(inner, *[inner.input(*v.shape, dtype=v.dtype, quant=v.quant) for v in operands])
    return inner.block(results)


@specimen("int8", "float")
def branch(s):
    x = s.conv(s.activation(N, 2, H, W), 4, 3)
    test = s("lt", s("mean", s.params[0], axes=(0, 1, 2, 3)), constant(np.float32(0)))
    blocks = [nested(s, [x], lambda b, x, k=k: [b.conv(x, 3, k)]) for k in (1, 3)]
    return [s("tanh", s.add(Node("if", [test, x], [blocks[0].results[0].like()], {}, blocks)))]


@specimen("int8", "float")
def loop(s):
    def step(b, count, x, last):
        codes = b("quantize", x, quant=b.q()) if b.codes else x
        x = b("linear", codes, b.weight(6, 6), b.floats(6), activation="tanh")
        return [b("add", count, constant(np.int64(1))), x]

    operands = [constant(np.int64(0)), s.input(N, 6), s.input(dtype="int64")]
    test = nested(s, operands, lambda b, count, x, last: [b("lt", count, last)])
    blocks, outputs = [test, nested(s, operands, step)], [v.like() for v in operands[:2]]
    return list(s.add(Node("while", operands, outputs, {"carried": 2}, blocks)))


@specimen("float")
def data_sized(s):
    x, length = s.input(N, 6), s.input(dtype="int64")
    s.add(Node("bind", [length], [], {"symbol": "u"}))
    return [s("slice", x, axis=1, start=0, length=symbol("u"))]


@specimen("float")
def elementary(s):
    x = s.input(N, W)
    above_one = s("add", s("abs", x), s.floats(1), weights=(1, 4))
    small, results = s("div", s("sin", x), above_one), []
    for name in ops.elementary.ELEMENTARY:
        is_binary = len(ops.OPERATORS[name].operands) == 2
        operands = {"acosh": [above_one], "log2": [above_one], "log10": [above_one]}
        results.append(s(name, *([above_one, x] if is_binary else operands.get(name, [small]))))
    return [*results, s("prod", x, axes=(0,)), s("cumprod", x, axis=1)]


@specimen("float")
def detector(s):
    x, scores, corners = s.input(N, 3, H, W), s.input(T), s("abs", s.input(T, 2))
    boxes = s("cat", corners, s("add", corners, s.floats(2), weights=(1, 3)), axis=1)
    boxes = s("index", boxes, s("argsort", scores, axis=0, length=T, descending=True))
    kept = s("nms", boxes, s("le", scores, s.floats(1)), threshold=0.4)
    first = s("nonzero", kept, length=2)
    votes = s("scatter", scores, s.floats(2), first, reduce="add")
    pooled = s("roi_align", x, s("pad", boxes, padding=((0, 0), (1, 0))), size=(2, 2), aligned=True)
    return [kept, first, votes, pooled]


@specimen("float")
def sampled(s):
    x, taps = s.input(N, 3, H, W), constant(np.array([[0, 1], [2, 2], [1, 0]]))
    warped = s("grid_sample", x, s.input(N, 2, T, 2), padding="border")
    return [warped, s("resample", x, taps, s.floats(3, 2), axis=2), s("dft", x, bins=W // 2 + 1)]
