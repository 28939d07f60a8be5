"""Each kind of finding fires where it should, and none on a clean model."""

import numpy as np
import pytest
import torch
from support.specimens import N, Sketch
from torch import nn

import qfuse
from qfuse.ir import Block, Graph, QuantParams
from qfuse.quantization.lint import lint

pytestmark = pytest.mark.filterwarnings("ignore::qfuse.QfuseWarning")
COARSE, FINE = QuantParams(0.1, 128), QuantParams(0.02, 128)


def found(findings):
    assert all(finding.message and finding.remedy for finding in findings)
    return [(finding.code, finding.layer) for finding in findings]


def quantized(model, data=None, **options):
    data = data or [torch.randn(8, 6, generator=torch.Generator().manual_seed(i)) for i in range(3)]
    return qfuse.quantize(model.eval(), data, **options)


def stack(middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 6), nn.ReLU(), middle, nn.Linear(6, 3))


class Unknown(nn.Module):
    def forward(self, x):
        return x.erfc()


def test_a_clean_model_has_no_findings():
    assert quantized(stack(nn.Linear(6, 6))).lint() == []


def test_a_transformer_is_clean_though_its_norms_are_float():
    torch.manual_seed(0)
    model = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, activation="gelu")
    assert quantized(model, [torch.randn(2, 5, 16) for _ in range(3)]).lint() == []


def test_float_islands():
    assert found(quantized(stack(Unknown())).lint()) == [("float-island", "2")]
    kept = quantized(stack(nn.Linear(6, 6)), recipe=qfuse.Recipe(keep_float=["2"])).lint()
    assert found(kept) == [("float-island", "2")]
    assert "recipe" in kept[0].message


def test_float_at_an_end_is_no_island():
    assert quantized(nn.Sequential(nn.Linear(6, 6), Unknown())).lint() == []
    assert quantized(stack(nn.Linear(6, 6)), recipe=qfuse.Recipe(keep_float=["0"])).lint() == []


class Leaky(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(6, 6)

    def forward(self, x):
        y = self.fc(x)
        return y.relu(), y


def test_a_missed_fusion_has_the_matchers_reason_after_loading_too(tmp_path):
    quantized(Leaky()).save(tmp_path / "model.qf")
    findings = qfuse.load(tmp_path / "model.qf").lint()
    assert found(findings) == [("missed-fusion", "fc")]
    assert findings[0].message == "linear+relu is not fused: the output of fc is also returned."


class Forked(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(6, 3), nn.Linear(6, 3)

    def forward(self, x):
        return torch.cond(x.mean() > 0, self.up, self.down, (x,))


def test_a_branch_never_calibrated():
    x = torch.rand(8, 6)
    assert found(quantized(Forked(), [x, 2 * x]).lint()) == [("uncalibrated-branch", "down")]
    assert quantized(Forked(), [x, -x]).lint() == []


def test_a_degenerate_range():
    model = stack(nn.Identity())
    with torch.no_grad():
        model[0].bias.fill_(-100)
    findings = quantized(model).lint()
    assert found(findings) == [("degenerate-range", "0")]
    assert "only the value 0" in findings[0].message


def linear(s, x, quant=None):
    return s("linear", x, s.weight(6, 6), quant=quant)


def returned_codes(s, x):
    return [linear(s, x, FINE)]


def unread_codes(s, x):
    y = linear(s, x)
    s("quantize", y, quant=FINE)
    return [y]


def weight_only(s, x):
    return [s("linear", linear(s, x), s("dequantize", s.weight(6, 6)))]


def there_and_back(s, x):
    return [s("dequantize", s("quantize", s("tanh", linear(s, x)), quant=FINE))]


def back_and_there(s, x):
    real = s("reshape", s("dequantize", linear(s, x, FINE)), shape=(N, 1, 6))
    return [linear(s, s("quantize", real, quant=COARSE))]


def same_scale(s, x):
    return [linear(s, s("requantize", linear(s, x, FINE), quant=FINE))]


def rounded_twice(s, x):
    return [linear(s, s("requantize", x, quant=COARSE))]


def quantized_twice(s, x):
    return [linear(s, x), linear(s, s("quantize", s.params[0], quant=x.quant))]


def huge_scale(s, x):
    return [linear(s, linear(s, x, QuantParams(1e20, 0)))]


@pytest.mark.parametrize(
    ("draw", "code", "words"),
    [
        (returned_codes, "unpaired-qdq", "returned as codes"),
        (unread_codes, "unpaired-qdq", "nothing reads"),
        (weight_only, "unpaired-qdq", "its input is not"),
        (there_and_back, "redundant-qdq", "only to be dequantized"),
        (back_and_there, "redundant-qdq", "quantized again"),
        (same_scale, "redundant-qdq", "the scale that they have"),
        (rounded_twice, "redundant-qdq", "twice in a row"),
        (quantized_twice, "redundant-qdq", "twice to the same scale"),
        (huge_scale, "degenerate-range", "2.55e+22"),
    ],
)
def test_faults_that_only_imported_graphs_have(draw, code, words):
    s = Sketch(np.random.default_rng(0), codes=True)
    results = draw(s, s.activation(N, 6))
    (finding,) = lint(Graph.of(Block(s.params, s.nodes, results)))
    assert finding.code == code
    assert words in finding.message
    assert finding.layer.startswith("layer")
