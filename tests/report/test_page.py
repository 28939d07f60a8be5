"""The page: whole, self-contained, and safe from the names in a model."""

import os
import shutil
import subprocess
from html.parser import HTMLParser

import pytest

from qfuse import QfuseError
from qfuse.quantization.lint import Finding
from qfuse.report import Report
from qfuse.report.contents import Layer, Range

NAMES = [
    '</td><script>document.title="x"</script>',
    '"><img src=x alt=y>',
    "[bold]&amp; слой\x1b[2J",
]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data)

    def values(self, attribute):
        return [attrs[attribute] for _, attrs in self.tags if attribute in attrs]


def report_of(names, count=200):
    """Each text that can come from a model holds one of the names."""
    report = Report(weight_bytes=10, float_weight_bytes=40, seconds=0.1, float_seconds=0.3)
    for i in range(count):
        name, kind = names[i % len(names)], [("int8", "native"), ("float", "torch")][i % 7 == 3]
        why, inputs = name if "float" in kind else None, [j for j in (i - 3, i - 1) if j >= 0]
        report.layers.append(
            Layer(name, [name, "relu"], *kind, why, [1, 8], i, name, inputs, 30.0 - i / 5, 1e-5 * i)
        )
        report.ranges.append(Range(name, [-1.0, 9.0], [-1.0, 5.0], [5, 900, 0, 1]))
    for name in names:
        report.errors[name] = 20.0
        report.notes.append(name)
        report.findings.append(Finding("float-island", name, name, name))
    return report


def saved(report, folder):
    report.save_html(folder / "report.html")
    return Page((folder / "report.html").read_text(encoding="utf-8"))


def test_the_page_has_every_part(tmp_path):
    page = saved(report_of(["fc"]), tmp_path)
    ids, text = page.values("id"), " ".join(page.texts)
    assert {"per-layer", "findings", "graph", "left-in-float", "ranges", "step200"} <= set(ids)
    for words in ("3.0× the speed", "25% of 40 B", "20.0 dB", "Time of each", "noise after each"):
        assert words in text
    assert page.values("class").count("counts") == 200
    assert {link.removeprefix("#") for link in page.values("href")} <= set(ids)
    assert not page.values("src")


def test_names_stay_text(tmp_path):
    plain, odd = saved(report_of(["a", "b", "c"]), tmp_path), saved(report_of(NAMES), tmp_path)
    assert [tag for tag, _ in odd.tags] == [tag for tag, _ in plain.tags]
    assert set(NAMES) <= set(odd.texts)
    assert set(NAMES) <= set(odd.values("title"))


def test_names_stay_text_in_the_table():
    text = str(report_of(NAMES, 3))
    assert "[bold]&amp; слой\\x1b[2J" in text
    assert "\x1b" not in text


def test_empty_and_flat_reports_draw(tmp_path):
    assert "Lint finds nothing." in saved(Report(), tmp_path).texts
    flat = report_of(["fc"], 1)
    flat.ranges = [
        Range("fc", [0.0, 0.0], [0.0, 0.0], []),
        Range("fc", [2.0, 2.0], [0.0, 2.0], [0]),
    ]
    assert "nan" not in "".join(saved(flat, tmp_path).values("d"))


def test_an_unwritable_path_is_named(tmp_path):
    with pytest.raises(QfuseError, match="missing"):
        Report().save_html(tmp_path / "missing" / "report.html")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_a_browser_reads_it_alike(tmp_path):
    written = saved(report_of(NAMES[:2]), tmp_path)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync dump-dom" + " no-sandbox" * (os.geteuid() == 0)
    command = ["chromium", *[f"--{flag}" for flag in flags.split()]]
    command += [f"--user-data-dir={tmp_path / 'profile'}", (tmp_path / "report.html").as_uri()]
    shown = Page(
        subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode()
    )
    assert [tag for tag, _ in shown.tags] == [tag for tag, _ in written.tags]
    assert "qfuse report" in shown.texts
