"""A copy of a model that shares no state with it. qfuse never runs or changes the user's own."""

import contextlib
import copy
import functools
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from qfuse.errors import QfuseError, warn

# They spread a call of their `module` over devices.
PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)
_DICTS, _SEQUENCES = (dict, OrderedDict, defaultdict), (list, deque)
_CALLABLES = (types.FunctionType, types.MethodType, functools.partial, weakref.ReferenceType)


def evaluation_copy(model: nn.Module, substitutes: Mapping[int, Any] | None = None) -> nn.Module:
    """A private copy in evaluation mode."""
    # A frozen script has no mode.
    if any(getattr(module, "training", False) for module in model.modules()):
        warn_of_training()
    twin = private_copy(model, substitutes)
    # An override of `train` may return nothing.
    twin.eval()
    return twin


def sharing_copy(model: nn.Module) -> nn.Module:
    """A copy with state of its own, and the same weights."""
    return private_copy(model, {id(p): p for p in model.parameters() if is_weight(p)})


def is_weight(tensor: torch.Tensor) -> bool:
    """Whether it is a parameter too large to copy in case it is state, as a small one may be."""
    return isinstance(tensor, nn.Parameter) and tensor.numel() > 2**16


def warn_of_training() -> None:
    warn(
        "The model is in training mode. It is quantized as in evaluation mode, and left as it "
        "was. Call model.eval() first to silence this."
    )


def private_copy(model: nn.Module, substitutes: Mapping[int, Any] | None = None) -> nn.Module:
    """A deep copy on the CPU. `substitutes` has, by `id`, what stands for some of its parts.

    What cannot be copied, a lock or an open file, is shared. Functions that reach into the model,
    as hooks often do, reach into the copy instead.
    """
    copier = _Copier(substitutes or {})
    twin: nn.Module = copier.copy(model)
    copier.finish()
    return twin


def copy_with_caller(model: nn.Module, caller: Any) -> tuple[nn.Module, Any]:
    """A private copy, and a function of the user's that now means the copy by the model."""
    copier = _Copier({})
    twin = copier.copy(model)
    copier.finish()
    return twin, copier.redirected(caller)


