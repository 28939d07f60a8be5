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
    modules = list(model.modules())
    # A script keeps its mode outside its `__dict__`, and a frozen one has none.
    training = [module for module in modules if getattr(module, "training", False)]
    if training:
        warn_of_training()
    states = [vars(module) for module in modules]
    holders = [*states, *(v for s in states for v in s.values() if isinstance(v, dict | list))]
    saved = [(holder, holder.copy()) for holder in holders if _is_plain(holder)]
    copies: dict[int, torch.Tensor] = {}
    try:
        for holder, _ in saved:
            for key, item in list(
                holder.items() if isinstance(holder, dict) else enumerate(holder)
            ):
                if isinstance(item, torch.Tensor):
                    if id(item) not in copies:
                        copies[id(item)] = private_tensor(item)
                    holder[key] = copies[id(item)]
        model.eval()
        yield model
    finally:
        for holder, content in saved:
            holder.clear()
            holder.update(content) if isinstance(holder, dict) else holder.extend(content)
        for module in training:
            module.training = True


def warn_of_training() -> None:
    warnings.warn(
        "The model is in training mode. It is quantized as in evaluation mode, and left as it "
        "was. Call model.eval() first to silence this.",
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
