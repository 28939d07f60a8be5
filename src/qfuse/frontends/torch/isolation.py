"""Keeps capture from disturbing other threads, and from leaving anything changed."""

import contextlib
import logging
import os
import threading
from collections.abc import Iterator
from typing import Any

import torch

from qfuse.errors import held_warnings, warn
from qfuse.torch_internals import TorchDispatchMode, schema

_lock = threading.RLock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    # The thread that holds it does not exist in the child.
    os.register_at_fork(after_in_child=_renew_lock)


@contextlib.contextmanager
def one_tracer() -> Iterator[None]:
    """PyTorch's tracers and dispatch modes save and restore globals, so threads must take turns."""
    with _lock:
        yield


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """The setting of one capture.

    The model is run and traced several times. PyTorch's notes on that are not for the user, and
    each of our own is given once, at the end.
    """
    with one_tracer(), held_warnings() as messages, _without_logs():
        yield
    for message in messages:
        warn(message)


@contextlib.contextmanager
def _without_logs() -> Iterator[None]:
    """Drops what this thread logs."""
    thread = threading.get_ident()
    loggers = [logging.root, *logging.root.manager.loggerDict.copy().values()]
    handlers = {handler for logger in loggers for handler in getattr(logger, "handlers", ())}
    handlers |= {logging.lastResort} - {None}

    def from_elsewhere(record: logging.LogRecord) -> bool:
        return threading.get_ident() != thread

    for handler in handlers:
        handler.addFilter(from_elsewhere)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(from_elsewhere)


@contextlib.contextmanager
def own_random_numbers() -> Iterator[None]:
    """Inside, operators draw the same numbers each time, and none from the global generator.

    To save and restore that generator would make other threads draw their numbers twice.
    """
    with one_tracer(), _OwnGenerator():
        yield


class _OwnGenerator(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.generator = torch.Generator().manual_seed(0)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_random = torch.Tag.nondeterministic_seeded in getattr(func, "tags", ())
        if is_random and _lacks_generator(func.overloadpacket, args, kwargs):
            return func.overloadpacket(*args, **kwargs | {"generator": self.generator})
        return func(*args, **kwargs)


def _lacks_generator(packet: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the operator takes a generator, and this call gives it none."""
    schemas = (schema(getattr(packet, overload)) for overload in packet.overloads())
    takes = any(argument.name == "generator" for s in schemas for argument in s.arguments)
    return takes and not any(isinstance(x, torch.Generator) for x in (*args, *kwargs.values()))
