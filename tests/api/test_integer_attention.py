"""Which attention the recipe moves to integers, and that the choice reaches files and exports."""

import numpy as np
import pytest
import torch
from support import onnx_runs
from support.checks import Net, noise, quantize
from support.snr import snr_db
from support.toolchains import Library
from torch import nn
from torch.nn import functional as F

import qfuse
from qfuse.quantization.accuracy import attention
from qfuse.quantization.placement import KEPT

TOKENS, FLOATS = 50, ["layers*", "head"]


def transformer(*options, sharpness=1.0):
    """A layer for each dict of attention's options."""

    def forward(m, x):
        for layer, given in zip(m.layers, options, strict=True):
            parts = layer(F.layer_norm(x, [32])).unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4)
            given = given | {"attn_mask": m.mask} if "attn_mask" in given else given
            y = F.scaled_dot_product_attention(*parts, scale=sharpness / 4, **given)
            x = x + y.transpose(1, 2).flatten(2)
        return m.head(x)

    torch.manual_seed(0)
    layers = nn.ModuleList(nn.Linear(32, 96) for _ in options)
    mask = next((given["attn_mask"] for given in options if "attn_mask" in given), torch.ones(1))
    return Net(forward, layers=layers, head=nn.Linear(32, 8), mask=mask)


def attentions(quantized):
    nodes = [node for node in quantized.graph.walk() if node.op == "attention"]
    return [node.attrs["bits"] or node.reason for node in nodes]


def test_the_default_takes_it_and_files_and_exports_keep_it(tmp_path):
    model, unseen = transformer({}), noise(1, TOKENS, 32, seed=1)
    quantized = quantize(model, noise(8, TOKENS, 32))
    assert attentions(quantized) == [8]
    y, report = quantized(unseen), quantized.report()
    assert snr_db(model(unseen), y) > 35
    assert {layer.activation_bits for layer in report.layers if layer.macs} == {8}
    assert ("attention_bits=8", True) in [(trial.change, trial.taken) for trial in report.trials]
    quantized.save(tmp_path / "model.qf")
    assert torch.equal(qfuse.load(tmp_path / "model.qf")(unseen), y)
    quantized.export_onnx(tmp_path / "model.onnx")
    session = onnx_runs.session(tmp_path / "model.onnx")
    assert onnx_runs.snr_db(y.numpy(), onnx_runs.run(session, [unseen.numpy()])[0]) > 35
    quantized.export_c(tmp_path / "c", example=(unseen,))
    (exported,) = Library(tmp_path / "c").run("model_run", [unseen.numpy()], [y.numpy()])
    np.testing.assert_array_equal(exported, y)


def test_an_error_that_the_samples_show_is_avoided():
    data = noise(8, TOKENS, 32)
    assert attentions(quantize(transformer({}, sharpness=30), data)) == [16]
    with pytest.warns(qfuse.QfuseWarning):  # Nothing is left in int8.
        exact = qfuse.quantize(transformer({}), [data], recipe=qfuse.Recipe(keep_float=FLOATS))
    assert attentions(exact) == [attention.LOSSY]


@pytest.mark.parametrize(
    "causal", [{"is_causal": True}, {"attn_mask": torch.ones(TOKENS, TOKENS).tril().bool()}]
)
def test_causal_attention_and_what_follows_it_stay_in_float(causal):
    first, *rest = attentions(quantize(transformer({}, causal, {}), noise(8, TOKENS, 32)))
    assert first in (8, 16)
    assert rest == [attention.CAUSAL] * 2


def test_rules_decide_where_the_default_would_not():
    model, short = transformer({}), noise(8, 10, 32)
    assert attentions(quantize(model, short)) == [attention.SHORT]
    forced = qfuse.Rule(op="attention", activation_bits=16)
    assert attentions(quantize(model, short, rules=[forced])) == [16]
    kept = qfuse.Rule(op="attention", keep_float=True)
    assert attentions(quantize(model, noise(8, TOKENS, 32), rules=[kept])) == [KEPT]
