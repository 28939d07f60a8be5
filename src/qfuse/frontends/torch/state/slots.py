"""Lays a model's changing attributes out as flat tensors, in the form that they settle into."""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from qfuse.frontends.torch.errors import NotExportable
from qfuse.frontends.torch.export.comparing import resized
from qfuse.frontends.torch.export.exporting import Axis
from qfuse.frontends.torch.script.operators import as_tensor
from qfuse.frontends.torch.snapshots import Attribute
from qfuse.frontends.torch.state.probing import History, Tensors
from qfuse.frontends.torch.tensors import copied, same
from qfuse.torch_internals import tree_flatten, tree_flatten_with_path


class _InSlot(NamedTuple):
    slot: int


class _SizeOf(NamedTuple):
    """A number that repeats a size of a slot, as a remembered batch size does."""

    slot: int
    axis: int


@dataclass
class Kept:
    """A tensor or a number that calls hand on. `given` is its value before the first, if any."""

    name: str
    given: torch.Tensor | None
    seen: list[torch.Tensor]

    @property
    def example(self) -> torch.Tensor:
        return self.seen[-1]

    def repeated(self) -> torch.Tensor:
        """The given value in the shape of later ones, or else zeros."""
        given, example = self.given, self.example
        if given is not None and given.dim() <= example.dim():
            pairs = zip(reversed(given.shape), reversed(example.shape), strict=False)
            if all(size in (1, later) for size, later in pairs):
                return given.expand_as(example)
        return torch.zeros_like(example)

    def shorter(self, axis: int) -> torch.Tensor:
        """The given value, or else one that is empty along `axis`: the start of one that grows."""
        given, example = self.given, self.example
        if given is not None and given.dim() == example.dim():
            return given
        return example.narrow(axis, 0, 0) if -axis <= example.dim() else self.repeated()


class Slots:
    """`forced` attributes are taken to change although the history does not show it.

    `free` are the inputs' dynamic axes.
    """

    def __init__(
        self,
        history: History,
        attributes: Sequence[Attribute],
        forced: Collection[Attribute],
        free: Collection[Axis],
    ) -> None:
        self.history = history
        self.kept: list[Kept] = []
        self._layouts = {
            attribute: self._lay_out(attribute, values, attribute in forced)
            for attribute, values in zip(attributes, history.values(attributes), strict=True)
        }
        self._following = self._find_following(free)
        sizes = {self.kept[i].example.shape[a]: _SizeOf(i, a) for i, a in sorted(self._following)}
        for _, leaves in self._layouts.values():
            leaves[:] = [sizes.get(leaf, leaf) if type(leaf) is int else leaf for leaf in leaves]

    def _lay_out(
        self, attribute: Attribute, values: list[Any], forced: bool
    ) -> tuple[Any, list[Any]]:
        """The attribute's containers, and for each leaf its slot or its lasting value."""
        paths, structure = tree_flatten_with_path(values[-1])
        (given, first_structure), *later = map(tree_flatten, values)
        if any(other != structure for _, other in later):
            raise _cannot_hold(attribute.name, "changes its length or form from call to call")
        leaves: list[Any] = []
        for index, (path, last) in enumerate(paths):
            name = ".".join([attribute.name, *(str(key).strip("[]'.") for key in path)])
            seen = [found[index] for found, _ in later]
            may_change = isinstance(last, torch.Tensor) or (
                forced and isinstance(last, int | float)
            )
            if not may_change and all(_is_equal(item, last) for item in seen):
                leaves.append(last)
                continue
            start = given[index] if first_structure == structure else None
            leaves.append(_InSlot(len(self.kept)))
            self.kept.append(_kept(name, start, seen, self.history.flat.examples))
        return structure, leaves

    def _find_following(self, free: Collection[Axis]) -> set[Axis]:
        """The slots' axes that may follow a dynamic size of the inputs."""
        tensors, following = self.history.batches[0], set[Axis]()
        for size in {tensors[index].shape[axis] for index, axis in free}:
            alike = {
                (index, axis)
                for index, kept in enumerate(self.kept)
                for axis, own in enumerate(kept.example.shape)
                if own == size and _is_uniform(kept.repeated(), axis)
            }
            # A cache of 2 frames does not follow a batch of 2. If the model takes no other size,
            # tracing will tell.
            longer = [
                resized(t, [n + ((i, a) in free and n == size) for a, n in enumerate(t.shape)])
                for i, t in enumerate(tensors)
            ]
            seen = self._stream(None, [longer] * len(self.history.batches)) if alike else []
            state = seen[-1 - len(self.kept) : -1]
            following |= {(i, a) for i, a in alike if not seen or state[i].shape[a] != size}
        return following

    def free_axes(self, start: Tensors) -> tuple[set[Axis], set[Axis]]:
        """Those that follow the inputs, and those that change in a stream from this start."""
        growing = {
            (index, axis)
            for index, (kept, first) in enumerate(zip(self.kept, start, strict=True))
            for axis, size in enumerate(first.shape)
            if any(tensor.shape[axis] != size for tensor in kept.seen)
        }
        return self._following - growing, growing

    def install(self, tensors: Tensors) -> None:
        """Gives the attributes these values, as if earlier calls had left them."""

        def value(leaf: Any) -> Any:
            if isinstance(leaf, _InSlot):
                return tensors[leaf.slot].clone()
            return tensors[leaf.slot].shape[leaf.axis] if isinstance(leaf, _SizeOf) else leaf

        for attribute, (structure, leaves) in self._layouts.items():
            attribute.fill(structure.unflatten(map(value, leaves)))

    def collect(self) -> tuple[list[torch.Tensor], set[Attribute]]:
        """The slots' values now, and the attributes in which something else has changed."""
        tensors: list[torch.Tensor] = []
        others: list[tuple[Attribute, Any, Any]] = []
        for attribute, (structure, leaves) in self._layouts.items():
            found, form = tree_flatten(attribute.get())
            if form != structure:
                raise _cannot_hold(attribute.name, "changes its length or form from call to call")
            for leaf, item in zip(leaves, found, strict=True):
                if isinstance(leaf, _InSlot):
                    tensors.append(as_tensor(item))
                else:
                    others.append((attribute, leaf, item))
        strays = set()
        for attribute, leaf, item in others:
            leaf = tensors[leaf.slot].shape[leaf.axis] if isinstance(leaf, _SizeOf) else leaf
            if not _is_still(item, leaf):
                strays.add(attribute)
        return tensors, strays

    def equivalent_start(self) -> Tensors | None:
        """Values from which a later call does just what the first does, as zeros do for `None`."""
        starts = [[kept.repeated() for kept in self.kept]]
        starts += [[kept.shorter(-axis) for kept in self.kept] for axis in range(1, 5)]
        # Candidates of the same shapes are the same.
        starts = list({tuple(t.shape for t in start): start for start in starts}.values())
        for first, second in itertools.permutations(self.history.batches[:2]):
            expected = self._stream(None, [first, second])
            starts = [s for s in starts if same(self._stream(s, [first, second]), expected)]
        return starts[0] if starts and expected else None

    def _stream(self, start: Tensors | None, batches: list[Tensors]) -> list[Any]:
        """All that the calls give and keep, from `start` or else from the model's own state."""
        self.history.snapshots[0 if start is None else -1].restore()
        seen: list[Any] = []
        try:
            if start is not None:
                self.install(start)
            for batch in batches:
                seen += [*self.history.flat.step(batch), *copied(self.collect()[0])]
        except Exception:
            # Models refuse a state of the wrong shape with every kind of exception.
            return []
        return [*seen, None]


