"""What the rule for each operator works with: new tensors, changes of layout, and steps."""

import contextlib
import math
import os
import threading
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from qfuse import _native
from qfuse.ir import Array, Dim, Node, Shape, Size, Value
from qfuse.ir.assumptions import at_least
from qfuse.ir.sizes import call, evaluate
from qfuse.ops import Attrs, quant_of
from qfuse.ops.codes import inverse
from qfuse.ops.registry import require
from qfuse.runtime.machine import Isa, memory_limit, too_large
from qfuse.runtime.planning.arena import round_up
from qfuse.runtime.planning.steps import Fields, Step, code
from qfuse.runtime.planning.views import (
    Ints,
    View,
    constant_view,
    dense,
    last,
    magnitude,
    number,
    numbers,
    row_major,
)
from qfuse.runtime.planning.walks import walk

T = TypeVar("T")
CACHE_LINE = 64
BATCH = 4  # From so many images on, a call may get a schedule of its own.
_LARGEST_SLAB = 64 << 20
_SAMPLED = 61  # Elements that tell nearly all different constants apart.


@dataclass(frozen=True)
class Target:
    """What schedules are made for. They share what is in `cache`: packed weights, above all."""

    isa: Isa
    threads: int
    releases_weights: bool = False
    cache: dict[Hashable, Any] = field(default_factory=dict)
    in_place: frozenset[Value] = frozenset()
    tied: frozenset[Value] = frozenset()

    def scheduling(self) -> contextlib.AbstractContextManager[Any]:
        """Keeps threads that make their first calls at once from each packing all the weights."""
        # A forked child may have inherited its parent's lock held.
        lock: contextlib.AbstractContextManager[Any] = self.cache.setdefault(
            ("lock", os.getpid()), threading.RLock()
        )
        return lock


def aligned_bytes(size: int) -> Array:
    memory = np.empty(size + CACHE_LINE, np.uint8)
    return memory[-_native.address(memory) % CACHE_LINE :][:size]


