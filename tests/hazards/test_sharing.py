"""Modules that are used more than once, and batch norm in its odd forms."""

import torch
from support.checks import Net, batch_norm, checked, fusions, layers, noise
from torch import nn


def test_a_layer_called_twice_is_folded_and_scaled_for_each_call():
    def forward(m, x):
        return m.first(m.conv(x)), m.second(m.conv(x.flip(2) * 100)), m.conv(m.conv(x * 0.01))

    model = Net(forward, conv=nn.Conv2d(4, 4, 3), first=batch_norm(4), second=batch_norm(4))
    assert fusions(checked(model, noise(8, 4, 7, 7))).count("conv2d+batch_norm") == 2


def test_one_batch_norm_after_two_layers():
    model = Net(
        lambda m, x: m.norm(m.b(m.norm(m.a(x)))),
        a=nn.Linear(8, 8),
        b=nn.Linear(8, 8),
        norm=batch_norm(8, nn.BatchNorm1d),
    )
    assert fusions(checked(model, noise(16, 8))) == ["linear+batch_norm"] * 2


def test_batch_norm_without_statistics_or_affine_terms_or_along_another_axis():
    def forward(m, x):
        rows = m.linear(x.flatten(2)[..., :4])
        return m.batchwise(m.a(x)).relu(), m.plain(m.b(x)).relu(), m.across(rows).relu()

    model = Net(
        forward,
        a=nn.Conv2d(4, 4, 1),
        b=nn.Conv2d(4, 4, 1),
        linear=nn.Linear(4, 4),
        batchwise=batch_norm(4, track_running_stats=False),
        plain=batch_norm(4, affine=False),
        across=batch_norm(4, nn.BatchNorm1d),
    )
    x = noise(8, 4, 5, 5)
    quantized = checked(model, x)
    assert {"conv2d+batch_norm+relu", "linear", "batch_norm+relu"} <= set(fusions(quantized))
    # The statistics are each batch's own, not those of calibration.
    other = x[:3] * 0.5 + 0.5
    torch.testing.assert_close(quantized(other)[0], model(other)[0], rtol=0, atol=0.15)


def test_one_relu_module_serves_a_whole_block():
    def forward(m, x):
        return m.last(m.relu(m.b(m.relu(m.a(x)) * 50) + x))

    convs = {name: nn.Conv2d(4, 4, 1) for name in ("a", "b", "last")}
    quantized = checked(Net(forward, relu=nn.ReLU(inplace=True), **convs), noise(8, 4, 5, 5))
    assert {"conv2d+relu", "conv2d+add+relu"} <= set(fusions(quantized))
    assert [step["name"] for step in layers(quantized) if "conv2d" in step["ops"]] == list(convs)
