"""A copy of a model that shares no state with it. qfuse never runs or changes the user's own."""

import contextlib
import copy
import functools
import sys
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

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


class TensorCopier:
    """Views of one tensor stay so in their copies: a model may write to one and read another."""

    def __init__(self) -> None:
        self.memories: dict[tuple[int, int, torch.dtype], torch.Tensor] = {}

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        is_plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided
        if not is_plain or tensor.is_meta or tensor.is_quantized or tensor.is_nested:
            return private_tensor(tensor)
        if tensor.is_conj() or tensor.is_neg() or not tensor.numel():
            return private_tensor(tensor)
        storage = tensor.untyped_storage()
        key = storage.data_ptr(), storage.nbytes(), tensor.dtype
        if key not in self.memories:
            whole = tensor.detach().as_strided([storage.nbytes() // tensor.itemsize], [1], 0)
            self.memories[key] = private_tensor(whole)
        view = self.memories[key].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        return view.detach()


class _CopyingTensors(TorchFunctionMode):
    """Takes tensors over from `deepcopy`, which refuses one that training left in a graph."""

    def __init__(self, copy_tensor: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self.copy_tensor = copy_tensor

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__deepcopy__:
            return self.copy_tensor(args[0])
        return func(*args, **(kwargs or {}))


class _Copier:
    """Copies modules, tensors and plain containers itself, since a module may refuse `deepcopy`."""

    def __init__(self, substitutes: Mapping[int, Any]) -> None:
        self.substitutes = substitutes
        self.copies: dict[int, Any] = dict(substitutes)
        # Holding the originals keeps their ids theirs.
        self.originals: list[Any] = []
        self.unfinished: list[tuple[Any, Any]] = []
        self.copy_tensor = TensorCopier()

    def copy(self, item: Any) -> Any:
        """The item's copy, in which objects of other kinds are the original's until `finish`."""
        if id(item) in self.copies:
            return self.copies[id(item)]
        if isinstance(item, torch.Tensor):
            return self._keep(item, self.copy_tensor(item))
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
            with _CopyingTensors(self.copy):
                return copy.deepcopy(item, self.copies)
        except Exception:
            # An object refuses with any kind of exception, and leaves parts half made.
            while len(self.copies) > known:
                self.copies.popitem()
        return self._copy_attributes(item)

    def _copy_attributes(self, item: Any) -> Any:
        """An object that holds a lock may hold state too, which must not be shared with it."""
        kind: Any = type(item)
        package = str(kind.__module__).partition(".")[0]
        is_foreign = package in sys.stdlib_module_names or package == "torch"
        is_plain = kind.__new__ is object.__new__ and not is_foreign
        if not (is_plain or kind is types.SimpleNamespace) or hasattr(kind, "__del__"):
            return item
        if not _attributes(item) or getattr(kind, "__slots__", None):
            return item
        twin = self._keep(item, kind.__new__(kind))
        self._fill(vars(twin), vars(item))
        return twin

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
