"""The report as one HTML file: no script, and nothing to fetch."""

import os
from collections.abc import Callable, Iterator, Sequence
from importlib import resources

from qfuse.format.atomic import write_atomically
from qfuse.report import drawings
from qfuse.report.comparison import LIMIT_DB
from qfuse.report.contents import Contents, Layer, Range
from qfuse.report.markup import Content, Markup, tag
from qfuse.report.wording import NUMBERS, amount, columns, decibels, duration, summary, trials

_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)
_KINDS = {"int8": "native int8", "float": "native float", "torch": "float in PyTorch"}
_TOP = 3


def save_page(report: Contents, path: str | os.PathLike[str]) -> None:
    write_atomically(path, render(report).encode("utf-8", "backslashreplace"))


def render(report: Contents) -> str:
    sections: dict[str, Content] = {
        "Per layer": _charts(report),
        "Findings": _findings(report),
        "Accuracy trials": _trials(report),
        "Graph": _graph(report.layers),
        "Left in float": _float_parts(report.layers),
        "Ranges": _ranges(report.ranges),
    }
    anchors = {title: title.lower().replace(" ", "-") for title in sections if sections[title]}
    links = [tag("a", title, href=f"#{anchor}") for title, anchor in anchors.items()]
    cards = [
        tag("div", tag("h3", label), tag("strong", value), tag("p", detail), class_="card")
        for label, value, detail in summary(report)
    ]
    body = tag(
        "body",
        tag("header", tag("h1", tag("b", "qfuse"), " report"), tag("nav", links)),
        tag("div", cards, class_="cards"),
        [tag("section", tag("h2", title), sections[title], id=anchors[title]) for title in anchors],
    )
    style = Markup(resources.files("qfuse.report").joinpath("page.css").read_text("utf-8"))
    head = tag("head", _HEAD, tag("title", "qfuse report"), tag("style", style))
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"


def _link(layers: Sequence[Layer], index: int) -> Markup:
    return tag("a", layers[index].name, href=f"#step{index + 1}")


def _chart(
    title: str,
    layers: Sequence[Layer],
    values: Sequence[float | None],
    text: Callable[[float], str],
    *,
    lowest: bool = False,
) -> Markup:
    ranked = sorted((v if lowest else -v, i, v) for i, v in enumerate(values) if v is not None)
    top = [tag("span", _link(layers, i), f" {text(value)}") for _, i, value in ranked[:_TOP]]
    caption = tag("p", "Lowest:" if lowest else "Highest:", top, class_="top")
    return tag("div", tag("h3", title), drawings.bars(layers, values, text), caption, class_="card")


def _charts(report: Contents) -> Content:
    layers = report.layers
    errors = [None if x.snr_db is None or x.snr_db >= LIMIT_DB else x.snr_db for x in layers]
    charts = []
    if any(error is not None for error in errors):
        charts.append(
            _chart("Signal to noise after each step", layers, errors, decibels, lowest=True)
        )
    if any(layer.seconds for layer in layers):
        charts.append(_chart("Time of each step", layers, [x.seconds for x in layers], duration))
    if len(charts) < 2 and report.macs:
        macs = [layer.macs or None for layer in layers]
        charts.append(_chart("Multiply-adds of each step", layers, macs, amount))
    if report.seconds is None:
        hint = [
            "For each layer's error and time, call ",
            tag("code", "report(model=…, data=…)"),
            ".",
        ]
        charts.append(tag("p", hint, class_="card hint"))
    return tag("div", charts, class_="charts")


def _findings(report: Contents) -> Content:
    findings = [
        tag(
            "li",
            tag("span", finding.code, class_="chip float"),
            tag("code", finding.layer),
            f" {finding.message} ",
            tag("span", finding.remedy, class_="quiet"),
        )
        for finding in report.findings
    ]
    remarks = list(report.notes)
    if len(report.errors) > 1:
        errors = [f"{output} {decibels(snr_db)}" for output, snr_db in report.errors.items()]
        remarks.append(f"Signal to noise by output: {', '.join(errors)}.")
    notes = [tag("li", tag("span", "note", class_="chip"), remark) for remark in remarks]
    return tag("ul", findings or tag("li", "Lint finds nothing."), notes, class_="card")


def _trials(report: Contents) -> Content:
    items = [tag("li", sentence) for sentence in trials(report)]
    return tag("ul", items, class_="card") if items else None


def _graph(layers: Sequence[Layer]) -> Content:
    if not layers:
        return None
    table = columns(layers)
    headings = [heading for heading in table if heading not in ("precision", "engine")]
    head = tag(
        "tr", tag("th"), tag("th", "step", class_="number"), [_cell("th", h, h) for h in headings]
    )
    rows = []
    for index, layer in enumerate(layers):
        gutter = (
            None
            if index
            else tag("td", drawings.edges(layers), rowspan=len(layers), class_="edges")
        )
        group = tag("span", [tag("i", op) for op in layer.ops], class_="group")
        cells = [
            _cell("td", h, group if h == "operators" else table[h][index], table[h][index])
            for h in headings
        ]
        number = tag("td", str(index + 1), class_="number quiet")
        rows.append(
            tag("tr", gutter, number, cells, id=f"step{index + 1}", class_=drawings.kind(layer))
        )
    legend = [tag("span", text, class_=f"chip {kind}") for kind, text in _KINDS.items()]
    return [
        tag(
            "p", legend, "Each row is one kernel call; joined operators are fused.", class_="quiet"
        ),
        tag("div", tag("table", tag("thead", head), tag("tbody", rows)), class_="card graph"),
    ]


def _cell(name: str, heading: str, content: Content, whole: str = "") -> Markup:
    """A long text is cut short, and shows in full under the pointer."""
    style = "number" if heading in NUMBERS else "reason" if heading == "why not int8" else None
    return tag(name, content, class_=style, title=whole if len(whole) > 16 else None)


def _float_parts(layers: Sequence[Layer]) -> Content:
    by_reason: dict[str, list[int]] = {}
    for index, layer in enumerate(layers):
        if layer.reason:
            by_reason.setdefault(layer.reason, []).append(index)
    items = [
        tag(
            "details",
            tag("summary", tag("span", f"{len(found)}×", class_="chip"), reason),
            tag("p", [_link(layers, index) for index in found], class_="top"),
        )
        for reason, found in by_reason.items()
    ]
    return tag("div", items, class_="card") if items else None


def _ranges(ranges: Sequence[Range]) -> Content:
    if not ranges:
        return None
    text = "What calibration saw, on a logarithmic scale. Whatever is outside the band is clipped."
    figures = [tag("figure", _range(observed), class_="card") for observed in ranges]
    return [tag("p", text, class_="quiet"), tag("div", figures, class_="ranges")]


def _range(observed: Range) -> Iterator[Markup]:
    yield tag("figcaption", observed.layer, title=observed.layer)
    yield drawings.histogram(observed)
    for label, (low, high) in (("chosen", observed.chosen), ("seen", observed.seen)):
        yield tag("p", tag("span", label), f"{low + 0:.3g} to {high:.3g}")
