"""Logarithms and infinities, which magnify what rounding otherwise hides."""

import warnings

import pytest
import torch
from support.checks import Net, checked, layers, noise
from torch import nn


@pytest.mark.parametrize("log", [torch.log2, torch.log10, lambda x: (x * 1e6).log1p()])
def test_a_filter_bank_stays_exact_before_a_logarithm_of_any_base(log):
    model = Net(
        lambda m, power: m.head(log((power @ m.filters).clamp(min=1e-10))),
        filters=noise(8, 8).sigmoid() ** 6,
        head=nn.Linear(8, 8),
    )
    quantized = checked(model, noise(64, 8).mul(4).exp())
    assert {step["engine"] for step in layers(quantized)} == {"native"}


def test_logits_masked_with_infinity_give_no_warning():
    model = Net(lambda m, x: m.head(x).masked_fill(x > 0, -torch.inf), head=nn.Linear(8, 8))
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        checked(model, noise(32, 8))
