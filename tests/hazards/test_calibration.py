"""Data that would ruin a range, and numbers at the ends of the codes."""

import tracemalloc

import pytest
import torch
from support.checks import Net, assert_close, checked, layers, noise, quantize
from support.snr import snr_db
from torch import nn

import qfuse
from qfuse import QfuseError, QfuseWarning
from qfuse.runtime import isas
from qfuse.runtime.executor import Executor

INF = float("inf")


@pytest.mark.parametrize("level", [-INF, torch.finfo(torch.float32).min, -10000.0])
def test_a_mask_sets_no_range(level):
    def forward(m, x, mask):
        query, key, value = m.qkv(x).chunk(3, -1)
        scores = query @ key.transpose(1, 2)
        shown = (scores / 2 + mask).softmax(-1)
        return (
            m.out((scores.masked_fill(mask < 0, level) / 2).softmax(-1) @ value),
            m.out((x @ key.transpose(1, 2) + mask).softmax(-1) @ value),
            m.out(shown @ value),
            shown,
            m.out(torch.sigmoid(value + mask.transpose(1, 2))),
            m.out((value + mask.transpose(1, 2)).amax(1)),
            m.out(value.masked_fill(mask.transpose(1, 2) < 0, level).amax(1)),
            m.out((value + m.fixed).relu()),
        )

    mask = torch.zeros(8, 1, 6)
    mask[::2, :, 4:] = level
    model = Net(forward, qkv=nn.Linear(8, 24), out=nn.Linear(8, 8), fixed=mask[0].T.clone())
    quantized = checked(model, noise(8, 6, 8), mask, per_token=False)
    quants = [value.quant for node in quantized.graph.walk() for value in node.outputs]
    assert max(quant.scale for quant in quants if quant) < 1
    assert quantized.report().to_dict()["int8_mac_share"] > 0.5


def test_a_mask_that_calibration_never_used_still_masks():
    model = Net(
        lambda m, x, mask: m.b((m.a(x) * x + mask).softmax(-1)),
        a=nn.Linear(8, 8),
        b=nn.Linear(8, 8),
    )
    x, mask = noise(16, 8), torch.zeros(16, 8)
    quantized = checked(model, x, mask)
    mask[:, 7] = -INF
    assert_close(model, quantized, x, mask, least_db=25)


class Pair(nn.Module):
    def forward(self, left, right):
        return left + right


@pytest.mark.parametrize(("bad", "word"), [(torch.nan, "NaN"), (INF, "inf"), (-INF, "inf")])
@pytest.mark.parametrize("batch", [0, 2])
def test_data_that_is_not_finite_is_named(bad, word, batch):
    data = noise(3, 2, 4, 8)
    data[batch, 1, 2, 3] = bad
    with pytest.raises(QfuseError, match=rf"batch {batch}\b.*{word}.*'right'"):
        qfuse.quantize(Pair().eval(), [tuple(pair) for pair in data])


def test_at_inference_infinities_saturate_and_nan_is_refused():
    quantized = checked(nn.Linear(4, 3).eval(), noise(16, 4))
    x = torch.tensor([[INF, -INF, 0.5, 1]])
    for run in (quantized, quantized.reference):
        assert torch.equal(run(x), quantized(x.clamp(-100, 100)))
        with pytest.raises(QfuseError, match="NaN"):
            run(x * 0)


@pytest.mark.parametrize("data", [[], iter(()), torch.zeros(0, 4), [torch.zeros(0, 4)]])
def test_no_calibration_data(data):
    with pytest.raises(QfuseError, match="empty"):
        qfuse.quantize(nn.Linear(4, 3).eval(), data)


def test_convert_before_any_data():
    with pytest.raises(QfuseError, match="no calibration data"):
        qfuse.convert(qfuse.prepare(nn.Linear(4, 3).eval(), noise(2, 4)))


@pytest.mark.parametrize(
    ("model", "settings", "why"),
    [
        (nn.Linear(4, 3), {"keep_float": ["*"]}, "recipe"),
        (nn.Softmax(1), {}, "softmax"),
        (nn.Flatten(), {}, "no arithmetic"),
    ],
)
def test_nothing_was_quantized(model, settings, why):
    with pytest.warns(QfuseWarning, match=f"Nothing was quantized.*{why}"):
        quantized = quantize(model.eval(), noise(8, 4), **settings)
    assert_close(model, quantized, noise(8, 4), least_db=100)


def test_zeros_constants_single_elements_and_dead_channels():
    def forward(m, x, zeros, same, one):
        silent = m.silent(x).relu()
        parts = m.last(silent), m.last(m.dead(x).relu()), m.last(zeros), m.last(same)
        return *parts, one + one, zeros + x, m.last(x * 1e-30), m.last(x * 1e20)

    silent, dead = nn.Linear(4, 4), nn.Linear(4, 4)
    with torch.no_grad():
        silent.weight.zero_(), silent.bias.fill_(-1)
        dead.weight[0], dead.weight[1], dead.bias[1] = 0, 1e-38, 2
    model = Net(forward, silent=silent, dead=dead, last=nn.Linear(4, 4))
    x = noise(8, 4)
    quantized = checked(model, x, x * 0, x * 0 + 3, torch.tensor([0.7]))
    assert all(y.isfinite().all() for y in quantized(x * 9, x, -x, torch.tensor([5.0])))


def test_the_largest_codes_against_the_largest_weights_do_not_saturate():
    model = Net(
        lambda m, x: (m.conv(x), m.depthwise(x), m.linear(x.flatten(1))),
        conv=nn.Conv2d(32, 16, 3, bias=False),
        depthwise=nn.Conv2d(32, 32, 3, groups=32, bias=False),
        linear=nn.Linear(32 * 25, 16, bias=False),
    )
    for weight in model.parameters():
        nn.init.ones_(weight).data[1::2] = -1
    x = 1 - noise(4, 32, 5, 5).abs() / 100
    quantized = checked(model, x, least_db=45)
    for isa in isas():
        outputs = Executor(quantized.graph, threads=1, isa=isa).run([x.numpy()])
        for got, wanted in zip(outputs, model(x), strict=True):
            assert snr_db(wanted, torch.from_numpy(got)) > 45


def test_memory_does_not_grow_with_the_samples():
    model = nn.Sequential(nn.Linear(4096, 2), nn.ReLU(), nn.Linear(2, 2)).eval()
    prepared = qfuse.prepare(model, noise(8, 4096), recipe=qfuse.Recipe(samples=8))

    def feed(seeds):
        for seed in seeds:
            # From NumPy, whose allocations tracemalloc sees.
            prepared(noise(8, 4096, seed=seed).numpy().copy())
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        early, late = feed(range(10)), feed(range(10, 110))
    finally:
        tracemalloc.stop()
    assert late - early < 2 * noise(8, 4096).nbytes
    assert layers(qfuse.convert(prepared))[0]["precision"] == "int8"
