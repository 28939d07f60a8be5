"""The page's SVG: bars per layer, histograms, and the graph's edges."""

import math
from collections.abc import Callable, Sequence

from qfuse.report.contents import Layer, Range
from qfuse.report.markup import Markup, tag

ROW = 28  # The height of a row of the table, as in page.css.
LANE, WIDEST_GUTTER = 10, 100


def kind(layer: Layer) -> str:
    """The class that gives a layer its colour."""
    return "torch" if layer.engine == "torch" else layer.precision


def bars(
    layers: Sequence[Layer], values: Sequence[float | None], text: Callable[[float], str]
) -> Markup:
    """One bar for each layer that has a value, in execution order, linked to the layer's row."""
    left, top, width, height = 58, 8, 492, 130
    known = [value for value in values if value is not None]
    step = _round_step(max([0, *known]) - min([0, *known]))
    first, last = math.floor(min([0, *known]) / step), math.ceil(max([step, *known]) / step)

    def y(value: float) -> float:
        return top + height * (last - value / step) / (last - first)

    parts = []
    for tick in (step * n for n in range(first, last + 1)):
        parts.append(tag("line", x1=left, x2=left + width, y1=y(tick), y2=y(tick)))
        parts.append(
            tag("text", text(tick) if tick else "0", x=left - 6, y=y(tick) + 4, class_="end")
        )
    pitch = width / max(len(layers), 12)
    for index, (layer, value) in enumerate(zip(layers, values, strict=True)):
        if value is not None:
            size = {"width": f"{pitch * 0.8:.2f}", "height": max(abs(y(value) - y(0)), 1.0)}
            place = {"x": f"{left + (index + 0.1) * pitch:.2f}", "y": y(max(value, 0))}
            bar = tag("rect", tag("title", f"{layer.name}: {text(value)}"), **place, **size)
            parts.append(tag("a", bar, href=f"#step{index + 1}", class_=kind(layer)))
    every = max(round(_round_step(len(layers))), 1)
    for number in range(every, len(layers) + 1, every):
        x = left + (number - 0.5) * pitch
        parts.append(tag("text", str(number), x=x, y=top + height + 15, class_="middle"))
    return tag("svg", parts, viewBox="0 0 560 158", class_="bars")


def _round_step(span: float) -> float:
    """1, 2 or 5 times a power of ten, of which at most five cover the span."""
    if span <= 0:
        return 1
    power = 10.0 ** math.floor(math.log10(span / 5))
    return next(power * factor for factor in (1, 2, 5, 10) if span <= 5 * power * factor)


def histogram(observed: Range) -> Markup:
    """Counts on a logarithmic scale, over the band that the codes cover."""
    width, height = 200, 56
    low, high = min(observed.seen[0], observed.chosen[0]), max(observed.seen[1], observed.chosen[1])

    def x(value: float) -> float:
        return width * (value - low) / (high - low) if high > low else 0.0

    start, stop = map(x, observed.seen)
    counts = observed.counts or [1]
    peak = math.log1p(max(*counts, 1)) * (1 if observed.counts else 8)
    pitch = max(stop - start, 1.0) / len(counts)
    outline = "".join(
        f"V{height - (height - 4) * math.log1p(count) / peak:.0f}h{pitch:.2f}" for count in counts
    )
    left, right = map(x, observed.chosen)
    return tag(
        "svg",
        tag("rect", x=left, y=0, width=right - left, height=height, class_="band"),
        tag("path", d=f"M{start:.1f} {height}{outline}V{height}z", class_="counts"),
        tag("path", d=f"M{left:.1f} 0V{height}M{right:.1f} 0V{height}", class_="limits"),
        viewBox=f"-1 0 {width + 2} {height}",
    )


def edges(layers: Sequence[Layer]) -> Markup:
    """A dot for each row. A value that skips rows runs down a lane of its own on the left."""
    far: dict[int, list[int]] = {}
    for index, layer in enumerate(layers):
        for source in layer.inputs:
            if index - source > 1:
                far.setdefault(source, []).append(index)
    lanes: dict[int, int] = {}
    busy_until: dict[int, int] = {}
    for source in sorted(far):
        lanes[source] = next(n for n in range(1, len(far) + 1) if busy_until.get(n, 0) <= source)
        busy_until[lanes[source]] = far[source][-1]
    gap = min(LANE, WIDEST_GUTTER / max(len(busy_until), 1))
    spine, half = 16 + round(gap * len(busy_until)), ROW // 2
    paths, dots = [], []
    for index, layer in enumerate(layers):
        end = index * ROW + half
        for source in layer.inputs:
            start = source * ROW + half
            if index - source == 1:
                paths.append(f"M{spine} {start}V{end}")
            else:
                lane = f"{spine - 4 - gap * lanes[source]:.1f}"
                leave = f"M{spine} {start}Q{lane} {start} {lane} {start + half}"
                paths.append(f"{leave}V{end - half}Q{lane} {end} {spine} {end}")
        dots.append(tag("circle", cx=spine, cy=end, r=5, class_=kind(layer)))
    return tag(
        "svg", tag("path", d="".join(paths)), dots, width=spine + 10, height=ROW * len(layers)
    )
