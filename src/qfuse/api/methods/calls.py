"""Puts graphs in the place of a submodule's `forward`."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from qfuse.api.methods.watch import Watch, changed_script, publish_state
from qfuse.api.standing_in import reset_methods
from qfuse.api.tensors import flat_inputs
from qfuse.errors import QfuseError
from qfuse.frontends.torch.errors import summary
from qfuse.frontends.torch.snapshots import Attribute
from qfuse.ir import Array, Graph
from qfuse.ops import bind_inputs
from qfuse.runtime.stream import Stream, initial_state


class Override:
    """Stands for `forward` on one module, which keeps its class, attributes and hooks."""

    def __init__(self, name: str, module: nn.Module) -> None:
        self.name, self.module, self.float_forward = name, module, module.forward
        self.__wrapped__ = module.forward  # For `inspect.signature`.
        self._attribute = Attribute(name, "forward", vars(module))
        self._own = self._attribute.get()
        self._attribute.set(self)
        self._watch: Watch | None = None

    def start_watching(self) -> None:
        """Takes the module, as it is now, for what its graphs compute."""
        self._watch = Watch(self.module)

    def change(self, graphs: Iterable[Graph]) -> str:
        """Why the graphs do not hold for the module any more. Empty if they do."""
        attribute = self._watch.first_change() if self._watch else None
        if attribute and any(graph.state for graph in graphs):
            raise changed_script(self.name, attribute)
        return f"Other code changes its attribute {attribute!r}." if attribute else ""

    def run_float(self, args: Any, kwargs: Any, change: str = "") -> Any:
        """What the module itself sets, such as a cache, is no change by other code."""
        result = self.float_forward(*args, **kwargs)
        if not change:
            self.start_watching()
        return result

    def publish(self, stream: Stream) -> None:
        if stream.graph.state:
            publish_state(self.module, stream)
            self.start_watching()

    def follow_resets(self, stream: Stream) -> None:
        """Makes the module's methods that start a new stream do so for its graph too."""
        for name in reset_methods(stream.graph):

            def both(method: Callable[[], Any] = getattr(self.module, name)) -> Any:  # noqa: B008
                stream.reset()
                result = method()
                self.start_watching()
                return result

            vars(self.module)[name] = both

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
