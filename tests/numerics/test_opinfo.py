"""A seeded part of PyTorch's own samples of its operators."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_no_operator_is_silently_wrong_or_unloadable():
    # In a process of its own, since importing the samples freezes PyTorch's global flags.
    command = [sys.executable, "-m", "support.opinfo", "0.08"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    lines = done.stdout.splitlines()
    assert [line for line in lines if line.startswith(("wrong", "unloadable"))] == []
    assert sum(line.startswith("native") for line in lines) > len(lines) / 2
