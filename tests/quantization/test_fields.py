"""The default recipe on small models from other fields than vision and text."""

import pytest
import torch
from support.field_models import MODELS, build
from torch.utils._pytree import tree_leaves

import qfuse

# Between them they have raw channels, a sum with the input, a cat of inputs and a shared layer.
QUICK = {
    "weather_station_convolutions",
    "price_forecast_added_to_the_last_value",
    "two_towers_with_age_and_income",
    "risk_from_laboratory_values",
    "dynamics_integrated_over_four_steps",
}


@pytest.mark.filterwarnings("error::qfuse.QfuseWarning")
@pytest.mark.parametrize(
    "name",
    [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in MODELS],
)
@torch.no_grad()
def test_reaches_24_db_on_unseen_input_and_stays_in_integers(name):
    model, make = build(name)
    q = qfuse.quantize(model, [make() for _ in range(16)], inputs=lambda batch: batch, threads=1)
    unseen = [torch.cat(parts) for parts in zip(*(make() for _ in range(4)), strict=True)]
    for got, wanted in zip(tree_leaves(q(*unseen)), tree_leaves(model(*unseen)), strict=True):
        assert 10 * torch.log10(wanted.var() / (got - wanted).square().mean()) >= 24
    assert q.report().to_dict()["int8_mac_share"] >= 0.9
