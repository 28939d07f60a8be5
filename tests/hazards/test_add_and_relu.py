"""Add in every form, and ReLU wherever it can be lost or misplaced."""

import pytest
import torch
from support.checks import Net, batch_norm, checked, fusions, is_all_int8, layers, noise
from torch import nn
from torch.nn import functional as F

CONSTANT = noise(3, 1, seed=9)


def plus_equals(a, b):
    a = a.clone()
    a += b
    return a


# Each is given its own pair of inputs, so that no two are merged.
FORMS = [
    lambda a, b: a + b,
    lambda a, b: torch.add(a, b, alpha=-2.5),
    plus_equals,
    lambda a, b: a.clone().add_(b, alpha=3),
    lambda a, b: torch.add(a, b, out=torch.empty_like(a)),
    lambda a, b: a - b,
    lambda a, b: torch.sub(a, b, alpha=0.25),
    lambda a, b: torch.rsub(a, b, alpha=3),
    lambda a, b: a + b[:, :1],
    lambda a, b: b[:, :1, :1] - a,
    lambda a, b: a[:, :1] + b[:, :, :1],
    lambda a, b: a + 0.75,
    lambda a, b: 0.5 - a,
    lambda a, b: torch.rsub(a, 1, alpha=2),
    lambda a, b: torch.add(a, CONSTANT, alpha=2),
    lambda a, b: CONSTANT - a,
    lambda a, b: a + a,
]


@pytest.mark.parametrize("relu", [False, True])
def test_every_form_of_add_is_one_int8_step(relu):
    def forward(m, x):
        pairs = x.view(-1, len(FORMS), 2, 3, 5).unbind(1)
        sums = [form(*pair.unbind(1)) for form, pair in zip(FORMS, pairs, strict=True)]
        return [total.relu() if relu else total for total in sums]

    quantized = checked(Net(forward), noise(8, len(FORMS) * 30))
    assert is_all_int8(quantized)
    assert [step["ops"][1:] for step in layers(quantized)] == [["relu"] * relu] * len(FORMS)


def test_a_model_that_is_only_an_add():
    quantized = checked(Net(lambda m, x, y: x + y), *noise(2, 8, 16))
    assert fusions(quantized) == ["add"]
    assert is_all_int8(quantized)


def test_in_place_spellings_fuse_like_the_plain_one():
    def forward(m, x):
        x = F.relu(m.convs[0](x) + x)
        y = m.convs[1](x)
        y += x
        x = m.relu(y)
        x = m.convs[2](x).add_(x).relu_()
        x = torch.relu_(torch.add(x, m.convs[3](x), out=torch.empty_like(x)))
        y = m.convs[4](x)
        y.add_(x)
        F.relu(y, inplace=True)
        return y

    convs = nn.ModuleList(nn.Conv2d(4, 4, 3, padding=1) for _ in range(5))
    quantized = checked(Net(forward, convs=convs, relu=nn.ReLU(inplace=True)), noise(8, 4, 6, 6))
    assert fusions(quantized) == ["conv2d+add+relu"] * 5


def test_relu_leaves_the_unclamped_value_to_its_other_users():
    def forward(m, x, y):
        returned, read, total, other = m.a(x), m.b(x), x + y, x - y
        pairs = [(returned, returned), (read, m.c(read)), (total, total), (other, m.c(other))]
        return [(value.relu(), use) for value, use in pairs]

    convs = {name: nn.Conv2d(4, 4, 1) for name in "abc"}
    quantized = checked(Net(forward, **convs), *noise(2, 8, 4, 5, 5))
    assert fusions(quantized).count("relu") == 4


@pytest.mark.parametrize("symmetric", [False, True])
def test_clamps_hold_where_the_range_keeps_negatives(symmetric):
    def forward(m, x):
        x = m.f(x)
        shared = torch.cat([m.a(x).relu(), m.b(x), (x + x).relu(), F.relu6(4 * m.c(x))], 1)
        return m.mix(shared), m.d(F.hardtanh(m.e(x), 0.25, 0.5)), m.d(F.max_pool2d(x, 2).relu())

    convs = {name: nn.Conv2d(4, 4, 1) for name in "abcdef"}
    model = Net(forward, mix=nn.Conv2d(16, 4, 1), **convs)
    quantized = checked(model, noise(8, 4, 6, 6), symmetric_activations=symmetric)
    assert is_all_int8(quantized)


def test_relu_survives_a_producer_that_is_not_int8():
    model = Net(
        lambda m, x: (m.last(m.norm(m.kept(x)).relu()), torch.erfinv(x.clamp(-0.9, 0.9)).relu()),
        kept=nn.Conv2d(4, 4, 1),
        norm=batch_norm(4),
        last=nn.Conv2d(4, 4, 1),
    )
    quantized = checked(model, noise(8, 4, 5, 5), keep_float=["kept"])
    assert "torch" in {step["engine"] for step in layers(quantized)}
    assert all(step["reason"] for step in layers(quantized) if step["precision"] == "float")


@pytest.mark.parametrize("symmetric", [False, True])
def test_all_65536_pairs_of_codes(symmetric):
    """With scales alike, a thousandfold apart, and with operands that nearly cancel."""

    def forward(m, a, b, small, near):
        sums = [a + b, (a + small).relu(), torch.sub(small, b, alpha=1e-3), (a - near).relu()]
        totals = [b + small, (near - b).relu()]
        return sums, [total.unsqueeze(-1).mean(-1) for total in totals]

    model = Net(forward)
    ramp = torch.linspace(-1, 1, 256).expand(4, -1)
    calibration = ramp * 3, ramp.flip(1) * 2 + 1, ramp * 3e-3, ramp * 2.99 + 0.5
    settings = {"range": "minmax", "bias_correction": False, "equalize": False, "per_token": False}
    quantized = checked(
        model, *calibration, least_db=20, symmetric_activations=symmetric, **settings
    )

    quants = [param.users[0].output.quant for param in quantized.graph.body.params]
    a, b, small, near = ((torch.arange(256.0) - q.zero_point) * q.scale for q in quants)
    rows, columns = (lambda v: v[:, None].expand(256, 256)), (lambda v: v.expand(256, 256))
    grid = rows(a), columns(b), columns(small), columns(near)
    with torch.no_grad():
        torch.testing.assert_close(quantized(*grid)[0], model(*grid)[0], rtol=1e-6, atol=1e-6)
        # These two sums are stored as codes: each must be the nearest, or saturate.
        grid = rows(a), rows(b), columns(small), columns(near)
        stored = [n.operands[0].quant for n in quantized.graph.walk() if n.op == "mean"]
        for got, wanted, q in zip(quantized(*grid)[1], model(*grid)[1], stored, strict=True):
            wanted = wanted.clamp(-q.zero_point * q.scale, (255 - q.zero_point) * q.scale)
            assert (got - wanted).abs().max() <= 0.501 * q.scale
    torch.testing.assert_close(quantized(*grid), quantized.reference(*grid), rtol=0, atol=0)


def test_tensors_that_are_not_float_are_not_quantized():
    def forward(m, x, ids, flags):
        shifted = (ids + 100_003).relu() - ids * 2
        return m.linear(x) + ids % 3, shifted, flags + flags.flip(1), shifted.float() + 0.5

    ids = torch.arange(32).reshape(8, 4) * 1001
    quantized = checked(Net(forward, linear=nn.Linear(4, 4)), noise(8, 4), ids, ids % 3 == 0)
    assert torch.equal(quantized(noise(8, 4), ids, ids > 0)[3], 100_003.5 - ids)
