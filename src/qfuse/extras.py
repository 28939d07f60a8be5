"""Optional dependencies, and the command that installs a missing one."""

import importlib
import json
import os
import shlex
from importlib import metadata
from types import ModuleType
from urllib.parse import urlparse

from qfuse.errors import QfuseError

_EXTRAS = {
    "torch": "torch",
    "onnx": "onnx",
    "timm": "hub",
    "transformers": "hub",
    "PIL": "run",
    "tokenizers": "run",
    "soundfile": "run",
    "soxr": "run",
}


def require(module: str) -> ModuleType:
    """Imports `module`, which may be one of ours that needs an extra."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise missing_extra(error) from None


def missing_extra(error: ModuleNotFoundError) -> Exception:
    """The error to raise for a failed import: ours if an extra provides the module."""
    package = (error.name or "").partition(".")[0]
    if package not in _EXTRAS:
        return error
    wanted = _requirement(_EXTRAS[package])
    command = f'pip install "{wanted}"' if os.name == "nt" else f"pip install {shlex.quote(wanted)}"
    return QfuseError(f"This needs {package}, which is not installed. Install it with: {command}")


def _requirement(extra: str) -> str:
    """qfuse is not on PyPI, so name the place that it was installed from."""
    try:
        origin = json.loads(metadata.distribution("qfuse").read_text("direct_url.json") or "{}")
    except metadata.PackageNotFoundError:
        origin = {}
    url = origin.get("url")
    if url is None:
        return f"path/to/qfuse[{extra}]"
    if source := origin.get("vcs_info"):
        return f"qfuse[{extra}] @ {source['vcs']}+{url}@{source['commit_id']}"
    if url.startswith("file:"):
        from urllib.request import url2pathname  # It is slow to import.

        return f"{url2pathname(urlparse(url).path)}[{extra}]"
    return f"qfuse[{extra}] @ {url}"
