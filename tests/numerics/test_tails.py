"""What detectors, warps and audio models end in: native, from a file, and in ONNX Runtime."""

import numpy as np
import pytest
import torch
from support import onnx_runs
from support.capturing import Function, fixed_capture, operators, randn, reloaded
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

import qfuse
from qfuse.frontends.torch import capture
from qfuse.runtime.executor import Executor

WINDOW, MIXER = torch.hann_window(12), torch.complex(randn(3, 3), randn(3, 3, seed=1))


def classes(x, count):
    """Indices that repeat, and depend on the data."""
    return (x.abs() * 100).long() % count


def changed(x, change):
    y = x.clone()
    change(y)
    return y


def reductions(scatter):
    kinds = ("sum", "prod", "mean", "amax", "amin")
    return [scatter(kind, own) for kind in kinds for own in (True, False)]


def spectrum(x, **options):
    return torch.stft(x.flatten(1), 16, 4, 12, WINDOW, return_complex=True, **options)


def grid(x):
    return x[:, :2, 1:].permute(0, 2, 3, 1) * 1.5


def flow_in_a_volume(x):
    volume = torch.stack([x, x * 2, -x], 2)
    return [F.grid_sample(volume, volume.movedim(1, -1), m, "border", True) for m in MODES[:2]]


