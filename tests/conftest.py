import os
import sys

import pytest

# The runtimes that tests compare with must not report usage.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None

# Parallel workers already fill the cores, and PyTorch's idle threads spin.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(autouse=True)
def forget_compiled_sizes():
    """Dynamo remembers the sizes that `torch.cond` has seen, which ties tests to their order."""
    yield
    if "torch._dynamo" in sys.modules:
        sys.modules["torch"].compiler.reset()