def _kept(name: str, start: Any, seen: list[Any], inputs: Tensors) -> Kept:
    if not all(isinstance(item, torch.Tensor | int | float) for item in seen):
        kinds = " or ".join(dict.fromkeys(type(item).__name__ for item in seen))
        raise _cannot_hold(name, f"is of type {kinds}")
    if _is_clock(seen):
        raise _cannot_hold(name, "adds up a Python float, which would drift in float32")
    tensors = list(map(as_tensor, seen))
    last = tensors[-1]
    if any((tensor.dtype, tensor.dim()) != (last.dtype, last.dim()) for tensor in tensors):
        raise _cannot_hold(name, "changes its type or rank from call to call")
    if last.dtype is torch.float64 and all(x.dtype is not torch.float64 for x in inputs):
        raise _cannot_hold(name, "is float64, and would drift in float32")
    given = (
        as_tensor(start).to(last.dtype) if isinstance(start, torch.Tensor | int | float) else None
    )
    return Kept(name, given, tensors)


def _is_equal(first: Any, second: Any) -> bool:
    return type(first) is type(second) and (first is second or (first == second) is True)


def _is_clock(seen: list[Any]) -> bool:
    if not all(isinstance(item, float) for item in seen):
        return False
    steps = [later - earlier for earlier, later in itertools.pairwise(seen)]
    return any(a != 0 and math.isclose(a, b) for a, b in itertools.pairwise(steps))


def _is_uniform(tensor: torch.Tensor, axis: int) -> bool:
    return bool((tensor == tensor.narrow(axis, 0, 1)).all())


def _is_still(item: Any, before: Any) -> bool:
    """Comparing traced sizes makes their equality a guard."""
    if item is before:
        return True
    if isinstance(item, torch.Tensor | torch.SymFloat):
        return False
    if isinstance(item, torch.SymInt | torch.SymBool) and has_free_unbacked_symbols(item):
        return False
    return bool(item == before)


def _cannot_hold(name: str, why: str) -> NotExportable:
    return NotExportable(f"It keeps {name!r} between calls, which {why}.")
