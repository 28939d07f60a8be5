"""A copy of a model that shares no state with it."""

import copy
import types
from typing import Any

import torch
from torch import nn

from qfuse.frontends.torch.borrowing import private_tensor


def private_copy(model: nn.Module, shared: frozenset[int] = frozenset()) -> nn.Module:
    """A deep copy on the CPU. Tensors whose `id` is in `shared` are not copied.

    What cannot be copied, a lock or an open file, is shared. Closures that reach into the model,
    as hooks often do, reach into the copy instead.
    """
    memo: dict[int, Any] = {}
    for module in model.modules():
        for tensor in own_tensors(module).values():
            memo.setdefault(id(tensor), tensor if id(tensor) in shared else private_tensor(tensor))
    try:
        twin = copy.deepcopy(model, copies := dict(memo))
    except Exception:
        copies = memo | _uncopyable(model, memo)
        twin = copy.deepcopy(model, copies)
    for module in twin.modules():
        holders: list[Any] = [vars(module), module._forward_hooks, module._forward_pre_hooks]
        for holder in holders:
            if isinstance(holder, dict):
                holder.update({key: _rebound(item, copies) for key, item in holder.items()})
    return twin


def own_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """A module's parameters, buffers and other tensor attributes."""
    held = [*module._parameters.items(), *module._buffers.items(), *vars(module).items()]
    return {name: item for name, item in held if isinstance(item, torch.Tensor)}


def _uncopyable(model: nn.Module, memo: dict[int, Any]) -> dict[int, Any]:
    modules = {id(module): module for module in model.modules()}
    found = {}
    for module in modules.values():
        for item in vars(module).values():
            try:
                copy.deepcopy(item, memo | modules)
            except Exception:
                found[id(item)] = item
    return found


def _rebound(item: Any, copies: dict[int, Any]) -> Any:
    """The item, or if it is a closure, one over the copies of what it holds."""
    if not isinstance(item, types.FunctionType) or not item.__closure__:
        return item
    cells = tuple(_copied_cell(cell, copies) for cell in item.__closure__)
    twin = types.FunctionType(item.__code__, item.__globals__, None, item.__defaults__, cells)
    twin.__kwdefaults__ = item.__kwdefaults__
    vars(twin).update(vars(item))
    return twin


def _copied_cell(cell: types.CellType, copies: dict[int, Any]) -> types.CellType:
    try:
        held = cell.cell_contents
    except ValueError:
        return cell
    if isinstance(held, types.MethodType) and id(held.__self__) in copies:
        return types.CellType(types.MethodType(held.__func__, copies[id(held.__self__)]))
    return types.CellType(copies[id(held)]) if id(held) in copies else cell
