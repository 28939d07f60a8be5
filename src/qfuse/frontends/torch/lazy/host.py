"""The private copy of a model whose Python runs around the segments."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from qfuse.frontends.torch.copying import is_weight, private_copy
from qfuse.frontends.torch.eager import without_dynamo
from qfuse.frontends.torch.isolation import own_random_numbers
from qfuse.frontends.torch.lazy.recorder import Recorder, Runner
from qfuse.frontends.torch.lazy.tape import CallSite, Result, Tape, digest
from qfuse.frontends.torch.tensors import digests, float_type
from qfuse.torch_internals import buffers_of, parameters_of, tree_leaves, tree_map, version_of

_CURRENT = threading.local()


@dataclass
class Run:
    """One call of the model. As a runner it computes each tape in PyTorch, and keeps it."""

    tapes: list[Tape] = field(default_factory=list)
    result: Any = None
    answers: list[tuple[str, Any]] = field(default_factory=list)
    left_to_torch: list[tuple[str, str]] = field(default_factory=list)
    changed_arguments: bool = False

    def run(self, tape: Tape, wanted: set[Result]) -> Mapping[Result, torch.Tensor]:
        self.tapes.append(tape)
        return tape.replay(wanted)

    def miss(self, tape: Tape) -> None:
        """Cannot happen: everything that is wanted is computed."""


class Host:
    """Runs a copy of the model in evaluation mode and in float32.

    `state` names the tensors that the model changes when it runs. All others are weights, which
    graphs hold as constants. `compiles` is set once the model is seen to use `torch.compile`, as
    `torch.cond` does.
    """

    def __init__(self, model: nn.Module, state: Iterable[str] = ()) -> None:
        self.module = private_copy(model)
        self.float_type = getattr(torch, float_type([*model.parameters(), *model.buffers()]))
        self.state = set(state)
        self.compiles = False
        self.module.eval()
        for name, module in self.module.named_modules():
            for tensor in own_tensors(module).values():
                # A float32 model may keep a sum in float64, so that it does not drift.
                is_wider = (tensor.dtype, self.float_type) == (torch.float64, torch.float32)
                if tensor.is_floating_point() and not is_wider:
                    tensor.data = tensor.data.float()
            if not isinstance(module, torch.jit.ScriptModule):
                module.register_forward_pre_hook(functools.partial(_enter, name), prepend=True)
                module.register_forward_hook(_leave, always_call=True)
        self._index()

    def _index(self) -> None:
        self.modules = dict(self.module.named_modules())
        self.tensors = _named_tensors(self.modules)
        self._names = {id(t): name for name, t in reversed(self.tensors.items())}
        self._weights = {key: name for key, name in self._names.items() if name not in self.state}

    def __getstate__(self) -> dict[str, Any]:
        self._learn_replaced()
        return {name: getattr(self, name) for name in ("module", "float_type", "state", "compiles")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._index()

    def clone(self, *, share_buffers: bool = True) -> Host:
        """A host with its own state, and the same weights."""
        self._learn_replaced()
        shared = set(self._weights)
        if not share_buffers:
            shared &= {
                id(parameter) for parameter in self.module.parameters() if is_weight(parameter)
            }
        twin = Host.__new__(Host)
        module = private_copy(
            self.module, {id(t): t for t in self.tensors.values() if id(t) in shared}
        )
        twin.__setstate__({**self.__getstate__(), "module": module, "state": set(self.state)})
        return twin

    def call(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        runner: Runner | None = None,
        script: Iterable[tuple[str, Any]] = (),
    ) -> Run:
        """Calls the model on copies of the tensors. Without a `runner`, it runs in PyTorch."""
        run = Run()
        recorder = Recorder(runner or run, self._weights, script, is_watchful=runner is None)
        # Dynamo cannot trace the recorder.
        stance = without_dynamo() if self.compiles or runner is None else contextlib.nullcontext()
        with stance, torch.inference_mode(False), torch.no_grad(), _listening(recorder):
            args, kwargs = tree_map(_own_copy, (tuple(args), dict(kwargs)))
            given = [(t, version_of(t)) for t in tree_leaves((args, kwargs)) if torch.is_tensor(t)]
            run.result = recorder.call(self.module, args, kwargs)
        self.compiles |= recorder.met_dynamo
        if self.float_type is not torch.float32:
            run.result = tree_map(self._in_float_type, run.result)
        run.answers, run.left_to_torch = recorder.answers, list(recorder.left_to_torch)
        run.changed_arguments = any(version_of(tensor) != version for tensor, version in given)
        self.learn_state(recorder.changed_weights)
        if runner is None:
            self._learn_replaced()
        return run

    def rehearse(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        script: Iterable[tuple[str, Any]] = (),
    ) -> Run:
        """A call that leaves no trace in the model, and tells which tensors are its state."""
        twin = self.clone(share_buffers=False)
        before = {name: (tensor, version_of(tensor)) for name, tensor in twin.tensors.items()}
        with own_random_numbers():
            run = twin.call(args, kwargs, script=script)
        after = _named_tensors(twin.modules)
        self.learn_state(
            name
            for name, (tensor, version) in before.items()
            if after.get(name) is not tensor or version_of(tensor) != version
        )
        return run

    def _learn_replaced(self) -> None:
        """A tensor that a call has assigned to an attribute is no weight."""
        now = _named_tensors(self.modules)
        self.learn_state(name for name in now if now[name] is not self.tensors.get(name))

    def learn_state(self, names: Iterable[str]) -> None:
        if fresh := set(names) - self.state:
            self.state = self.state | fresh
            self._weights = {k: name for k, name in self._names.items() if name not in self.state}

    def _in_float_type(self, item: Any) -> Any:
        is_float = isinstance(item, torch.Tensor) and item.dtype is torch.float32
        return item.to(self.float_type) if is_float else item

    def written_numbers(self, site: CallSite) -> Collection[Any]:
        """The numbers in the code that made a call, and in its module's attributes."""
        attributes = vars(self.modules[site.module]).values()
        written = [*(site.code.co_consts if site.code else ()), *attributes]
        flat = [x for item in written for x in (item if isinstance(item, tuple | list) else [item])]
        return {item for item in flat if isinstance(item, int | float)}

    def weight_digests(self) -> dict[str, str]:
        """What tells this model from any other."""
        return digests({n: tensor for n, tensor in self.tensors.items() if n not in self.state})

    def code_digest(self) -> str:
        """Changes with the instructions of the model's own `forward` methods."""
        classes = {type(module) for module in self.modules.values()}
        forwards = [
            vars(c).get("forward") for c in classes if not c.__module__.startswith("torch.")
        ]
        return digest(sorted(f.__code__.co_code for f in forwards if hasattr(f, "__code__")))


def own_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """A module's parameters, buffers and other tensor attributes."""
    held = [*parameters_of(module).items(), *buffers_of(module).items(), *vars(module).items()]
    return {name: item for name, item in held if isinstance(item, torch.Tensor)}


def _named_tensors(modules: Mapping[str, nn.Module]) -> dict[str, torch.Tensor]:
    return {
        f"{prefix}.{name}".lstrip("."): tensor
        for prefix, module in modules.items()
        for name, tensor in own_tensors(module).items()
    }


def _own_copy(item: Any) -> Any:
    if not isinstance(item, torch.Tensor):
        return item
    dtype = torch.float32 if item.is_floating_point() else item.dtype
    return item.detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)


@contextlib.contextmanager
def _listening(recorder: Recorder) -> Iterator[None]:
    outer, _CURRENT.modules = getattr(_CURRENT, "modules", None), recorder.modules
    try:
        yield
    finally:
        _CURRENT.modules = outer


def _enter(name: str, *ignored: Any) -> None:
    if modules := getattr(_CURRENT, "modules", None):
        modules.append(name)


def _leave(*ignored: Any) -> None:
    if modules := getattr(_CURRENT, "modules", None):
        modules.pop()
