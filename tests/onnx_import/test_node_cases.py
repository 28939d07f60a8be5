"""ONNX's own backend node tests, on the native float kernels."""

import random
import re

import onnx
import pytest
from support import onnx_cases

from qfuse import QfuseError
from qfuse.runtime.inputs import InputCheck

# Cases of operators that qfuse has, in forms that docs/onnx-operators.md says it refuses.
REFUSED = {
    r"cast(like)?_\w+_to_U?INT[24]": "converts to u?int[24]",
    r"pack_(ternary|3bit|rows_5bit)_expanded": "type uint32",
    r"training_dropout(_default)?(_mask)?$": "at random",
    r"roialign_mode_max": "largest sample",
    r"scan_sum": "has shape",  # It is of opset 8, where Scan had a batch axis.
}
# Its input is closer to -1 than float32 can tell.
NEEDS_FLOAT64 = "test_log1p_near_negative_one_float64"
QUICK = [
    "averagepool", "clip", "conv", "convtranspose", "gather", "gathernd", "gemm", "gru", "if_",
    "loop", "lstm", "maxpool", "mod", "pad", "pow", "qlinearconv", "quantizelinear", "reducemean",
    "reshape", "resize", "scan", "scatterelements", "slice", "softmax", "split", "topk",
]  # fmt: skip


@pytest.fixture(autouse=True)
def let_nan_in(monkeypatch):
    """A call refuses NaN, which no integer stands for. The float kernels must still pass it on."""
    monkeypatch.setattr(InputCheck, "scan", lambda self, arrays: None)


def failures(cases):
    for case in cases:
        refusal = next(
            (why for name, why in REFUSED.items() if re.match(name, case.name[5:])), None
        )
        try:
            onnx_cases.check(case.model, case.data_sets, case.rtol, case.atol)
        except (AssertionError, QfuseError) as error:
            if not (refusal and isinstance(error, QfuseError) and re.search(refusal, str(error))):
                yield f"{case.name}: {error}"


def claimed(modules=None):
    cases = onnx_cases.collect(modules)
    return [c for c in cases if onnx_cases.is_claimed(c.model) and c.name != NEEDS_FLOAT64]


def test_a_sample_of_the_cases_passes():
    sample = random.Random(0).sample(claimed(QUICK), 150)
    if tuple(map(int, onnx.__version__.split(".")[:2])) < (1, 24):
        # Older releases expect other results of these than the newest does.
        changed = "averagepool_3d_dilations_large|resize_downsample_scales_.*_align_corners"
        sample = [case for case in sample if not re.search(changed, case.name)]
    assert list(failures(sample)) == []


@pytest.mark.slow
def test_every_claimed_case_passes():
    cases = claimed()
    assert len(cases) > 1000
    assert list(failures(cases)) == []
