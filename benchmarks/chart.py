"""The speed ratios as a bar chart in SVG."""

import math
from html import escape
from typing import Any

WIDTH, LEFT, RIGHT, TOP, BAR, GAP = 720, 140, 50, 64, 15, 12
COLOURS = ["#1f6fb2", "#6aaed6", "#e08a3c", "#7a7a7a"]


def svg(results: list[dict[str, Any]]) -> str:
    """A group of bars for each model, and in it a bar for each batch size and thread count."""
    ratios: dict[str, dict[tuple[int, int], float]] = {}
    for result in results:
        if result["speed_ratio"] is not None:
            setting = result["batch"], result["threads"]
            ratios.setdefault(result["title"], {})[setting] = result["speed_ratio"]
    if not ratios:
        raise SystemExit("These results hold no speed ratio.")
    settings = list(dict.fromkeys(setting for bars in ratios.values() for setting in bars))
    colours = {setting: COLOURS[i % len(COLOURS)] for i, setting in enumerate(settings)}
    halves = math.ceil(2 * max(1, *(ratio for bars in ratios.values() for ratio in bars.values())))
    unit = (WIDTH - LEFT - RIGHT) / (halves / 2)

    parts = [_text(LEFT, 22, "The fastest peer's latency over qfuse's", 'font-weight="bold"')]
    for index, (batch, threads) in enumerate(settings):
        x = LEFT + 145 * index
        label = f"batch {batch}, {threads} thread{'s' * (threads > 1)}"
        parts += [_bar(x, 35, 12, colours[batch, threads]), _text(x + 16, 46, label)]
    y = TOP
    for title, bars in ratios.items():
        parts.append(_text(LEFT - 8, y + len(bars) * BAR / 2 + 3, title, 'text-anchor="end"'))
        for setting, ratio in bars.items():
            parts.append(_bar(LEFT, y, ratio * unit, colours[setting]))
            parts.append(_text(LEFT + ratio * unit + 5, y + 11, f"{ratio:.2f}"))
            y += BAR
        y += GAP
    parts.append(f'<path d="M{LEFT + unit:.1f} {TOP - 6}V{y}" stroke="#222" stroke-dasharray="4"/>')
    for half in range(halves + 1):
        parts.append(_text(LEFT + half / 2 * unit, y + 14, f"{half / 2:g}", 'text-anchor="middle"'))
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y + 26}"'
            ' font-family="sans-serif" font-size="12" fill="#222">',
            '<rect width="100%" height="100%" fill="#fff"/>',
            *parts,
            "</svg>\n",
        ]
    )


def _bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width:.1f}" height="{BAR - 2}" fill="{colour}"/>'


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(text)}</text>'
