"""The discrete Fourier transform. A complex tensor is two real ones."""

import numpy as np

from qfuse.ir import Array, Axes, Kind, Node, Shape
from qfuse.ops.attributes import DIM
from qfuse.ops.registry import Attrs, Scales, at_least, operator, require, require_shape


def _dft_shape(attrs: Attrs, x: Shape, imaginary: Shape | None) -> Shape:
    bins = attrs["bins"]
    require(x and at_least(bins, 1) and at_least(x[-1], bins), "it has more bins than samples")
    require_shape(imaginary, x, "the imaginary part")
    return (2, *x[:-1], bins)


@operator(
    "dft",
    "x imaginary?",
    _dft_shape,
    attrs={"bins": DIM},
    kind=Kind.OTHER,
    axes=Axes.OTHER,
    scales=Scales.NONE,
    exact=False,
    why_float="a Fourier transform runs in float: quiet frequencies would drown in rounding",
)
def dft(node: Node, attrs: Attrs, x: Array, imaginary: Array | None) -> Array:
    """The first `bins` of the last axis's Fourier transform: real parts, then imaginary ones."""
    signal = x.astype(np.complex128)
    signal.imag = 0 if imaginary is None else imaginary
    spectrum = np.fft.fft(signal)[..., : attrs["bins"]]
    return np.stack([spectrum.real, spectrum.imag]).astype(np.float32)
