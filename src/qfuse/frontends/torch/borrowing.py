"""Lends a user's model to capture, and gives it back as it was."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from qfuse.errors import QfuseError, QfuseWarning


@contextlib.contextmanager
def borrowed(model: nn.Module) -> Iterator[nn.Module]:
    """Inside, the model is in evaluation mode, and its tensors are private copies on the CPU.

    A deep copy would not do: hooks and closures would still reach the original, and some
    models cannot be copied.
    """
    # A script keeps its mode outside its `__dict__`, and a frozen one has none.
    training = [module for module in model.modules() if getattr(module, "training", False)]
    if training:
        warn_of_training()
    copies: dict[int, torch.Tensor] = {}
    try:
        with preserved(model) as holders:
            for holder in holders:
                keys: Any = list(holder) if isinstance(holder, dict) else range(len(holder))
                for key in keys:
                    if isinstance(tensor := holder[key], torch.Tensor):
                        if id(tensor) not in copies:
                            copies[id(tensor)] = private_tensor(tensor)
                        holder[key] = copies[id(tensor)]
            model.eval()
            yield model
    finally:
        for module in training:
            module.training = True


@contextlib.contextmanager
def preserved(model: nn.Module) -> Iterator[list[Any]]:
    """Undoes changes to the modules' attributes and to their lists and dicts, which it gives."""
    states = [vars(module) for module in model.modules()]
    found = [*states, *(v for s in states for v in s.values() if isinstance(v, dict | list))]
    holders: list[Any] = list({id(h): h for h in found if _is_plain(h)}.values())
    contents = [holder.copy() for holder in holders]
    try:
        yield holders
    finally:
        for holder, content in zip(holders, contents, strict=True):
            holder.clear()
            holder.update(content) if isinstance(holder, dict) else holder.extend(content)


def warn_of_training() -> None:
    warnings.warn(
        "The model is in training mode. It is quantized as in evaluation mode, and left as it "
        "was. Call model.eval() first to silence this.",
        QfuseWarning,
        stacklevel=2,
    )


def warn_of_state() -> None:
    warnings.warn(
        "The model updates its buffers when it runs. The quantized model starts every call "
        "from their present values. Pass state as an argument if it must carry over.",
        QfuseWarning,
        stacklevel=2,
    )


def _is_plain(holder: Any) -> bool:
    """Other subclasses, such as frozen mappings, may refuse to be refilled."""
    return type(holder).__module__ in ("builtins", "collections")


def private_tensor(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_meta or nn.parameter.is_lazy(tensor):
        raise QfuseError(
            "The model has weights without values. Load them, or run a lazy model once, first."
        )
    copy = tensor.detach().to("cpu", copy=True)
    return nn.Parameter(copy, requires_grad=False) if isinstance(tensor, nn.Parameter) else copy
