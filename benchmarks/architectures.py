"""Networks that no library has as a plain function from one tensor to another."""

from itertools import pairwise
from typing import Any, cast

import torch
from torch import nn


class UNet(nn.Module):
    """For images (`dims` 2) or volumes (3), with one level for each width."""

    def __init__(self, dims: int, channels: int, widths: list[int], classes: int) -> None:
        super().__init__()
        conv, transposed, norm, pool = (
            getattr(nn, f"{kind}{dims}d")
            for kind in ("Conv", "ConvTranspose", "BatchNorm", "MaxPool")
        )

        def block(inputs: int, outputs: int) -> nn.Module:
            layers: list[nn.Module] = []
            for width in (inputs, outputs):
                layers += [conv(width, outputs, 3, padding=1, bias=False), norm(outputs), nn.ReLU()]
                nn.init.kaiming_normal_(layers[-3].weight)
            return nn.Sequential(*layers)

        self.down = nn.ModuleList(block(*pair) for pair in pairwise([channels, *widths[:-1]]))
        self.bottom = block(*widths[-2:])
        self.enlarge = nn.ModuleList(transposed(*pair, 2, 2) for pair in pairwise(widths[::-1]))
        self.up = nn.ModuleList(block(2 * width, width) for width in widths[-2::-1])
        self.head = conv(widths[0], classes, 1)
        self.pool = pool(2)

    def forward(self, x: torch.Tensor) -> Any:
        skips = []
        for block in self.down:
            skips.append(block(x))
            x = self.pool(skips[-1])
        x = self.bottom(x)
        for enlarge, block in zip(self.enlarge, self.up, strict=True):
            x = block(torch.cat([skips.pop(), enlarge(x)], 1))
        return self.head(x)


class Detector(nn.Module):
    """A one-stage detector of torchvision, up to each anchor's class logits and box offsets.

    With batch norms as they start, a random network this deep magnifies noise on its input eight
    times as much as a trained one. Small residual branches and mostly open activations undo that.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.backbone, self.head = model.backbone, model.head
        for module in self.modules():
            if isinstance(module, nn.BatchNorm2d):
                nn.init.ones_(module.bias)
            if getattr(module, "use_res_connect", False):
                nn.init.constant_(cast(Any, module).block[-1][1].weight, 0.2)

    def forward(self, x: torch.Tensor) -> Any:
        outputs = self.head(list(self.backbone(x).values()))
        return outputs["cls_logits"], outputs["bbox_regression"]
