"""The sliding windows of convolutions and pools."""

from collections.abc import Sequence
from typing import NamedTuple

from qfuse.frontends.onnx.builder import Builder
from qfuse.ir import Dim, Shape, Value
from qfuse.ir.sizes import count
from qfuse.ops.registry import at_least, require

# The most spatial axes that the graph's own convolutions and pools have.
NATIVE_AXES = 3
NO_PADDING: list[tuple[Dim, Dim]] = [(0, 0), (0, 0)]


class Window(NamedTuple):
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[tuple[Dim, Dim], ...]

    @classmethod
    def of(
        cls,
        b: Builder,
        sizes: Shape,
        kernel: Sequence[Dim],
        *,
        auto_pad: str = "NOTSET",
        dilations: Sequence[int] = (),
        pads: Sequence[int] = (),
        strides: Sequence[int] = (),
    ) -> "Window":
        rank, ones = len(sizes), (1,) * len(sizes)
        pads = pads if pads and auto_pad != "VALID" else (0,) * 2 * rank
        taps = tuple(b.fixed(size, "kernel size") for size in kernel)
        window = cls(taps, tuple(strides or ones), tuple(dilations or ones), ())
        fits = len(pads) == 2 * rank and all(len(part) == rank for part in window[:3])
        require(fits and min(map(min, window[:3])) > 0, "the window does not fit the input's axes")
        if not auto_pad.startswith("SAME"):
            return window._replace(padding=tuple(zip(pads[:rank], pads[rank:], strict=True)))
        totals = [
            0 if reach == 1 else b.symbols.maximum((size - 1) // step * step + reach - size, 0)
            for size, step, reach in zip(sizes, window.stride, window.reach, strict=True)
        ]
        return window._replace(padding=halved(totals, auto_pad))

    @property
    def reach(self) -> list[int]:
        return [(n - 1) * step + 1 for n, step in zip(self.kernel, self.dilation, strict=True)]

    def outputs(self, sizes: Shape) -> list[Dim]:
        axes = zip(sizes, self.padding, self.reach, self.stride, strict=True)
        return [(size + sum(sides) - reach) // step + 1 for size, sides, reach, step in axes]

    def unfold(self, b: Builder, padded: Value) -> Value:
        """Each window of a tensor that is padded already: [batch, channel, tap, *outputs]."""
        rank = len(self.kernel)
        outputs = self._replace(padding=((0, 0),) * rank).outputs(padded.shape[2:])
        require(all(at_least(size, 1) for size in outputs), "the input is smaller than the window")
        shape = (*self.kernel, *outputs)
        places = [
            b.apply(
                "add",
                b.positions(shape, axis),
                b.positions(shape, rank + axis),
                weights=(self.dilation[axis], self.stride[axis]),
            )
            for axis in range(rank)
        ]
        taps = b.op("index", padded, *places, axis=2)
        return b.reshape(taps, (*padded.shape[:2], count(self.kernel), *outputs))


def halved(totals: Sequence[Dim], auto_pad: str) -> tuple[tuple[Dim, Dim], ...]:
    """Padding for both sides. SAME_UPPER puts the odd one at the end."""
    step = 1 if auto_pad == "SAME_UPPER" else -1
    sides = [(total // 2, total - total // 2)[::step] for total in totals]
    return tuple((before, after) for before, after in sides)
