"""Builds HTML and SVG. Whatever is not already markup is escaped, so names stay text."""

import html
from collections.abc import Iterable
from typing import TypeAlias

Content: TypeAlias = "str | Iterable[Content] | None"


class Markup(str):
    """Text that `tag` made, or that is our own."""


def tag(name: str, *content: Content, **attributes: object) -> Markup:
    """`class_="a"` gives `class="a"`, and `aria_label` gives `aria-label`."""
    pairs = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{html.escape(_text(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{name}{pairs}>{_join(content)}</{name}>")


def _text(value: object) -> str:
    return f"{value:.1f}" if isinstance(value, float) else str(value)


def _join(content: Content) -> str:
    if isinstance(content, str):
        return content if isinstance(content, Markup) else html.escape(content)
    return "".join(map(_join, content or ()))
