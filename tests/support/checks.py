"""Quantizes tiny PyTorch models, and holds the result against the float model."""

import warnings

import torch
from support.snr import snr_db
from torch import nn
from torch.utils._pytree import tree_leaves

import qfuse
from qfuse import ops


class Net(nn.Module):
    """`Net(lambda m, x: m.conv(x) + x, conv=...)`, in evaluation mode."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            is_buffer = isinstance(part, torch.Tensor) and not isinstance(part, nn.Parameter)
            self.register_buffer(name, part) if is_buffer else setattr(self, name, part)
        self.eval()

    def forward(self, *args):
        return self.function(self, *args)


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def batch_norm(channels, kind=nn.BatchNorm2d, **options):
    """One whose statistics and affine terms are far from the identity."""
    module = kind(channels, **options)
    for tensor in (module.weight, module.running_var):
        if tensor is not None:
            nn.init.uniform_(tensor, 0.5, 2)
    for tensor in (module.bias, module.running_mean):
        if tensor is not None:
            nn.init.normal_(tensor, std=0.5)
    return module.eval()


def assert_close(model, quantized, *args, least_db=30):
    """Each output is the float model's within quantization error; others than floats exactly."""
    with torch.no_grad():
        expected = tree_leaves(model(*[argument.clone() for argument in args]))
    actual = tree_leaves(quantized(*args))
    for index, (wanted, got) in enumerate(zip(expected, actual, strict=True)):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), f"output {index}"
        if wanted.is_floating_point():
            finite = wanted.isfinite()
            assert torch.equal(got[~finite], wanted[~finite]), f"output {index}"
            assert snr_db(wanted[finite], got[finite]) >= least_db, f"output {index}"
        else:
            assert torch.equal(got, wanted), f"output {index}"


def quantize(model, *args, **settings):
    """Calibrates on the one batch `args`."""
    return _verified(model, [args], settings)


def checked(model, *args, least_db=30, **settings):
    """The quantized model, which gave no warning and is close to the float one on `args`.

    Calibration sees other samples from the same distribution, and never `args` itself.
    """
    generator = torch.Generator().manual_seed(0)
    batches = [tuple(_resampled(x, generator) for x in args) for _ in range(8)]
    with warnings.catch_warnings():
        warnings.simplefilter("error", qfuse.QfuseWarning)
        quantized = _verified(model, batches, settings)
    assert_close(model, quantized, *args, least_db=least_db)
    return quantized


def _resampled(batch, generator):
    """New samples, whose elements each come from the same place in one of the batch's."""
    return batch.gather(0, torch.rand(batch.shape, generator=generator).argsort(0))


def _verified(model, batches, settings):
    recipe = qfuse.Recipe(**settings)
    quantized = qfuse.quantize(model, batches, inputs=lambda batch: batch, recipe=recipe, threads=1)
    for graph in quantized.graphs.values():
        ops.verify(graph)
    return quantized


def layers(quantized):
    """The report's steps, less those that only convert between floats and codes."""
    steps = quantized.report().to_dict()["layers"]
    return [step for step in steps if not step["ops"][0].endswith(("quantize", "quantize_rows"))]


def fusions(quantized):
    return ["+".join(step["ops"]) for step in layers(quantized)]


def is_all_int8(quantized):
    return all((s["precision"], s["engine"]) == ("int8", "native") for s in layers(quantized))