def private_tensor(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_meta or nn.parameter.is_lazy(tensor):
        raise QfuseError(
            "The model has weights without values. Load them, or run a lazy model once, first."
        )
    twin = tensor.detach().to("cpu", copy=True)
    return nn.Parameter(twin, requires_grad=False) if isinstance(tensor, nn.Parameter) else twin


class _Copier:
    """Copies modules, tensors and plain containers itself, since a module may refuse `deepcopy`."""

    def __init__(self, substitutes: Mapping[int, Any]) -> None:
        self.substitutes = substitutes
        self.copies: dict[int, Any] = dict(substitutes)
        # Holding the originals keeps their ids theirs.
        self.originals: list[Any] = []
        self.unfinished: list[tuple[Any, Any]] = []

    def copy(self, item: Any) -> Any:
        """The item's copy, in which objects of other kinds are the original's until `finish`."""
        if id(item) in self.copies:
            return self.copies[id(item)]
        if isinstance(item, torch.Tensor):
            return self._keep(item, private_tensor(item))
        if isinstance(item, nn.Module) and not isinstance(item, torch.jit.ScriptModule):
            twin = self._keep(item, object.__new__(type(item)))
            self._fill(vars(twin), vars(item))
            if isinstance(twin, PARALLEL):
                vars(twin)["forward"] = twin.module
            return twin
        if type(item) in (*_DICTS, *_SEQUENCES):
            twin = self._keep(item, item.copy())
            self._fill(twin, twin)
            return twin
        return item

    def _keep(self, item: Any, twin: Any) -> Any:
        self.originals.append(item)
        self.copies[id(item)] = twin
        return twin

    def _fill(self, twin: Any, source: Any) -> None:
        for key, item in _entries(source):
            twin[key] = self.copy(item)
            if twin[key] is item and not isinstance(item, int | float | str | None):
                self.unfinished.append((twin, key))

    def finish(self) -> None:
        """Copies the other objects, and then turns functions toward all the copies."""
        while self.unfinished:
            holder, key = self.unfinished.pop()
            holder[key] = self._copy_object(holder[key])
        for key, twin in list(self.copies.items()):
            if key not in self.substitutes and key != id(self.copies):
                holder = twin if type(twin) in (*_DICTS, *_SEQUENCES) else _attributes(twin)
                for name, item in _entries(holder):
                    if isinstance(item, (*_CALLABLES, tuple)):
                        holder[name] = self.redirected(item)

    def _copy_object(self, item: Any) -> Any:
        # A bare object is a sentinel, known by its identity.
        if type(item) in (object, types.FunctionType, functools.partial, weakref.ref):
            return item
        if (twin := self.copy(item)) is not item:
            return twin
        if type(item) is tuple:
            return tuple(map(self._copy_object, item))
        known = len(self.copies)
        try:
            return copy.deepcopy(item, self.copies)
        except Exception:
            # An object refuses with any kind of exception, and leaves parts half made.
            while len(self.copies) > known:
                self.copies.popitem()
            return item

    def redirected(self, item: Any) -> Any:
        """The item's copy if it has one; a function over the copies if it refers to any."""
        if id(item) in self.copies:
            return self.copies[id(item)]
        if isinstance(item, types.FunctionType):
            return self._redirected_function(item)
        if isinstance(item, types.MethodType):
            return self._rebuilt(item, types.MethodType, item.__func__, item.__self__)
        if isinstance(item, weakref.ReferenceType):
            return self._rebuilt(item, weakref.ref, item())
        if isinstance(item, functools.partial):
            return self._rebuilt(item, _partial, item.func, item.args, *item.keywords.items())
        return self._rebuilt(item, lambda *parts: parts, *item) if type(item) is tuple else item

    def _rebuilt(self, item: Any, make: Any, *parts: Any) -> Any:
        new = [self.redirected(part) for part in parts]
        return item if all(a is b for a, b in zip(new, parts, strict=True)) else make(*new)

    def _redirected_function(self, function: types.FunctionType) -> Any:
        # A function may refer to itself.
        self._keep(function, function)
        scope, code = function.__globals__, function.__code__
        moved = {n: self.copies.get(id(scope[n]), scope[n]) for n in _names(code) if n in scope}
        moved = {name: item for name, item in moved.items() if item is not scope[name]}
        cells = tuple(map(self._redirected_cell, function.__closure__ or ()))
        defaults = function.__defaults__, tuple((function.__kwdefaults__ or {}).items())
        new_defaults = self.redirected(defaults)
        same_cells = all(a is b for a, b in zip(cells, function.__closure__ or (), strict=True))
        if same_cells and new_defaults is defaults and not moved:
            return function
        twin = types.FunctionType(code, scope | moved if moved else scope, closure=cells)
        twin.__defaults__, twin.__kwdefaults__ = new_defaults[0], dict(new_defaults[1])
        self._keep(function, twin)
        vars(twin).update({name: self.redirected(item) for name, item in vars(function).items()})
        return twin

    def _redirected_cell(self, cell: types.CellType) -> types.CellType:
        """Functions that share a variable go on sharing it."""
        if id(cell) not in self.copies:
            with contextlib.suppress(ValueError):  # An empty cell.
                self._keep(cell, self._rebuilt(cell, types.CellType, cell.cell_contents))
        twin: types.CellType = self.copies.get(id(cell), cell)
        return twin


def _entries(holder: Any) -> list[tuple[Any, Any]]:
    return list(holder.items() if isinstance(holder, dict) else enumerate(holder))


def _attributes(item: Any) -> dict[str, Any]:
    attributes = getattr(item, "__dict__", None)
    return attributes if isinstance(attributes, dict) and not isinstance(item, _CALLABLES) else {}


def _partial(function: Any, args: Any, *keywords: tuple[str, Any]) -> Any:
    return functools.partial(function, *args, **dict(keywords))


def _names(code: types.CodeType) -> Iterator[str]:
    """The names that the code, or a function inside it, may look up among its globals."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)
