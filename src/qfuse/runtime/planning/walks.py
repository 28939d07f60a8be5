"""Describes strided tensors to the kernels that visit them element by element."""

from collections.abc import Sequence

from qfuse import _native
from qfuse.ir import Dim, Shape
from qfuse.ops.registry import require
from qfuse.runtime.planning.steps import Fields
from qfuse.runtime.planning.views import View, magnitude


def walk(output: View, operands: Sequence[View | None]) -> Fields:
    """How to visit an output, in the order of its memory, and up to three operands of its shape."""
    absent = (0,) * len(output.shape)
    strides = [absent if view is None else view.strides for view in (output, *operands)]
    strides += [absent] * (4 - len(strides))
    given = zip(output.shape, zip(*strides, strict=True), strict=True)
    axes: list[tuple[Dim, Shape]] = []  # Sizes and strides, the innermost first.
    for size, steps in sorted(given, key=lambda axis: abs(magnitude(axis[1][0]))):
        if axes and steps == tuple([step * axes[-1][0] for step in axes[-1][1]]):
            axes[-1] = (axes[-1][0] * size, axes[-1][1])
        elif size != 1:
            axes.append((size, steps))
    axes = axes or [(1, (1, 1, 1, 1))]
    require(len(axes) <= _native.CONSTANTS["RANK"], "it has too many axes that do not merge")
    return {
        "rank": len(axes),
        "shape": [size for size, _ in axes],
        "strides": [step for _, steps in axes for step in steps],
    }
