"""What makes an ExportedProgram or a ScriptModule an ordinary module, for export to trace anew.

Every kind of model then gets the same dynamic sizes, the same checks and the same graph.
"""

import contextlib
import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx, nn

from qfuse.frontends.torch.copying import TensorCopier
from qfuse.torch_internals import schema

_MODULE_KEY = "qfuse_module"


class Replay(nn.Module):
    """A module in evaluation mode, with its own copy of the tensors and a given signature."""

    def __init__(
        self,
        signature: inspect.Signature,
        tensors: Iterable[tuple[str, Any]],
        path: str = "",
        copier: TensorCopier | None = None,
    ) -> None:
        super().__init__()
        copier = copier or TensorCopier()
        self.training = False
        self.slots: dict[str, str] = {}
        slots_by_identity: dict[int, str] = {}
        for name, tensor in list(tensors):
            if id(tensor) not in slots_by_identity:
                # If calls change the buffer, this names its state. The underscore keeps it
                # apart from the attributes of this class.
                slot = name.removeprefix(f"{path}.").replace(".", "_") + "_"
                while hasattr(self, slot):
                    slot += "_"
                slots_by_identity[id(tensor)] = slot
                self.register_buffer(slot, copier(tensor).detach())
            self.slots[name] = slots_by_identity[id(tensor)]

        def forward(*args: Any, **kwargs: Any) -> Any:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            return self.replay(bound.arguments)

        forward.__signature__ = signature  # type: ignore[attr-defined]
        self.forward = forward

    def tensors(self) -> dict[str, torch.Tensor]:
        return {name: getattr(self, slot) for name, slot in self.slots.items()}

    def replay(self, arguments: Mapping[str, Any]) -> Any:
        raise NotImplementedError


@contextlib.contextmanager
def in_module(path: str) -> Iterator[None]:
    """Marks the operators traced inside as run by the original's submodule of this name."""
    with contextlib.ExitStack() as stack:
        if not fx.traceback.has_preserved_node_meta():
            stack.enter_context(fx.traceback.preserve_node_meta())
        stack.enter_context(fx.traceback.annotate({_MODULE_KEY: path}))
        yield


def replayed_module(node: fx.Node) -> str | None:
    path: str | None = node.meta.get("custom", {}).get(_MODULE_KEY)
    return path


def training_flag(op: Any, args: Sequence[Any]) -> int | None:
    """Where a recorded call says that it trains, if `eval()` would have changed that."""
    named = dict(zip((argument.name for argument in schema(op).arguments), args, strict=False))
    if "running_mean" in named and named["running_mean"] is None:
        return None
    flags = ("train", "training", "use_input_stats") if "running_mean" in named else ("train",)
    return next((i for i, name in enumerate(named) if name in flags and named[name] is True), None)


def as_in_evaluation(op: Any, args: Sequence[Any]) -> list[Any]:
    flag = training_flag(op, args)
    return [False if index == flag else arg for index, arg in enumerate(args)]
