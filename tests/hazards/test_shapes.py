"""Every option of the operators that have many, and inputs of other shapes and strides."""

import pytest
import torch
from support.checks import Net, assert_close, checked, is_all_int8, layers, noise
from torch import nn


def side_by_side(*modules):
    return Net(lambda m, x: [module(x) for module in m.all], all=nn.ModuleList(modules))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_convolutions():
    modes = ("reflect", "replicate", "circular")
    model = side_by_side(
        nn.Conv2d(4, 5, (2, 4), padding="same", dilation=(1, 2)),
        nn.Conv2d(4, 6, 3, padding="valid", stride=(2, 1), groups=2, bias=False),
        nn.Conv2d(4, 8, (1, 5), padding=(3, 1), groups=4),
        *[nn.Conv2d(4, 3, 3, padding=(1, 2), padding_mode=mode) for mode in modes],
        nn.ConvTranspose2d(4, 6, 3, stride=(2, 3), padding=1, output_padding=(1, 2), groups=2),
        nn.ConvTranspose2d(4, 3, (2, 3), stride=2, dilation=2),
    )
    quantized = checked(model, noise(8, 4, 9, 10))
    assert is_all_int8(quantized)
    assert_close(model, quantized, noise(1, 4, 12, 7, seed=1).clamp(-2, 2))


def test_one_dimensional_forms():
    model = side_by_side(
        nn.Conv1d(4, 6, 3, stride=2, padding=2, dilation=2, groups=2),
        nn.Conv1d(4, 4, 5, padding="same", padding_mode="reflect"),
        nn.ConvTranspose1d(4, 3, 4, stride=3, output_padding=1),
        nn.MaxPool1d(3, 2, 1, ceil_mode=True),
        nn.AvgPool1d(3, 2, 1, count_include_pad=False),
        nn.AdaptiveAvgPool1d(5),
    )
    checked(model, noise(8, 4, 18))


def test_three_dimensional_forms():
    model = Net(
        lambda m, x: m.linear(m.up(m.pool(m.norm(m.conv(x)).relu()))),
        conv=nn.Conv3d(2, 4, 3, padding=1),
        norm=nn.BatchNorm3d(4),
        pool=nn.MaxPool3d(2),
        up=nn.ConvTranspose3d(4, 2, 2, stride=2),
        linear=nn.Linear(6, 3),
    )
    steps = layers(checked(model, noise(4, 2, 4, 4, 6)))
    assert all(step["precision"] == "int8" for step in steps)


def test_pooling_options():
    pools = [
        nn.MaxPool2d(3, 2, 1, ceil_mode=True),
        nn.MaxPool2d((2, 3), (1, 2), dilation=2),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False),
        nn.AvgPool2d(2, divisor_override=3),
        nn.AdaptiveAvgPool2d((3, None)),
        nn.AdaptiveMaxPool2d((4, 3)),
    ]
    same = nn.Conv2d(3, 3, 1, bias=False)  # Pooling of a raw input would stay float.
    nn.init.dirac_(same.weight)
    branches = side_by_side(*[nn.Sequential(pool, nn.Conv2d(3, 4, 1)) for pool in pools])
    model = nn.Sequential(same, branches).eval()
    # Negative throughout, so that padding with zeros would show in a maximum.
    assert is_all_int8(checked(model, -1 - noise(8, 3, 10, 11).abs()))


@pytest.mark.parametrize("order", [1, -1])
def test_concatenation_keeps_the_range_of_every_part(order):
    def forward(m, x):
        small = m.a(x)
        return m.mix(torch.cat([small, m.b(x) * 100][::order], 1)), m.a(small)

    convs = {name: nn.Conv2d(4, 4, 1) for name in "ab"}
    assert is_all_int8(checked(Net(forward, mix=nn.Conv2d(8, 4, 1), **convs), noise(8, 4, 5, 5)))


@pytest.fixture(scope="module")
def classifier():
    torch.manual_seed(0)
    model = Net(
        lambda m, x: m.head(m.conv(x).relu().mean((2, 3), keepdim=True).view(x.size(0), -1)),
        conv=nn.Conv2d(3, 8, 3),
        head=nn.Linear(8, 5),
    )
    x = noise(16, 3, 8, 8)
    return model, x, checked(model, x)


@pytest.mark.parametrize("size", [1, 3, 16])
def test_the_batch_size_is_free_and_no_sample_depends_on_its_neighbours(classifier, size):
    _, x, quantized = classifier
    assert torch.equal(quantized(x[:size]), quantized(x)[:size])


def test_inputs_that_are_not_contiguous(classifier):
    _, x, quantized = classifier
    views = [
        x.to(memory_format=torch.channels_last),
        x.transpose(2, 3),
        x[1::2, :, 1:, ::2],
        x[:, :1].expand(-1, 3, -1, -1),
    ]
    for view in views:
        assert torch.equal(quantized(view), quantized(view.contiguous()))


def test_results_do_not_change_with_the_length():
    def forward(m, x, y):
        return (x + y).relu(), x * y, torch.tanh(x), m.conv(y[:, None])[:, 1]

    x, y = noise(2, 4, 130)
    quantized = checked(Net(forward, conv=nn.Conv1d(1, 2, 1)), x, y)
    whole = quantized(x, y)
    for length in [*range(1, 35), 63, 64, 65, 127, 128, 129]:
        for part, full in zip(quantized(x[:1, :length], y[:1, :length]), whole, strict=True):
            assert torch.equal(part, full[:1, :length])
