"""PyTorch's private names stay in the one module that checks for them."""

import re
from pathlib import Path

import qfuse

PRIVATE = re.compile(
    r"\btorch(\.\w+)*\._(?!_)|from torch\S* import (.*, )?_"
    r"|\._(schema|version|modules|parameters|buffers|forward_\w*hooks|c)\b"
)


def test_only_one_module_uses_them():
    sources = Path(qfuse.__file__).parent.rglob("*.py")
    users = {path.name for path in sources if PRIVATE.search(path.read_text("utf-8"))}
    assert users == {"torch_internals.py"}
