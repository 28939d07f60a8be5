"""Runs the Python examples of each page, in order and in one namespace."""

import re
import runpy
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/**/*.md")]
BLOCK = re.compile(
    r"^(?P<skip> *<!-- not run -->\n+)?(?P<indent> *)```python\n(?P<code>.*?)^ *```", re.M | re.S
)


def script(page):
    """The page's examples at their own line numbers, so that a traceback points into the page."""
    text, result = page.read_text(encoding="utf-8"), ""
    for block in BLOCK.finditer(text):
        if not block["skip"]:
            result += "\n" * (text.count("\n", 0, block.start("code")) - result.count("\n"))
            result += re.sub(f"(?m)^{block['indent']}", "", block["code"])
    return result


def name(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", sorted(filter(script, PAGES)), ids=name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    path = tmp_path / f"{page.stem}_md.py"
    path.write_text(script(page), encoding="utf-8")
    try:
        runpy.run_path(str(path))
    except ModuleNotFoundError as error:
        if error.name not in ("torchvision", "timm"):
            raise
        pytest.skip(f"{error.name} is not installed")


@pytest.mark.parametrize("page", sorted(PAGES), ids=name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.S)
    targets = re.findall(r"\]\((?!\w+:)([^)#\s]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
