"""Runs the float model for a few calls, to see what it keeps between them."""

import contextlib
from collections.abc import Collection, Sequence
from typing import Any, NoReturn, TypeAlias

import torch

from qfuse.frontends.torch.errors import HiddenState, NotExportable, summary
from qfuse.frontends.torch.export.exporting import FlatModel
from qfuse.frontends.torch.snapshots import Attribute, Snapshot
from qfuse.frontends.torch.tensors import copied, same
from qfuse.torch_internals import tree_leaves

Tensors: TypeAlias = Sequence[torch.Tensor]

CALLS = 4


class History:
    """A short stream of calls like `tensors`, from the state in which the model was handed in.

    `snapshots` has the model before each call and after the last. `changed` lists the attributes
    that any call wrote to, and `updated` those that a call after the first did.
    """

    def __init__(self, flat: FlatModel, tensors: Tensors) -> None:
        self.flat = flat
        self.batches, self.snapshots = [tensors], [flat.snapshot]
        self.results = [self._call(tensors)]
        self.changed, self.updated = flat.snapshot.changed(), list[Attribute]()
        if weights := flat.snapshot.changed_weights():
            raise NotExportable(f"It changes its weight {weights[0]!r} when it runs.")

    def extend(self) -> None:
        """Adds the calls after the first."""
        for index in range(1, CALLS):
            self.snapshots.append(before := Snapshot(self.flat.model))
            try:
                results = self._call(batch := _varied(self.batches[0], index))
            except NotExportable:
                before.restore()
                results = self._call(batch := self.batches[0])
            self.batches.append(batch)
            self.results.append(results)
            self.updated = list(dict.fromkeys([*self.updated, *before.changed()]))
        self.snapshots.append(Snapshot(self.flat.model))
        self.changed = list(dict.fromkeys([*self.changed, *self.updated]))

    def _call(self, tensors: Tensors) -> list[Any]:
        try:
            return self.flat.step(tensors)
        except Exception as error:
            raise NotExportable(f"It fails when it is called again ({summary(error)}).") from error

    def values(self, attributes: Sequence[Attribute]) -> list[list[Any]]:
        """For each attribute, a copy of its value in each snapshot."""
        rows = []
        for snapshot in self.snapshots:
            snapshot.restore()
            rows.append([copied(attribute.get()) for attribute in attributes])
        return [list(column) for column in zip(*rows, strict=True)]

    def unread(self) -> set[Attribute]:
        """The attributes that a call only writes or appends to, such as a log."""
        unread = list(self.changed)
        while unread and (read := self._some_read(unread)):
            unread = [attribute for attribute in unread if attribute not in read]
        return set(unread)

    def _some_read(self, attributes: list[Attribute]) -> Collection[Attribute]:
        """Calls the model with stand-ins for these attributes. Empty if it needs none of them."""
        self.snapshots[-2].restore()
        stand_ins = {attribute: _StandIn(attribute.get()) for attribute in attributes}
        for attribute, stand_in in stand_ins.items():
            attribute.set(stand_in)
        works = False
        with contextlib.suppress(NotExportable):
            works = same(self._call(self.batches[-1]), self.results[-1])
        # One that has moved to another attribute may be read in a later call.
        moved = {
            id(leaf)
            for attribute in self.changed
            for leaf in tree_leaves(attribute.get())
            if leaf is not stand_ins.get(attribute)
        }
        read = [a for a, s in stand_ins.items() if s.is_read or id(s) in moved]
        if read or works:
            return read
        if len(attributes) == 1:
            return attributes
        return [attribute for attribute in attributes if self._some_read([attribute])] or attributes

    def caches(self) -> set[Attribute]:
        """The attributes that only the first call sets, and from the inputs' sizes at most."""
        once = [attribute for attribute in self.changed if attribute not in self.updated]
        first = [values[1] for values in self.values(once)]
        self.flat.snapshot.restore()
        try:
            self._call(self.batches[1])
        except NotExportable:
            return set()
        pairs = zip(once, first, strict=True)
        return {a for a, value in pairs if same(a.get(), value)}


class _StandIn:
    """Notes any use of it but adding to it. Nothing would show a comparison with a singleton."""

    def __init__(self, value: Any) -> None:
        self.is_read = isinstance(value, bool | None)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        self.is_read = True
        raise AttributeError("the attribute is read")

    def _ignore(self, *args: Any) -> "_StandIn":
        return self

    append = extend = __add__ = __iadd__ = _ignore
    __getattr__ = __bool__ = __eq__ = __ne__ = __hash__ = __str__ = __format__ = _refuse
    __getitem__ = __iter__ = __len__ = _refuse


def _varied(tensors: Tensors, seed: int) -> Tensors:
    """Other values of the same kind. Silence, above all, would hide what the state does."""
    generator = torch.Generator().manual_seed(seed)

    def vary(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_floating_point():
            noise = torch.rand(tensor.shape, generator=generator).to(tensor.dtype)
            return tensor * (0.25 + noise) if tensor.any() else noise
        if tensor.dtype is torch.bool or tensor.is_complex() or seed % 2 == 0:
            return tensor
        return torch.where(tensor > 0, tensor - 1, tensor + 1)

    return list(map(vary, tensors))


def refuse_hidden_state(flat: FlatModel, expected: Any) -> None:
    """`expected` is the result of an earlier call on the example, whose traces were undone."""
    if not same(flat.run(flat.examples), expected, 1e-3):
        raise HiddenState(
            "Its result changes from call to call through something that is none of its "
            "attributes, such as a global variable, which reset() and session() do not reach."
        )
