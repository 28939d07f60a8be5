"""Small models whose Python depends on their data, and what their tests measure."""

import torch
from torch import nn


class Gated(nn.Module):
    """Positive images take `left`, negative ones `right`."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, padding=1)
        self.norm = nn.BatchNorm2d(8)
        self.relu = nn.ReLU(inplace=True)
        self.left = nn.Conv2d(8, 8, 3, padding=1)
        self.right = nn.Conv2d(8, 8, 1)
        self.head = nn.Linear(8, 5)

    def forward(self, x):
        h = self.relu(self.norm(self.stem(x)))
        if x.mean() > 0:
            y = self.left(h)
            y += h
        else:
            y = self.right(h)
        y = nn.functional.adaptive_avg_pool2d(self.relu(y), 1)
        return self.head(y.view(y.size(0), -1))


def seeded(cls, *args, seed=0):
    torch.manual_seed(seed)
    model = cls(*args).eval()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            module.running_mean.normal_(0, 0.2)
            module.running_var.uniform_(0.5, 1.5)
    return model


def images(sign, batch=2, height=8, width=8, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(batch, 3, height, width, generator=generator) + sign


def both_signs(batch=2):
    return [images(sign, batch, seed=seed) for seed in range(4) for sign in (1, -1)]


def snr_db(expected, actual):
    assert actual.shape == expected.shape
    assert type(actual) is torch.Tensor
    expected = expected.detach()
    return float(10 * torch.log10(expected.square().sum() / (actual - expected).square().sum()))


def assert_quantized(q, model, *args, least=25):
    """Close to the float model, and yet not the float model."""
    with torch.no_grad():
        expected = model(*[arg.clone() for arg in args])
    assert least < snr_db(expected, q(*args)) < 90


def int8_layers(q):
    layers = q.report().to_dict()["layers"]
    return [(layer["name"], layer["ops"]) for layer in layers if layer["precision"] == "int8"]