class Planner:
    """`node`, `attrs` and `shapes` describe the operator whose turn it is.

    Sizes may be symbolic. A rule does arithmetic on them, puts them in fields, and bounds them with
    `require(at_least(...))`, which is checked at each call. To branch on one it calls `choose`.
    """

    node: Node
    attrs: Attrs
    shapes: list[Shape]
    # A byte for each token that is no padding; the same, if this node may skip the others.
    live: View | None = None
    live_rows: View | None = None
    live_keys: View | None = None

    def __init__(
        self,
        target: Target,
        channels_last: set[Value],
        example: Mapping[str, int] | None = None,
        typical: Mapping[str, int] | None = None,
    ) -> None:
        self.isa, self._cache, self._releases = target.isa, target.cache, target.releases_weights
        self.in_place, self.tied = target.in_place, target.tied
        self.steps: list[Step] = []
        self.choices: dict[Dim, None] = {}
        self.cats: dict[Node, View] = {}  # Outputs that some parts are already written to.
        self.views: dict[Value, View] = {}  # Of the values that are computed so far.
        self.overlaid: set[Node] = set()  # See kernels/overlays.py.
        self._channels_last = channels_last
        self._example, self._typical = example or {}, typical or {}
        self._copies: dict[tuple[View, Ints], View] = {}
        self._slab, self._stored = aligned_bytes(0), 0

    def emit(self, kernel: str, fields: Fields, variant: str = "", macs: Dim = 0) -> None:
        self.steps.append(Step(self.node, kernel, fields, variant, macs))

    def choose(self, comparison: str, left: Dim, right: Dim) -> bool:
        """Compares at the present call's sizes. Sizes that differ in it get another schedule."""
        condition = call(comparison, left, right)
        outcome = bool(evaluate(condition, self._example))
        if isinstance(condition, Size):
            self.choices[condition if outcome else 1 - condition] = None
        return outcome

    def typical(self, size: Dim) -> int:
        """A usual value of the size, for a choice that only speed depends on."""
        return evaluate(size, self._typical)

    def cached(self, key: Hashable, make: Callable[[], T]) -> T:
        """Something of this node's that does not depend on the inputs' shapes."""
        key = (self.node, key)
        if key not in self._cache:
            self._cache.setdefault(key, make())
        found: T = self._cache[key]
        return found

    def release(self, operand: str, unpack: Callable[[], Array] | None) -> None:
        """Has the graph keep a weight only in its packed form, if no other node reads it."""
        value = self.node[operand]
        if self._releases and unpack is not None and value.users == [self.node]:
            shape = numbers(value.shape)
            value.release(lambda: unpack().reshape(shape))
            self._cache.pop(value, None)

    def _reserve(self, shape: Ints, dtype: Any) -> Array:
        """Memory next to the last, so that weights lie in their order of use, in huge pages."""
        used = math.prod(shape) * np.dtype(dtype).itemsize
        size = round_up(used, CACHE_LINE)
        if size > len(self._slab):
            self._slab = aligned_bytes(max(size, min(4 * self._stored, _LARGEST_SLAB)))
        memory, self._slab = self._slab[:used], self._slab[size:]
        self._stored += size
        return np.ndarray(shape, dtype, memory)

    def keep(self, array: Array) -> View:
        """A packed constant. Layers that share a weight get the same copy of it."""
        bits = array.view(f"u{array.itemsize}")
        sample = bits.flat[:: bits.size // _SAMPLED + 1].tobytes()
        alike: list[Array] = self._cache.setdefault((array.shape, array.dtype, sample), [])
        for kept in alike:
            if np.array_equal(kept.view(bits.dtype), bits):
                return constant_view(kept)
        kept = self._reserve(array.shape, array.dtype)
        kept[...] = array
        alike.append(kept)
        return constant_view(kept)

    def output(self, order: Ints | None = None, index: int = 0) -> View:
        """A new tensor for one of the node's outputs, row-major unless told."""
        value, shape = self.node.outputs[index], self.shapes[index]
        return dense(value.dtype, shape, order or row_major(len(shape)), quant_of(value))

    def output_like(self, *operands: View) -> View:
        """The output in the order that its users want, or else in a whole operand's."""
        rank = len(self.shapes[0])
        if self.wants_channels_last:
            return self.place_in_cat() or self.output(last(1, rank))
        whole = [view for view in operands if len(view.shape) == rank and not view.is_broadcast]
        return self.output(
            max(whole, key=lambda view: magnitude(view.elements)).order if whole else None
        )

    def place_in_cat(self) -> View | None:
        """The output's place among the channels of a concatenation, which then copies nothing."""
        value, shape = self.node.output, self.shapes[0]
        for cat in value.users:
            if cat.op != "cat" or cat.attrs["axis"] != 1 or cat.output.quant != value.quant:
                continue
            widths: Any = [part.shape[1] for part in cat.operands]
            index = cat.operands.index(value)
            fixed = all(isinstance(width, int) for width in widths) and widths[index] == shape[1]
            if fixed and cat.output in self._channels_last and cat.output.dtype == value.dtype:
                whole = (shape[0], sum(widths), *shape[2:])
                fresh = dense(value.dtype, whole, last(1, len(shape)), quant_of(value))
                if self.cats.setdefault(cat, fresh).shape == whole:
                    return self.cats[cat].slice(1, sum(widths[:index]), shape[1])
        return None

    @property
    def wants_channels_last(self) -> bool:
        return self.node.output in self._channels_last

    def copy(
        self, source: View, to: View, offsets: View | None = None, table: View | None = None
    ) -> None:
        """Broadcasts `source` into `to`, each element read `offsets` on or through `table`."""
        if not to.elements:
            return
        require(to.dtype == (table or source).dtype, "it would change a dtype")
        fields = walk(to, [source.expand(to.shape), offsets and offsets.expand(to.shape)])
        tensors = {"y": tensor(to), "a": tensor(source), "b": offsets and tensor(offsets)}
        self.emit("copy", {**tensors, "walk": fields, "table": table})

    def dense(self, view: View, order: Ints | None = None) -> View:
        """The tensor without gaps in this order, copied once however many ask."""
        order = order or row_major(len(view.shape))
        if view.is_dense(order):
            return view
        if (view, order) not in self._copies:
            copy = dense(view.dtype, view.shape, order, view.quant)
            check_size(copy.buffer.size)
            if view.is_static:
                copy.buffer.data = np.ascontiguousarray(view.array().transpose(order))
            else:
                self.copy(view, copy)
            self._copies[view, order] = copy
        return self._copies[view, order]

    def rows(self, view: View, order: Ints | None = None) -> tuple[View, Dim]:
        """The tensor as dense rows along the last axis of `order`, and their pitch."""
        order = order or row_major(len(view.shape))
        pitch = view.pitch(order)
        if pitch is None or magnitude(pitch) < 0:
            return self.dense(view, order), view.shape[order[-1]]
        return view, pitch

    def floats(self, view: View | None) -> View | None:
        require(view is None or view.dtype == "float32", "an operand is not float32")
        return view and self.dense(view)


# Takes the planner and each operand's view (or None). Gives the output's view, or a list of them.
PlanRule: TypeAlias = Callable[..., View | list[View]]


class Registered(NamedTuple):
    """Unless it `takes_empty` operands, the reference computes a result that has one."""

    plan: PlanRule
    takes_empty: bool


RULES: dict[str, Registered] = {}
R = TypeVar("R", bound=PlanRule)


def plans(*ops: str, takes_empty: bool = False) -> Callable[[R], R]:
    def register(rule: R) -> R:
        RULES.update(dict.fromkeys(ops, Registered(rule, takes_empty)))
        return rule

    return register


def check_size(size: Dim) -> None:
    if not at_least(memory_limit(), size):
        raise too_large(number(size))


def is_real(view: View) -> bool:
    return view.dtype == "float32" or view.quant is not None


def tensor(view: View, pitch: Dim = 0) -> dict[str, Any]:
    """The fields of a tensor that a kernel reads."""
    scale, zero_point = (view.quant.scale, view.quant.zero_point) if view.quant else (1.0, 0)
    return {
        "data": view,
        "type": code(view.dtype),
        "pitch": pitch,
        "scale": scale,
        "zero_point": zero_point,
    }


def reals(view: View, pitch: Dim = 0) -> dict[str, Any]:
    """Those of a tensor that must be floats or codes."""
    require(is_real(view), f"it takes floats, not {view.dtype}")
    return tensor(view, pitch)


def written(view: View, pitch: Dim = 0) -> dict[str, Any]:
    """Those of floats or codes that a kernel writes."""
    return {**reals(view, pitch), "scale": float(inverse(view.quant)) if view.quant else 1.0}


def single(real: float) -> float:
    """The nearest float32, which may be an infinity."""
    return float(np.float32(real))


def activation(attrs: Attrs) -> Fields:
    low, high = attrs.get("clamp") or (0, 0)
    return {
        "function": code(attrs.get("activation") or "identity"),
        "parameter": single(attrs.get("parameter", 1)),
        "clamped": attrs.get("clamp") is not None,
        "low": single(low),
        "high": single(high),
    }
