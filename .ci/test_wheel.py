"""Runs tests that need no PyTorch on the qfuse that is installed, with its `onnx` extra.

They need pytest. `--more` adds those that would take too long under emulation.
Other arguments go to pytest.
"""

import os
import sys
from pathlib import Path

import pytest

TESTS = ["runtime", "file/test_version?.py", "file/test_round_trip.py", "project/test_wheel.py"]
MORE = ["kernels", "ir", "ops/test_definitions.py", "passes/test_lowering.py"]

os.chdir(Path(__file__).parents[1])
patterns = TESTS + MORE if "--more" in sys.argv else TESTS
paths = [str(path) for pattern in patterns for path in sorted(Path("tests").glob(pattern))]
options = [word for word in sys.argv[1:] if word != "--more"]
sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", "-m", "not slow", *paths, *options]))
