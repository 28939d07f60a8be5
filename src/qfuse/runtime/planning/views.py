"""Tensors as schedules see them: strided views of buffers that have no address yet.

Sizes may be symbolic. Two that are spelled differently count as different, and a symbolic one as
larger than 1. That can cost a copy that numbers would have spared, but is never wrong.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from qfuse.ir import Array, Dim, QuantParams, Shape, Size
from qfuse.ir.sizes import count, evaluate, symbols_in

Ints: TypeAlias = tuple[int, ...]

ITEM_SIZES = {"float32": 4, "uint8": 1, "uint16": 2, "int8": 1, "bool": 1, "int32": 4, "int64": 8}
_NAMES = {np.dtype(name): name for name in ITEM_SIZES}


@dataclass(eq=False, slots=True)
class Buffer:
    """`size` bytes: a constant's `data`, a call's input or output, or else part of the arena."""

    size: Dim
    data: Array | None = None


class View(NamedTuple):
    """Strides and the offset count elements. An order lists axes from the slowest in memory."""

    buffer: Buffer
    dtype: str
    shape: Shape
    strides: Shape
    offset: Dim = 0
    quant: QuantParams | None = None

    @property
    def elements(self) -> Dim:
        return count(self.shape)

    @property
    def order(self) -> Ints:
        return order_of(self.shape, self.strides)

    @property
    def is_static(self) -> bool:
        """Whether its elements are known without a call's sizes."""
        parts = (*self.shape, *self.strides, self.offset)
        return self.buffer.data is not None and not any(isinstance(n, Size) for n in parts)

    @property
    def is_broadcast(self) -> bool:
        return any(
            n not in (0, 1) and not stride
            for n, stride in zip(self.shape, self.strides, strict=True)
        )

    def is_dense(self, order: Ints) -> bool:
        step: Dim = 1
        for axis in reversed(order):
            if self.shape[axis] != 1 and self.strides[axis] != step:
                return False
            step *= self.shape[axis]
        return True

    def pitch(self, order: Ints) -> Dim | None:
        """The distance between rows, if in this order the view is evenly spaced dense rows."""
        *outer, inner = order
        if self.shape[inner] != 1 and self.strides[inner] != 1:
            return None
        axes = [axis for axis in reversed(outer) if self.shape[axis] != 1]
        step = pitch = self.strides[axes[0]] if axes else self.shape[inner]
        for axis in axes:
            if self.strides[axis] != step:
                return None
            step *= self.shape[axis]
        return pitch

    def restride(self, shape: Shape, strides: Shape, shift: Dim = 0) -> View:
        return View(self.buffer, self.dtype, shape, strides, self.offset + shift, self.quant)

    def permute(self, axes: Sequence[int]) -> View:
        shape, strides = self.shape, self.strides
        return self.restride(tuple([shape[a] for a in axes]), tuple([strides[a] for a in axes]))

    def slice(self, axis: int, start: Dim, length: Dim, step: int = 1) -> View:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = length, strides[axis] * (1 if length in (0, 1) else step)
        return self.restride(tuple(shape), tuple(strides), start * self.strides[axis])

    def expand(self, shape: Shape) -> View:
        if shape == self.shape:
            return self
        kept = [0 if n == 1 else stride for n, stride in zip(self.shape, self.strides, strict=True)]
        return self.restride(shape, (*[0] * (len(shape) - len(kept)), *kept))

    def unsqueeze(self, axis: int, times: int = 1) -> View:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis:axis], strides[axis:axis] = [1] * times, [0] * times
        return self.restride(tuple(shape), tuple(strides))

    def reshape(self, shape: Shape) -> View | None:
        """The same elements in another shape, if that needs no copy."""
        runs: list[list[Dim]] = []  # Evenly spaced groups of axes, as [size, stride].
        for size, stride in zip(self.shape, self.strides, strict=True):
            if runs and size != 1 and runs[-1][1] == size * stride:
                runs[-1] = [runs[-1][0] * size, stride]
            elif size != 1:
                runs.append([size, stride])
        strides: list[Dim] = []
        taken: Dim = 1  # The elements of the last run that the axes so far span.
        for size in reversed(shape):
            strides.append(1 if size == 1 or not runs else runs[-1][1] * taken)
            taken *= size
            if len(runs) > 1 and taken == runs[-1][0]:
                taken = 1
                runs.pop()
        if len(runs) > 1:
            return None
        return self.restride(shape, tuple(reversed(strides)))

    def array(self) -> Array:
        """The elements of a static view."""
        assert self.buffer.data is not None
        size = ITEM_SIZES[self.dtype]
        strides, start = [n * size for n in numbers(self.strides)], number(self.offset) * size
        return np.ndarray(numbers(self.shape), self.dtype, self.buffer.data, start, strides)


class NeedsNumbers(Exception):
    """A rule cannot leave a size open, so its partition is scheduled anew for each value."""


def number(size: Dim) -> int:
    if isinstance(size, Size):
        raise NeedsNumbers
    return size


def numbers(sizes: Sequence[Dim]) -> Ints:
    return tuple(map(number, sizes))


@functools.lru_cache(maxsize=4096)
def magnitude(size: Dim) -> int:
    """Its value for large symbols, by which strides and sizes can be put in order."""
    return evaluate(size, dict.fromkeys(symbols_in(size), 4096))


def dense_strides(shape: Shape, order: Ints) -> Shape:
    strides: list[Dim] = [0] * len(shape)
    step: Dim = 1
    for axis in reversed(order):
        strides[axis] = step
        step *= shape[axis]
    return tuple(strides)


def order_of(shape: Shape, strides: Shape) -> Ints:
    """Axes of one element, whose strides mean nothing, keep their places."""
    long = [axis for axis, size in enumerate(shape) if size != 1]
    by_stride = iter(sorted(long, key=lambda axis: -abs(magnitude(strides[axis]))))
    return tuple([axis if size == 1 else next(by_stride) for axis, size in enumerate(shape)])


def row_major(rank: int) -> Ints:
    return tuple(range(rank))


def last(axis: int, rank: int) -> Ints:
    """The order that has `axis` fastest. With axis 1 it is channels-last."""
    return (*range(axis), *range(axis + 1, rank), axis)


def dense(dtype: str, shape: Shape, order: Ints, quant: QuantParams | None = None) -> View:
    """A view of a new buffer."""
    buffer = Buffer(count(shape) * ITEM_SIZES[dtype])
    return View(buffer, dtype, shape, dense_strides(shape, order), 0, quant)


def constant_view(array: Array, quant: QuantParams | None = None) -> View:
    if not (array.flags.c_contiguous and array.flags.aligned):
        array = array.copy()
    strides = dense_strides(array.shape, row_major(array.ndim))
    return View(Buffer(array.nbytes, array), _NAMES[array.dtype], array.shape, strides, 0, quant)