MODES, PADDINGS = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")
# Each takes floats of [batch, 3, height, width].
CASES = {
    "rounding": lambda x: [x.floor(), x.ceil(), x.trunc(), x.frac(), x.round(), x.sign()],
    "decimals": lambda x: [x.round(decimals=1), (x * 100).round(decimals=-1)],
    "powers": lambda x: [x.abs() ** 0.3, x.abs() ** x, 10**x, 2**x, x**5, classes(x, 4) ** 7],
    "logarithms": lambda x: [f(x.abs()) for f in (torch.log1p, torch.log2, torch.log10)],
    "angles": lambda x: [x.atan(), (x / 9).asin(), (x / 9).acos(), x.atan2(x.flip(1))],
    "tangent": lambda x: x.sin().tan(),
    "hyperbolic": lambda x: [x.sinh(), x.cosh(), x.asinh(), (x * x + 1).acosh(), x.expm1()],
    "divisions": lambda x: [x % 0.7, x % -0.7, x.fmod(0.7), x // 0.7, x.hypot(x.flip(1))],
    "integer_divisions": lambda x: [
        (x * 9).long().fmod(4), (x * 9).long().div(-4, rounding_mode="trunc"),
    ],
    "bits": lambda x: [classes(x, 50) ^ 21, classes(x, 50) << 3, (x * 90).long() >> classes(x, 5)],
    "products": lambda x: [x.prod(1), x.tanh().cumprod(3), classes(x, 4).cumprod(1)],
    "norms": lambda x: [x.norm(3, 1), x.norm(0, 1), x.var(2, correction=0.5)],
    "distances": lambda x: [torch.cdist(x[:, :2].movedim(1, 3), x[:, 1:].movedim(1, 3), 1)],
    "topk": lambda x: [*x.topk(2, 3), *x.flatten(1).topk(7, largest=False), *x.kthvalue(2, 1)],
    "sort": lambda x: [*x.sort(2), x.round().argsort(dim=3, descending=True, stable=True)],
    "median": lambda x: [*x.median(2), x.median()],
    "nonzero": lambda x: [(x > 1).nonzero(), *torch.where(x[0] < 0), (x > 9).nonzero()],
    "masks": lambda x: [x[x > 0], x[:, :, x[0, 0] > 0], x[x.sum(3) > 0], x.masked_select(x < 0)],
    "after_a_mask": lambda x: [(x[x > 0] * 2).cumsum(0), x[x > 9].sum(), x[x > 0].sort()[0]],
    "constant_mask": lambda x: x[:, torch.tensor([True, False, True])],
    "put_through_a_mask": lambda x: [
        changed(x, lambda y: y.__setitem__(x > 0, x[x > 0].log())),
        changed(x, lambda y: y.__setitem__(x.sum(3) > 0, x[0, 0, 0])),
        x.masked_scatter(x > 0, x.flip(1)),
    ],
    "index_put": lambda x: [
        x.index_put((classes(x[0, 0, 0], 1), classes(x[0, 1, 0], 3)), x[0, 0], accumulate=True),
        changed(x, lambda y: y.__setitem__((slice(None), [2, 0], slice(None), [1, -1]), 7.0)),
    ],
    "scatter": lambda x: [
        x.scatter(1, x.argsort(1)[:, :2], x * 2),
        x.scatter(3, x.argmax(3, keepdim=True), 0.0),
        x.scatter_add(1, classes(x, 3), x),
        x.scatter_add(2, classes(x[0, 0, :, :1], 3).expand_as(x), x),
    ],
    "scatter_reduce": lambda x: reductions(
        lambda kind, own: x.scatter_reduce(1, classes(x, 2), x.flip(1), kind, include_self=own)
    ),
    "index_add": lambda x: [
        x.index_add(2, classes(x[0, 0, :, 0], 3), x, alpha=0.5),
        x.index_fill(1, torch.tensor([1]), -1),
        x.index_copy(1, torch.tensor([2, 0]), x[:, :2]),
    ],
    "counts": lambda x: [F.one_hot(classes(x, 5), 5), classes(x, 9).flatten().bincount()],
    "histc": lambda x: [x.histc(7, -1, 1.5), classes(x, 9).float().histc(6, 0, 5)],
    "unique": lambda x: classes(x, 40).unique(return_inverse=True, return_counts=True),
    "repeats": lambda x: x.repeat_interleave(classes(x[0, 0, 0], 3), 3),
    "diagonals": lambda x: [x.diagonal(1, 3, 2), x.tril(1), x.roll(2, 3), x.unfold(3, 4, 2)],
    "pool_indices": lambda x: [
        *F.max_pool2d(x.round(), (3, 2), 2, 1, (2, 1), ceil_mode=True, return_indices=True),
        *F.max_pool1d(x[0], 3, 1, 1, return_indices=True),
        *F.max_pool3d(x, 2, return_indices=True),
        F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2, output_size=x.shape[2:]),
    ],
    "bicubic": lambda x: [
        F.interpolate(x, scale_factor=2, mode="bicubic"),
        F.interpolate(x, (4, 13), mode="bicubic", align_corners=True),
    ],
    "antialias": lambda x: [F.interpolate(x, (2, 9), mode=m, antialias=True) for m in MODES[::2]],
    "grid_sample": lambda x: [
        F.grid_sample(x, grid(x), mode, padding, corners)
        for mode in MODES[:2] for padding in PADDINGS for corners in (False, True)
    ],
    "cubic_grid": lambda x: [F.grid_sample(x, grid(x), "bicubic", p, False) for p in PADDINGS],
    "grid_sample_3d": flow_in_a_volume,
    "affine_grid": lambda x: [F.affine_grid(x[:, :2, 0, :3], x.shape, c) for c in (False, True)],
    "stft": lambda x: [
        spectrum(x).abs(),
        spectrum(x, center=False, normalized=True, onesided=False).real,
        torch.view_as_real(spectrum(x)[..., :-1]),
    ],
    "istft": lambda x: torch.istft((z := spectrum(x)) * z.abs().tanh(), 16, 4, 12, WINDOW),
    "fft": lambda x: [
        torch.fft.irfft(torch.fft.rfft(x, 4).conj() * 1j, 5),
        torch.fft.ifft(x, dim=2, norm="forward").imag,
        torch.fft.fft2(x, norm="ortho").real,
        torch.fft.irfft2(torch.fft.rfft2(x) + 1, x.shape[-2:]),
    ],
    "complex": lambda x: [
        (torch.polar(x.abs(), x) / torch.complex(x, x.flip(1))).angle(),
        (torch.complex(x, x.flip(1)) ** 1.5).real + torch.complex(x, x.flip(1)).square().log().imag,
        torch.einsum("bchw,cd->bdhw", torch.fft.fft(x), MIXER).abs(),
    ],
    "as_strided": lambda x: [
        x[..., 1:4].as_strided((2, 2), (3, 1)),
        (x.transpose(1, 3) + 1)[:, 1].as_strided((3, 2), (2, 5), 4),
    ],
}  # fmt: skip


def assert_close(actual, expected, tolerance=1e-5):
    for ours, theirs in zip(actual, tree_leaves(expected), strict=True):
        scale = float(theirs.abs().max()) if theirs.is_floating_point() and theirs.numel() else 0
        torch.testing.assert_close(torch.tensor(ours), theirs, rtol=0, atol=tolerance * scale)


def assert_native(function, example, *others):
    """Captured on the example, it gives PyTorch's results on the others too, also as ONNX."""
    model = Function(function)
    graph = reloaded(capture(model, example) if others else fixed_capture(model, example))
    assert "torch" not in operators(graph), [node.reason for node in graph.walk() if node.reason]
    executor, session = Executor(graph), onnx_runs.session(onnx_runs.checked(graph))
    for inputs in (example, *others):
        arrays = [x.numpy() for x in inputs]
        assert_close(executor.run(arrays), function(*inputs))
        assert_close(onnx_runs.run(session, arrays), function(*inputs), 1e-4)


