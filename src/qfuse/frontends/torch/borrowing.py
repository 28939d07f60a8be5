"""Lets capture run its copy of a model several times, each from the same start."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from qfuse.errors import warn


@contextlib.contextmanager
def preserved(model: nn.Module) -> Iterator[list[Any]]:
    """Undoes changes to the modules' attributes and to their lists and dicts, which it gives."""
    states = [vars(module) for module in model.modules()]
    found = [*states, *(v for s in states for v in s.values() if isinstance(v, dict | list))]
    holders: list[Any] = list({id(h): h for h in found if _is_plain(h)}.values())
    contents = [holder.copy() for holder in holders]
    try:
        yield holders
    finally:
        for holder, content in zip(holders, contents, strict=True):
            holder.clear()
            holder.update(content) if isinstance(holder, dict) else holder.extend(content)


def warn_of_state() -> None:
    warn(
        "The model updates its buffers when it runs. The quantized model starts every call "
        "from their present values. Pass state as an argument if it must carry over."
    )


def _is_plain(holder: Any) -> bool:
    """Other subclasses, such as frozen mappings, may refuse to be refilled."""
    return type(holder).__module__ in ("builtins", "collections")
