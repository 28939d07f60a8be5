import json
import sys
from types import SimpleNamespace

import pytest

from qfuse import extras
from qfuse.errors import QfuseError

GIT = {"url": "https://example.org/qfuse.git", "vcs_info": {"vcs": "git", "commit_id": "abc"}}


@pytest.mark.parametrize(
    ("origin", "requirement"),
    [
        ({"url": "file:///my%20code/qfuse", "dir_info": {}}, "/my code/qfuse[onnx]"),
        (GIT, "qfuse[onnx] @ git+https://example.org/qfuse.git@abc"),
        ({}, "path/to/qfuse[onnx]"),
    ],
)
def test_the_command_names_where_qfuse_came_from(monkeypatch, origin, requirement):
    installed = SimpleNamespace(read_text=lambda _: json.dumps(origin))
    monkeypatch.setattr(extras.metadata, "distribution", lambda _: installed)
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(QfuseError) as caught:
        extras.require("onnx")
    assert str(caught.value).endswith(f"pip install '{requirement}'")


def test_other_missing_modules_are_not_blamed_on_an_extra():
    with pytest.raises(ModuleNotFoundError):
        extras.require("qfuse_has_no_such_module")
