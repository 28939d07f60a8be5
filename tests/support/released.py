"""The classes that the files in tests/file/version1/modules need. They must stay as they are."""

from typing import NamedTuple

import torch
from torch import nn


class Scores(NamedTuple):
    logits: torch.Tensor
    features: torch.Tensor


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(3, 8, 3), nn.Linear(8, 5)

    def forward(self, x):
        features = self.conv(x).relu().mean((2, 3))
        return Scores(self.head(features), features)


class Router(nn.Module):
    """Its Python branches on the data, and hands a segment a size and a float."""

    def __init__(self):
        super().__init__()
        self.stem, self.left, self.right = nn.Linear(8, 16), nn.Linear(16, 4), nn.Linear(16, 4)

    def forward(self, x):
        h = self.stem(x.view(len(x), -1) / x.abs().max().item()).relu()
        return self.left(h) if x.mean() > 0 else self.right(h)
