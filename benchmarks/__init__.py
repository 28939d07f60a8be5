"""qfuse beside its peers. `python -m benchmarks --help` lists the commands."""

import os
import sys

# No peer may report usage from a benchmark. OpenVINO and NNCF fall back to a stub when their
# telemetry package cannot be imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
