"""Puts graphs in the place of a submodule's `forward`."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from qfuse.api.standing_in import reset_methods
from qfuse.api.tensors import flat_inputs
from qfuse.errors import QfuseError
from qfuse.frontends.torch.errors import summary
from qfuse.frontends.torch.snapshots import Attribute
from qfuse.ir import Array, Graph
from qfuse.ops import bind_inputs
from qfuse.runtime.stream import initial_state


class Override:
    """Stands for `forward` on one module, which keeps its class, attributes and hooks."""

    def __init__(self, name: str, module: nn.Module) -> None:
        self.name, self.float_forward = name, module.forward
        self.__wrapped__ = module.forward  # For `inspect.signature`.
        self._attribute = Attribute(name, "forward", vars(module))
        self._own = self._attribute.get()
        self._attribute.set(self)

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        self._attribute.set(self._own)
        try:
            yield
        finally:
            self._attribute.set(self)


def arrays_for(graph: Graph, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Array]:
    """The call as the graph's inputs. Raises unless the graph was captured for such a call."""
    changed = graph.metadata.get("qfuse.changed_defaults", ())
    for parameter in graph.signature.parameters[len(args) :]:
        if parameter.name in changed and parameter.name not in kwargs:
            raise QfuseError(f"The argument {parameter.name!r} was given in calibration.")
    arrays = flat_inputs(graph, args, kwargs)
    bind_inputs(graph, [*arrays, *initial_state(graph, arrays)])
    return arrays


def follow_resets(module: nn.Module, graph: Graph, reset: Callable[[], None]) -> None:
    """Makes the module's methods that start a new stream do so for its graph too."""
    for name in reset_methods(graph):

        def both(method: Callable[[], Any] = getattr(module, name)) -> Any:  # noqa: B008
            reset()
            return method()

        vars(module)[name] = both


def run_call(call: Callable[[Any, Any], Any], model: nn.Module, batch: Any) -> Any:
    try:
        with torch.no_grad():
            return call(model, batch)
    except QfuseError:
        raise
    except Exception as error:
        raise QfuseError(
            f"`call` fails on the float model: {summary(error)}. It gets the model and one item "
            "of the data, as in call=lambda model, batch: model.encode(batch)."
        ) from error
