"""PyTorch's own samples of its operators. `QFUSE_OPINFO=1` tries every operator, not a part."""

import os
import random

import pytest
import torch
from support import opinfo

pytestmark = pytest.mark.slow
SHARE = float(os.environ.get("QFUSE_OPINFO", 0.08))


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8], ids=str)
def test_no_operator_is_silently_wrong_or_unloadable(dtype):
    operators = [op for op in opinfo.operators() if random.Random(op.full_name).random() < SHARE]
    outcomes = {
        op.full_name: opinfo.outcome(op.op, calls)
        for op in operators
        if (calls := opinfo.samples(op, dtype, 3))
    }
    assert {n: o for n, o in outcomes.items() if o.verdict in ("wrong", "unloadable")} == {}
    assert sum(outcome.verdict == "native" for outcome in outcomes.values()) > len(outcomes) / 3
