import json
from xml.etree import ElementTree

import numpy as np
import pytest

from benchmarks import chart, compare
from benchmarks.__main__ import app


def test_snr_ignores_a_samples_mean_in_the_signal_only():
    expected = np.array([[11.0, 9.0], [-1.0, 1.0]])
    assert compare.snr_db(expected, expected + 0.1) == pytest.approx(20)


def test_bars_are_as_long_as_their_ratios():
    results = [
        {"title": "A & B", "batch": 1, "threads": threads, "speed_ratio": ratio}
        for threads, ratio in [(1, 1.0), (2, 1.5), (4, None)]
    ]
    *_, short, long = ElementTree.fromstring(chart.svg(results)).findall("{*}rect")
    assert float(long.get("width")) / float(short.get("width")) == pytest.approx(1.5, abs=0.01)


@pytest.mark.slow
def test_a_whole_comparison(tmp_path):
    for module in ("torchvision", "openvino", "nncf", "onnxscript"):
        pytest.importorskip(module)
    path = tmp_path / "results.json"
    options = ["--models", "squeezenet", "--cache", str(tmp_path)]
    app(["compare", *options, "--turns", "1", "--json", str(path)], standalone_mode=False)
    app(["layers", *options, "--repeats", "1"], standalone_mode=False)
    (result,) = json.loads(path.read_text())
    latencies = {name: row["latency_ms"] for name, row in result["runners"].items()}
    ours, _ = latencies.pop("qfuse"), latencies.pop("pytorch-float")
    assert {"onnxruntime-static-8bit", "onnxruntime-static-7bit", "openvino"} <= set(latencies)
    assert result["speed_ratio"] == min(latencies.values()) / ours
    assert all(result["runners"][name]["snr_db"] > 10 for name in ["qfuse", *latencies])
