"""Fourier transforms, whole and short-time. The operator `dft` works along the last axis."""

from typing import Any

from qfuse.frontends.torch.aten.indexing import frame_pieces, frames
from qfuse.frontends.torch.builder import Builder, translates
from qfuse.frontends.torch.complex_numbers import Complex, as_complex, translates_complex
from qfuse.frontends.torch.errors import need
from qfuse.ir import Dim, Value
from qfuse.ir.sizes import call, count


def _resized(b: Builder, x: Value, length: Dim, before: Dim = 0) -> Value:
    """The last axis after `before` zeros, cut or filled up with zeros."""
    axis = x.rank - 1
    after = call("max", length - before - x.shape[axis], 0)
    if (before, after) != (0, 0):
        x = b.op("pad", x, padding=(*[(0, 0)] * axis, (before, after)))
    return b.slice(x, axis, 0, length)


def _forward(b: Builder, x: Value | Complex, bins: Dim) -> Complex:
    both = b.op("dft", *(x if isinstance(x, Complex) else [x]), bins=bins)
    return Complex(*(b.reshape(b.slice(both, 0, i, 1), both.shape[1:]) for i in (0, 1)))


def _backward(b: Builder, z: Complex, bins: Dim) -> Complex:
    """Swapping the parts before and after reverses the transform, but for its scale."""
    y = _forward(b, Complex(z.imag, z.real), bins)
    return Complex(y.imag, y.real)


def _to_real(b: Builder, z: Complex, length: Dim) -> Value:
    """The signal that has this half of a spectrum. Bins that stand for two count twice."""
    bins = length // 2 + 1
    twice = b.op("mul", b.op("arange", length=bins), b.cast(2, "int64"))
    paired = b.cast(b.op("remainder", twice, b.cast(length, "int64")), "bool")
    weights = b.add(paired, 1)
    padded = z.map(lambda part: _resized(b, b.mul(_resized(b, part, bins), weights), length))
    return _backward(b, padded, length).real


def _each(x: Value | Complex, function: Any) -> Any:
    return x.map(function) if isinstance(x, Complex) else function(x)


def _scaled(b: Builder, x: Any, terms: Dim, norm: str) -> Any:
    """Divided by the number of terms if `norm` is "all", and by its root if "ortho"."""
    divisor = b.cast(terms, "float32")
    divisor = b.op("sqrt", divisor) if norm == "ortho" else divisor
    return x if norm == "none" else _each(x, lambda part: b.op("div", part, divisor))


@translates("fft_irfft")
@translates_complex("fft_fft fft_ifft fft_rfft fft_irfft")
def along_one_axis(b: Builder, x: Any, size: Dim | None, dim: int, norm: str | None) -> Any:
    return along_axes(b, x, None if size is None else [size], [dim], norm)


@translates("fft_irfft2 fft_irfftn")
@translates_complex("fft_fft2 fft_ifft2 fft_rfft2 fft_irfft2")
@translates_complex("fft_fftn fft_ifftn fft_rfftn fft_irfftn")
def along_axes(b: Builder, x: Any, sizes: Any, dims: Any, norm: str | None) -> Any:
    inverse, halved, rank = b.name.startswith("fft_i"), "rfft" in b.name, len(b.shape)
    x = _each(x, lambda part: b.cast(part, "float32"))
    axes = [d % rank for d in (dims or range(-len(sizes or b.shape), 0))]
    need(axes and dims != [], "it transforms no axis")
    lengths = {axis: b.shape[axis] for axis in axes}
    if halved and not inverse:
        lengths[axes[-1]] = sizes[-1] if sizes and sizes[-1] != -1 else x.shape[axes[-1]]
    for axis in axes if inverse else reversed(axes):
        x = _each(x, lambda part, axis=axis: b.swap(part, axis, -1))
        if inverse and halved and axis == axes[-1]:
            x = _to_real(b, as_complex(b, x), lengths[axis])
        else:
            x = _each(x, lambda part, axis=axis: _resized(b, part, lengths[axis]))
            bins = b.shape[axis]
            x = _backward(b, as_complex(b, x), bins) if inverse else _forward(b, x, bins)
        x = _each(x, lambda part, axis=axis: b.swap(part, axis, -1))
    divides = "all" if inverse != (norm == "forward") else "none"
    return _scaled(b, x, count(lengths.values()), "ortho" if norm == "ortho" else divides)


def _window(b: Builder, window: Any, length: Dim | None, size: Dim) -> Value:
    """The window in the middle of a frame."""
    need(not isinstance(window, Complex), "its window is complex")
    window = window or b.expand(b.cast(1, "float32"), (length or size,))
    return _resized(b, window, size, (size - window.shape[0]) // 2)


@translates("stft")
@translates_complex("stft")
def stft(b: Builder, x: Any, size: Dim, hop: Any, length: Any, window: Any, *options: Any) -> Any:
    if isinstance(options[1], str):
        center, mode, *rest = options
        options = tuple(rest)
        need(not isinstance(x, Complex), "it pads a complex signal")
        padding = (*[(0, 0)] * (x.rank - 1), (size // 2, size // 2))
        x = b.op("pad", x, padding=padding, mode=mode) if center else x
    normalized, _, _, *aligned = options
    need(not any(aligned), "it aligns frames to the window")
    is_pair = not b.traced.is_complex()
    *_, bins, windows = b.shape[:-1] if is_pair else b.shape
    taper = _window(b, window, length, size)
    x = _each(x, lambda p: b.mul(frames(b, p, p.rank - 1, windows, size, hop or size // 4), taper))
    z = _scaled(b, _forward(b, x, bins), size, "ortho" if normalized else "none")
    z = z.map(lambda part: b.swap(part, -1, -2))
    return z.interleaved(b) if is_pair else z


def _overlap_add(b: Builder, x: Value, hop: Dim) -> Value:
    *batch, windows, size = x.shape
    pieces, unit = frame_pieces(b, windows, size, hop)
    length = (windows - 1) * hop + size
    silence = b.expand(b.cast(0, "float32"), (*batch, length // unit, unit))
    x = b.reshape(x, (*batch, *pieces.shape, unit))
    y = b.op("scatter", silence, x, pieces, axis=len(batch), reduce="add")
    return b.reshape(y, (*batch, length))


@translates_complex("istft")
def istft(b: Builder, z: Any, size: Dim, hop: Any, length: Any, window: Any, *options: Any) -> Any:
    center, normalized, _, _, complex_result = options
    need(isinstance(z, Complex) and not complex_result, "its signal is complex")
    taper, hop = _window(b, window, length, size), hop or size // 4
    x = _to_real(b, z.map(lambda part: b.swap(part, -1, -2)), size)
    x = b.mul(x, _scaled(b, taper, size, "ortho" if normalized else "all"))
    envelope = b.expand(b.mul(taper, taper), x.shape[-2:])
    y = b.op("div", _overlap_add(b, x, hop), _overlap_add(b, envelope, hop))
    start = size // 2 if center else 0
    return _resized(b, b.slice(y, y.rank - 1, start, y.shape[-1] - start), b.shape[-1])
