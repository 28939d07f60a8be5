"""The default recipe on trained models, with scikit-image's photos and generated sentences."""

import numpy as np
import pytest
import torch

import qfuse
from benchmarks.compare import snr_db
from benchmarks.data import batches, samples
from benchmarks.models import NETWORKS

pytestmark = pytest.mark.hub


def inputs(network, split, count):
    arrays = batches(samples(network, None, split, count), 4)
    return [{name: torch.from_numpy(array) for name, array in batch.items()} for batch in arrays]


def logits(module, data):
    results = [module(**batch) for batch in data]
    return np.concatenate([getattr(result, "logits", result) for result in results])


@pytest.mark.parametrize(
    ("name", "calibration", "unseen", "least_db"),
    [
        ("resnet18", 64, 48, 25),
        ("resnet50", 48, 32, 23),
        ("distilbert", 64, 64, 35),
        ("vit", 16, 12, 27),
    ],
)
@pytest.mark.filterwarnings("ignore:The quantized model is far")
@torch.no_grad()
def test_the_logits_stay_close(name, calibration, unseen, least_db):
    network = NETWORKS[name]
    pytest.importorskip(network.library)
    model, data = network.build(), inputs(network, "evaluation", unseen)
    q = qfuse.quantize(model, inputs(network, "calibration", calibration))
    expected, actual = logits(model, data), logits(q, data)
    assert snr_db(expected, actual) >= least_db
    layers = q.report().to_dict()["layers"]
    # The accuracy must not have been bought with time.
    slow = [s for s in layers if s["activation_bits"] == 16 or s["precision"] == "float"]
    assert sum(s["macs"] for s in slow) < 0.05 * sum(s["macs"] for s in layers)
