"""Fourier transforms. A complex tensor has its two parts along a last axis."""

from qfuse.frontends.onnx.builder import Builder, Numbers, axis_in, translates
from qfuse.frontends.onnx.operators.indexing import select
from qfuse.frontends.onnx.operators.movement import padded
from qfuse.ir import Dim, Value


def _parts(b: Builder, x: Value) -> list[Value]:
    return [select(b, x, x.rank - 1, at) for at in range(b.fixed(x.shape[-1], "number of parts"))]


def _resized(b: Builder, x: Value, length: Dim) -> Value:
    """The last axis cut, or filled up with zeros."""
    kept = b.symbols.minimum(x.shape[-1], length)
    return padded(
        b, b.slice(x, x.rank - 1, 0, kept), [*[(0, 0)] * (x.rank - 1), (0, length - kept)]
    )


def _spectrum(b: Builder, parts: list[Value], onesided: int) -> list[Value]:
    length = parts[0].shape[-1]
    both = b.op("dft", *parts, bins=length // 2 + 1 if onesided else length)
    return [select(b, both, 0, at) for at in (0, 1)]


def _joined(b: Builder, parts: list[Value]) -> Value:
    return b.cat([b.unsqueeze(part, part.rank) for part in parts], parts[0].rank)


@translates("DFT")
def dft(
    b: Builder,
    x: Value,
    length: Value | None = None,
    axis: Numbers | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Value:
    along = axis_in(
        b.integer((1 if b.opset < 20 else -2) if axis is None else axis, "axis"), x.rank
    )
    own = 2 * (x.shape[along] - 1) if inverse and onesided else x.shape[along]
    size = b.sizes(length)[0] if length else own
    parts = [b.swap(part, along, -1) for part in _parts(b, x)]
    if inverse and onesided:
        # Each bin but the first and the middle one stands for its mirror image too.
        bins = b.apply("mul", b.op("arange", length=size // 2 + 1), 2)
        counts = b.where(b.apply("or", b.apply("eq", bins, 0), b.apply("eq", bins, size)), 1, 2)
        parts = [b.mul(_resized(b, part, size // 2 + 1), counts) for part in parts]
    parts = [_resized(b, part, size) for part in parts]
    if inverse:
        # The inverse is the transform with the two parts swapped, before and after.
        swapped = [*parts, b.full(parts[0].shape, 0)][1::-1]
        parts = [b.apply("div", part, size) for part in _spectrum(b, swapped, 0)[::-1]]
        parts = parts[: 1 if onesided else 2]
    else:
        parts = _spectrum(b, parts, onesided)
    return _joined(b, [b.swap(part, along, -1) for part in parts])


@translates("STFT")
def stft(
    b: Builder,
    signal: Value,
    step: Value,
    window: Value | None = None,
    length: Value | None = None,
    *,
    onesided: int = 1,
) -> Value:
    hop, samples = b.integer(step, "step"), signal.shape[1]
    size = window.shape[0] if window else b.sizes(length)[0] if length else samples
    frames = ((samples - size) // hop + 1, size)
    places = b.apply("add", b.positions(frames, 0), b.positions(frames, 1), weights=(hop, 1))
    parts = [
        b.op("index", x, places, axis=1)
        for x in (_parts(b, signal) if signal.rank > 2 else [signal])
    ]
    return _joined(b, _spectrum(b, [b.mul(x, window) if window else x for x in parts], onesided))