@pytest.mark.parametrize("name", CASES)
def test_operator(name):
    assert_native(CASES[name], (randn(2, 3, 5, 6),))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["sort", "after_a_mask", "scatter", "bicubic", "antialias", "affine_grid", "stft", "fft"],
)
def test_operator_at_other_sizes(name):
    assert_native(CASES[name], (randn(2, 3, 5, 6),), (randn(4, 3, 7, 10),))


def detections(count, seed):
    boxes = randn(count, 4, seed=seed).abs() * 20
    boxes[:, 2:] += boxes[:, :2] + 10
    return boxes, randn(count, seed=seed).sigmoid(), classes(randn(count, seed=seed + 1), 3)


def test_non_maximum_suppression():
    ops = pytest.importorskip("torchvision").ops

    def postprocess(boxes, scores, labels):
        sure = scores > 0.4
        by_class = ops.batched_nms(boxes[sure], scores[sure], labels[sure], 0.3)
        return ops.nms(boxes, scores, 0.5), by_class, boxes[sure][by_class]

    boxes, scores, labels = detections(20, 0)
    others = detections(300, 1), detections(2000, 2), (boxes, scores * 0.1, labels)
    assert_native(postprocess, (boxes, scores, labels), *others)


def test_groups_of_rows_have_a_layer_each():
    pytest.importorskip("transformers.integrations.moe")
    if not hasattr(torch.ops.transformers, "grouped_mm_fallback"):
        pytest.skip("this version of transformers has no such operator")
    weights = randn(4, 8, 12)

    def inputs(*ends):
        return randn(ends[-1], 8), torch.tensor(ends, dtype=torch.int32)

    def grouped(x, ends):
        return torch.ops.transformers.grouped_mm_fallback(x, weights, ends)

    assert_native(grouped, inputs(2, 2, 5, 9), inputs(0, 30, 31, 31))


def test_roi_align():
    ops = pytest.importorskip("torchvision").ops

    def pooled(x, boxes):
        options = [(n, aligned) for n in (-1, 2) for aligned in (False, True)]
        return [ops.roi_align(x, boxes, (2, 3), 0.25, *option) for option in options]

    def inputs(count, *shape):
        images = (torch.arange(count) % shape[0])[:, None]
        return randn(*shape), torch.cat([images, detections(count, 0)[0] - 8], 1)

    assert_native(pooled, inputs(5, 2, 3, 9, 8), inputs(11, 4, 3, 12, 17))


@pytest.mark.parametrize(
    "function", [lambda x, i: x.index_add(0, i, x), lambda x, i: F.one_hot(i, 3) * x]
)
def test_a_write_out_of_range_is_an_error(function):
    executor = Executor(capture(Function(function), (randn(3), torch.tensor([0, 2, 2]))))
    with pytest.raises(qfuse.QfuseError, match="out of range"):
        executor.run([randn(3).numpy(), np.array([0, 3, 2])])


def test_a_complex_result_needs_pytorch_only_to_join_its_parts():
    graph = capture(Function(torch.fft.rfft), (randn(2, 8),))
    (join,) = [node for node in graph.walk() if node.op == "torch"]
    assert "view_as_real" in join.reason
    (actual,) = Executor(reloaded(graph)).run([randn(3, 8).numpy()])
    torch.testing.assert_close(torch.tensor(actual), torch.fft.rfft(randn(3, 8)))


def test_a_quantized_audio_model_is_native_from_its_file(tmp_path):
    def forward(self, wave):
        features = self.layers(spectrum(wave).abs().log1p())
        return features.topk(3).values, features[features.isfinite()]

    torch.manual_seed(0)
    model = Function(
        forward, layers=nn.Sequential(nn.Conv1d(9, 16, 3), nn.ReLU(), nn.Conv1d(16, 4, 1))
    )
    qfuse.quantize(model, [randn(4, 200, seed=seed) for seed in range(4)]).save(tmp_path / "m.qf")
    loaded, wave = qfuse.runtime.load(tmp_path / "m.qf"), randn(3, 333)
    assert "torch" not in operators(loaded.graph)
    with torch.no_grad():
        for ours, theirs in zip(loaded(wave.numpy()), model(wave), strict=True):
            assert onnx_runs.snr_db(theirs.numpy(), ours) > 30
