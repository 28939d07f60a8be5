"""Every private interface of PyTorch that qfuse uses.

Callers treat a failure inside PyTorch as "this model cannot be traced", and take a slower way. So
each interface is looked up before that can happen, and a missing one is an error of its own.
"""

import contextlib
import operator
import pkgutil
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from qfuse.errors import QfuseError


def _missing(what: object) -> QfuseError:
    return QfuseError(
        f"qfuse needs a private interface that PyTorch {torch.__version__} does not have ({what}). "
        "Upgrade qfuse, or install PyTorch 2.13 or 2.14."
    )


def _find(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise _missing(path.replace(":", ".")) from error


try:
    from torch._ops import HigherOrderOperator, OpOverload
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
    from torch.utils._pytree import (
        tree_flatten,
        tree_flatten_with_path,
        tree_leaves,
        tree_map,
        tree_map_only,
        tree_unflatten,
    )
except ImportError as error:
    raise _missing(error) from error

__all__ = [
    "FakeTensorMode", "HigherOrderOperator", "OpOverload", "TorchDispatchMode", "tree_flatten",
    "tree_flatten_with_path", "tree_leaves", "tree_map", "tree_map_only", "tree_unflatten",
]  # fmt: skip

assert_scalar = _find("torch:ops.aten._assert_scalar.default")
check = _find("torch:_check")
detect_fake_mode = _find("torch._guards:detect_fake_mode")
inline_calls = _find("torch._C:_jit_pass_inline")
is_alias_of = _find("torch._C:_is_alias_of")
make_wrapper_subclass = _find("torch:Tensor._make_wrapper_subclass")
parse_schema = _find("torch._C:parse_schema")
without_torch_function = _find("torch._C:DisableTorchFunction")


def _member(example: object, name: str) -> Callable[[Any], Any]:
    """Reads an attribute that such objects as the example must have."""
    if not hasattr(example, name):
        raise _missing(f"{type(example).__name__}.{name}")
    return operator.attrgetter(name)


_OPERATOR, _MODULE = torch.ops.aten.add.Tensor, torch.nn.Module()
schema = _member(_OPERATOR, "_schema")
# How often a tensor has been written to.
version_of = _member(torch.Tensor, "_version")
children_of = _member(_MODULE, "_modules")
parameters_of = _member(_MODULE, "_parameters")
buffers_of = _member(_MODULE, "_buffers")
_can_decompose = _member(_OPERATOR, "_can_decompose")
_python_kernels, _dispatch_cache = (
    _member(_OPERATOR, n) for n in ("py_kernels", "_dispatch_cache")
)
_hooks = [_member(_MODULE, name) for name in ("_forward_pre_hooks", "_forward_hooks")]


def hooks_of(module: torch.nn.Module) -> list[Any]:
    """Those that run before `forward`, and those after it."""
    return [hooks(module) for hooks in _hooks]


def is_composite(op: Any) -> bool:
    return bool(_can_decompose(op)())


def dynamo_error() -> Any:
    """The base of Dynamo's errors. Dynamo is slow to import."""
    return _find("torch._dynamo.exc:TorchDynamoException")


class Script:
    """The compiled side of a scripted module."""

    def __init__(self, module: Any) -> None:
        self._compiled = _member(module, "_c")(module)

    def _call(self, name: str, *args: Any) -> Any:
        return _member(self._compiled, name)(self._compiled)(*args)

    def attribute(self, name: str) -> Any:
        return self._call("getattr", name)

    def declared_type(self) -> Any:
        return _find("torch._C:ConcreteModuleType.from_jit_type")(self._call("_type"))

    def method(self, name: str) -> Any:
        return self._call("_get_method", name)

    def method_names(self) -> list[str]:
        return list(self._call("_method_names"))


@contextlib.contextmanager
def traced_as(ops: Sequence[Any], kernel: Callable[..., Any]) -> Iterator[None]:
    """Inside, tracing finds the results of these composite operators by calling `kernel`."""
    key = _find("torch._C:DispatchKey.CompositeImplicitAutograd")
    originals = [dict(_python_kernels(op)) for op in ops]
    try:
        for op in ops:
            _python_kernels(op)[key] = kernel
            _dispatch_cache(op).clear()
        yield
    finally:
        for op, original in zip(ops, originals, strict=True):
            _python_kernels(op).clear()
            _python_kernels(op).update(original)
            _dispatch_cache(op).clear()


@contextlib.contextmanager
def outside_tracing() -> Iterator[None]:
    """Inside, operators compute on real tensors, and leave no trace."""
    with _disable_current_modes(), without_torch_function():
        yield


@contextlib.contextmanager
def size_oblivious() -> Iterator[None]:
    """Otherwise every inner size gets a guard that it is not 1, for its strides' sake."""
    _find("torch.fx.experimental._config:backed_size_oblivious")
    with _find("torch.fx.experimental._config:patch")(backed_size_oblivious=True):
        yield


@contextlib.contextmanager
def export_confined() -> Iterator[None]:
    """Keeps to this thread what `torch.export` patches for the whole process while it traces."""
    tracer, trace = "torch.fx.experimental.proxy_tensor:_ModuleStackTracer", "torch.export._trace"
    slow = _find("torch._C:_ConvBackend")
    with (
        # It intercepts every module's calls and attributes, and wraps the functions beside it.
        _by_thread(f"{tracer}.call_module", others=lambda _, m, call, a, k: call(*a, **k)),
        _by_thread(f"{tracer}.getattr", others=lambda _, name, value, cache: value),
        _by_thread("torch.fx._symbolic_trace:_autowrap_check", others=lambda *_: None),
        # It replaces Python's `min` and `max`.
        _by_thread("torch._export.non_strict_utils:_tensor_min_max", others=_builtin),
        # It switches oneDNN off, only so that the choice of a convolution's kernel adds no guards.
        _by_thread(f"{trace}:_ignore_backend_decomps", ours=contextlib.nullcontext),
        _by_thread(
            "torch._C:_select_conv_backend",
            ours=lambda x, weight, *_, **__: slow.Slow3d if weight.dim() == 5 else slow.Slow2d,
        ),
        # Models take other paths when they hear that they are traced.
        _true_only_here(torch.compiler.is_compiling, "_is_compiling_flag"),
        _true_only_here(torch.compiler.is_exporting, "_is_exporting_flag"),
    ):
        yield


def _builtin(*args: Any, real_callable: Any, tensor_callable: Any, **kwargs: Any) -> Any:
    return real_callable(*args, **kwargs)


@contextlib.contextmanager
def _by_thread(path: str, *, ours: Any = None, others: Any = None) -> Iterator[None]:
    """Replaces a function for this thread, or for all others."""
    original, thread = _find(path), threading.get_ident()
    where, _, name = path.replace(":", ".").rpartition(".")
    owner = _find(where)

    def chosen(*args: Any, **kwargs: Any) -> Any:
        replacement = ours if threading.get_ident() == thread else others
        return (replacement or original)(*args, **kwargs)

    setattr(owner, name, chosen)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextlib.contextmanager
def _true_only_here(question: Callable[[], bool], flag: str) -> Iterator[None]:
    """The function's code is replaced, since Dynamo and importers know the function by identity."""
    _find(f"torch.compiler:{flag}")
    thread, code = threading.get_ident(), question.__code__
    question.__defaults__ = (
        lambda: threading.get_ident() == thread and getattr(torch.compiler, flag),
    )
    question.__code__ = (lambda answer: answer()).__code__
    try:
        yield
    finally:
        question.__code__, question.__defaults__ = code, None
