"""Notices when other code changes a submodule, whose graph holds its attributes as constants."""

import itertools
import operator
from typing import Any

import torch
from torch import nn

from qfuse.errors import QfuseError
from qfuse.frontends.torch.snapshots import Attribute, Snapshot
from qfuse.runtime.stream import Stream
from qfuse.torch_internals import buffers_of

# Weight normalization and pruning compute a weight from such parameters, in a hook.
_SOURCES = ("_g", "_orig")


class Watch(Snapshot):
    """A submodule as its graph knows it."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module, elements=False)
        self._module, self._known = module, self._values()

    def _values(self) -> list[Any]:
        return list(itertools.chain.from_iterable(held.values() for _, held, _ in self._holders))

    def first_change(self) -> str | None:
        """The name of an attribute that differs. Every call asks, so identities are tried first."""
        values = self._values()
        if len(values) == len(self._known) and all(map(operator.is_, values, self._known)):
            changed = [attribute for attribute, content in self._contents if content.has_changed()]
        else:
            changed = self.changed()
        name = next((a.name for a in changed if not self._is_derived(a)), None)
        if name is None:
            self._known = values
        return name

    def _is_derived(self, attribute: Attribute) -> bool:
        return any(hasattr(self._module, attribute.name + suffix) for suffix in _SOURCES)


def publish_state(module: nn.Module, stream: Stream) -> None:
    """Puts a script's state in its attributes, where the code around it may read it."""
    for slot, array in zip(stream.graph.state, stream.state or (), strict=False):
        for holder in (vars(module)["attributes"], buffers_of(module)):
            if slot.name in holder:
                was_tensor = torch.is_tensor(holder[slot.name]) or array.ndim
                holder[slot.name] = torch.tensor(array) if was_tensor else array.item()


def changed_script(name: str, attribute: str) -> QfuseError:
    return QfuseError(
        f"Other code changes {attribute!r} of the script {name or 'forward'}, whose state its "
        "graph keeps. Start a new stream with reset(), or with the script's own reset method."
    )
