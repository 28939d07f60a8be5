"""Models of three spatial axes, and PReLU, from the float model to ONNX."""

import pytest
import torch
from support import onnx_runs
from support.capturing import Function, assert_matches, captured, operators
from support.checks import Net, assert_close, batch_norm, fusions, is_all_int8, noise, quantize
from torch import nn
from torch.nn import functional as F


def exported_snr_db(q, x, folder):
    q.export_onnx(folder / "model.onnx")
    (y,) = onnx_runs.run(onnx_runs.session(folder / "model.onnx"), [x.numpy()])
    return onnx_runs.snr_db(q(x).numpy(), y)


def test_pooling_resizing_and_norms_agree_with_pytorch():
    def body(x):
        return (
            F.max_pool3d(x, (2, 3, 2), (1, 2, 2), (1, 1, 0), ceil_mode=True),
            F.avg_pool3d(x, 3, 2, 1, count_include_pad=False),
            F.avg_pool3d(x[0], (2, 1, 2), divisor_override=3),
            F.adaptive_avg_pool3d(x, (2, 3, 1)),
            F.adaptive_max_pool3d(x, (3, 1, 2)),
            F.interpolate(x, scale_factor=(2, 1.5, 1)),
            F.interpolate(x, size=(7, 3, 4), mode="nearest-exact"),
            F.interpolate(x, scale_factor=2, mode="trilinear"),
            F.interpolate(x, size=(3, 9, 2), mode="trilinear", align_corners=True),
            F.instance_norm(x),
            F.group_norm(x, 2),
        )

    graph = captured(Function(body), noise(2, 4, 5, 6, 7))
    assert "torch" not in operators(graph)
    assert_matches(graph, Function(body), noise(3, 4, 8, 4, 5))


def test_a_unet_is_int8_at_any_size(tmp_path):
    def body(m, x):
        skip = m.norm(m.first(x)).relu()
        low = m.depthwise(m.second(F.max_pool3d(skip, 2)).relu())
        smooth = F.interpolate(low, scale_factor=2, mode="trilinear")
        return m.head(torch.cat([skip, m.up(low), smooth], 1))

    torch.manual_seed(0)
    model = Net(
        body,
        first=nn.Conv3d(1, 8, 3, padding=1),
        norm=batch_norm(8, nn.BatchNorm3d),
        second=nn.Conv3d(8, 16, (3, 1, 3), padding="same"),
        depthwise=nn.Conv3d(16, 16, 3, padding=1, groups=16),
        up=nn.ConvTranspose3d(16, 8, 4, 2, 1),
        head=nn.Conv3d(32, 2, 1),
    )
    q, x = quantize(model, noise(8, 1, 8, 8, 8)), noise(2, 1, 6, 10, 4, seed=1)
    assert is_all_int8(q)
    assert "conv3d+batch_norm+relu" in fusions(q)
    assert_close(model, q, x)
    assert exported_snr_db(q, x, tmp_path) > 30


def prelu(channels):
    module = nn.PReLU(channels)
    nn.init.uniform_(module.weight, -0.5, 1.5)
    return module


def test_prelu_is_an_epilogue(tmp_path):
    def body(m, x):
        x = m.a(m.norm(m.first(x)))
        return m.c(m.head(m.b(m.second(x) + x).mean((2, 3))))

    torch.manual_seed(0)
    layers = {"first": nn.Conv2d(3, 8, 3), "second": nn.Conv2d(8, 8, 1), "head": nn.Linear(8, 5)}
    model = Net(body, a=prelu(8), b=prelu(8), c=prelu(5), norm=batch_norm(8), **layers)
    q, x = quantize(model, noise(64, 3, 6, 6)), noise(4, 3, 6, 7, seed=1)
    assert fusions(q) == ["conv2d+batch_norm+prelu", "conv2d+add+prelu", "mean", "linear+prelu"]
    assert_close(model, q, x)
    assert exported_snr_db(q, x, tmp_path) > 30


@pytest.mark.parametrize("width", [6, 4])
def test_prelu_along_another_axis_than_the_layers_channels(width, tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, width), prelu(6)).eval()
    q, x = quantize(model, noise(32, 6, 5)), noise(3, 6, 5, seed=1)
    assert fusions(q) == ["linear", "prelu"]
    assert_close(model, q, x)
    assert exported_snr_db(q, x, tmp_path) > 30
