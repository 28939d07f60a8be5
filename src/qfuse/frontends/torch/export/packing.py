"""Spells the packing and padding of sequences in operators that export can trace."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from qfuse.torch_internals import check


class _PackedSequences(TorchFunctionMode):
    """PyTorch reads a packed sequence's batch size from its data. This remembers it instead."""

    def __init__(self) -> None:
        super().__init__()
        # By the identity of `batch_sizes`, which is held to keep its id.
        self.batches: dict[int, tuple[torch.Tensor, int]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs or torch.compiler.is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "").partition(".")[0]
        if name == "_pack_padded_sequence":
            return self.pack(*args)
        if name == "_pad_packed_sequence" and id(args[1]) in self.batches:
            return self.pad(*args)
        if name == "__getitem__" and id(args[0]) in self.batches and _is_zero(args[1]):
            return self.batches[id(args[0])][1]
        return func(*args)

    def pack(self, x: torch.Tensor, lengths: torch.Tensor, batch_first: bool) -> Any:
        x = x.transpose(0, 1) if batch_first else x
        check(lengths.shape[0] == x.shape[1])
        lengths = _checked(lengths, x.shape[0])
        steps, rows = lengths.amax().item(), lengths.sum().item()
        for condition in (steps >= 1, steps <= x.shape[0], rows >= 1):
            check(condition)
        batch_sizes = (torch.arange(steps)[:, None] < lengths).sum(1)
        ends, positions = batch_sizes.cumsum(0), torch.arange(rows)
        step = torch.searchsorted(ends, positions, right=True)
        self.batches[id(batch_sizes)] = batch_sizes, x.shape[1]
        return x[step, positions - (ends - batch_sizes)[step]], batch_sizes

    def pad(self, data: torch.Tensor, batch_sizes: torch.Tensor, *options: Any) -> Any:
        batch_first, value, steps = options
        members = torch.arange(self.batches[id(batch_sizes)][1])
        lengths = (members < batch_sizes[:, None]).sum(0)
        running = torch.arange(steps)[:, None] < lengths
        counts = running.sum(1, keepdim=True)
        sources = (counts.cumsum(0) - counts + members) * running
        if batch_first:
            running, sources = running.T, sources.T
        mask = running[(..., *[None] * (data.dim() - 1))]
        return data[sources].masked_fill(~mask, value), lengths


def _is_zero(index: Any) -> bool:
    return type(index) is int and index == 0


def _checked(lengths: torch.Tensor, steps: int) -> torch.Tensor:
    """The lengths. Those that PyTorch refuses, as empty or unsorted, give an index out of range."""
    members = torch.arange(lengths.shape[0])
    before = lengths[(members - 1).clamp(min=0)]
    valid = (lengths >= 1) & (lengths <= before) & (lengths <= steps)
    return lengths[torch.where(valid, members, members + lengths.shape[0])]


def _check_padded(layer: nn.RNNBase, x: torch.Tensor, state: Any, batch_sizes: Any) -> None:
    if batch_sizes is None:
        type(layer).check_forward_args(layer, x, state, batch_sizes)


@contextlib.contextmanager
def traceable_packing(model: nn.Module) -> Iterator[None]:
    """A GRU also checks its state against a packed sequence with `int`, which would fix the batch
    size. That is left to the graph."""
    with contextlib.ExitStack() as stack:
        for layer in model.modules():
            if isinstance(layer, nn.RNNBase):
                vars(layer)["check_forward_args"] = functools.partial(_check_padded, layer)
                stack.callback(vars(layer).pop, "check_forward_args")
        with _PackedSequences():
            yield
