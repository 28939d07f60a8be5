"""Keeps sizes free that tracing would fix for no good reason, and their expressions short."""

import contextlib
import functools
import inspect
import itertools
import math
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from qfuse.torch_internals import check, traced_as

RECURRENT = ("gru", "lstm", "rnn_relu", "rnn_tanh")
_MOST_TERMS = 80
_NEAREST_FRAMES, _TORCHVISION_BOXES = 6, "torchvision.ops.boxes"
_SAMPLE_SIZES = (224, 225, 243, 299, 320, 341, 389, 448, 513, 601, 678, 757, 911, 1000)
_POOLS = frozenset(f"{kind}_pool{rank}d" for kind in ("avg", "max") for rank in (1, 2, 3))


class SizesTooComplex(Exception):
    """SymPy would take minutes over the rest of the model. It is traced with fewer sizes free."""


class PlainSizes(TorchFunctionMode):
    """Respells the calls that would fix a size, or make its expression grow layer by layer."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "").partition(".")[0]
        # A kernel size must be a plain number, which `avg_pool2d(x, x.shape[2:])` would make it.
        if name in _POOLS and _spans_map(int(name[-2]), *args, **kwargs):
            return getattr(functional, f"adaptive_{name}")(args[0], 1)
        if name == "pad" and len(args) > 1:
            args = (args[0], _plain_padding(args[0].shape, list(args[1])), *args[2:])
        if name in ("affine_grid", "affine_grid_generator"):
            return _affine_grid(*args, **kwargs)
        if name in ("numel", "max") and _in_batched_nms():
            # Its branches on the number of boxes agree, but for the largest of no coordinates.
            return 1 if name == "numel" else functional.pad(args[0].flatten(), (0, 1)).max()
        result = func(*args, **kwargs)
        if isinstance(result, torch.Tensor):
            for size in result.shape:
                if isinstance(size, torch.SymInt) and _terms(size.node.expr) > _MOST_TERMS:
                    raise SizesTooComplex
        return result


def _affine_grid(theta: torch.Tensor, size: Sequence[Any], align_corners: Any = None) -> Any:
    """PyTorch's own fixes the sizes, and has a matrix product that would be rounded to int8."""
    rank = len(size) - 2
    columns = theta.reshape(theta.shape[0], *[1] * rank, rank, rank + 1).unbind(-1)
    grid = columns[rank]
    for index, n in enumerate(reversed(size[2:])):
        centred = 2 * torch.arange(n, dtype=theta.dtype) + (1 - n)
        span = torch.sym_max(n - bool(align_corners), 1)
        grid = grid + (centred / span)[:, *[None] * (index + 1)] * columns[index]
    return grid


def _in_batched_nms() -> bool:
    """torchvision's `batched_nms` is plain Python, so it is known only by its frame."""
    frames = itertools.islice(traceback.walk_stack(inspect.currentframe()), _NEAREST_FRAMES)
    return any(
        "batched_nms" in frame.f_code.co_name and frame.f_globals["__name__"] == _TORCHVISION_BOXES
        for frame, _ in frames
    )


@functools.lru_cache(maxsize=1024)
def _terms(expression: Any) -> int:
    return 1 + sum(map(_terms, expression.args))


def _plain_padding(shape: Sequence[Any], sides: list[Any]) -> list[Any]:
    """Padding up to a multiple, as TensorFlow's "same" is, spelt so that the old size cancels."""
    for index, size in zip(range(0, len(sides) - 1, 2), reversed(shape), strict=False):
        padded = size + sides[index] + sides[index + 1]
        if isinstance(sides[index + 1], torch.SymInt) and (found := _rounding(size, padded)):
            multiple, extra = found
            plain = multiple * ((size + multiple - 1) // multiple) + extra
            # The second comparison becomes a guard, so a wrong guess cannot give a wrong result.
            if plain.node.hint == padded.node.hint and plain == padded:
                sides[index + 1] = plain - size - sides[index]
    return sides


def _rounding(size: Any, padded: Any) -> tuple[int, int] | None:
    """Guesses `m` and `c` in `padded = m * ceil(size / m) + c`, from a few samples."""
    if not isinstance(size, torch.SymInt) or not isinstance(padded, torch.SymInt):
        return None
    symbols = padded.node.expr.free_symbols
    if len(symbols) != 1 or symbols != size.node.expr.free_symbols or not size.node.has_hint():
        return None
    samples = [
        [
            int(n.node.expr.xreplace(dict.fromkeys(symbols, sympy.Integer(k))))
            for n in (size, padded)
        ]
        for k in _SAMPLE_SIZES
    ]
    multiple = math.gcd(*(after - samples[0][1] for _, after in samples)) or 1
    extras = {after - multiple * -(-before // multiple) for before, after in samples}
    return (multiple, extras.pop()) if len(extras) == 1 else None


def _spans_map(rank: int, *args: Any, **kwargs: Any) -> bool:
    """Whether the window is the whole map, of a dynamic size, with no option that would matter."""
    named = dict(zip(("input", "kernel_size", "stride", "padding"), args, strict=False)) | kwargs
    sides, padding = (_listed(named.get(key, 0), rank) for key in ("kernel_size", "padding"))
    if not args or any(padding) or not any(isinstance(side, torch.SymInt) for side in sides):
        return False
    # The seventh is an average's divisor. A dilated window of this size would not fit.
    if named.get("divisor_override") or any(args[6:]):
        return False
    return sides == list(args[0].shape[-rank:])


def _listed(sizes: Any, rank: int) -> list[Any]:
    listed = list(sizes) if isinstance(sizes, list | tuple) else [sizes]
    return listed * (rank // len(listed))


def recurrent_shapes(x: torch.Tensor, *rest: Any) -> tuple[torch.Tensor, ...]:
    """Results of the shapes that `torch.lstm` and its kin give, on padded or packed sequences."""
    packed = x.dim() == 2
    state, bidirectional = (rest[1], rest[-1]) if packed else (rest[0], rest[-2])
    states = state if isinstance(state, list | tuple) else [state]
    for initial in () if packed else states:
        check(initial.shape[1] == x.shape[0 if rest[-1] else 1])
    features = states[0].shape[-1] * (2 if bidirectional else 1)
    return x.new_empty((*x.shape[:-1], features)), *(s.new_empty(s.shape) for s in states)


def _pooled_line(x: torch.Tensor, *window: Any, **options: Any) -> torch.Tensor:
    pooled: torch.Tensor = torch.ops.aten.max_pool1d_with_indices(x, *window, **options)[0]
    return pooled


@contextlib.contextmanager
def dynamic_lengths() -> Iterator[None]:
    """PyTorch would fix the length that an LSTM or a GRU unrolls, and that `max_pool1d` takes."""
    packets = [getattr(torch.ops.aten, name) for name in RECURRENT]
    layers = [overload for packet in packets for overload in (packet.input, packet.data)]
    pools = [torch.ops.aten.max_pool1d.default]
    with traced_as(layers, recurrent_shapes), traced_as(pools, _pooled_line):
        yield
