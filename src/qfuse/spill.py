"""Moves arrays that are rarely read out of memory, and into temporary files."""

import contextlib
import mmap
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, TypeVar

import numpy as np

from qfuse.ir import Array, Graph

# Less than this is not worth an open file.
MIN_BYTES = 1 << 20
_ALIGNMENT = 64
# A model with weights of so many bytes is worth some time to save copies of them.
LARGE_BYTES = 1 << 28
_SMALL_BYTES, _FILE_BYTES = 1 << 16, 1 << 27
_maps: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()
_Part = TypeVar("_Part")


def is_large(graph: Graph) -> bool:
    arrays = {id(v.data): v.data for node in graph.walk() for v in node.operands}
    return sum(array.nbytes for array in arrays.values() if array is not None) >= LARGE_BYTES


class Spill:
    """Takes arrays one by one. Each of its files goes when the last array in it does."""

    def __init__(self) -> None:
        self._open: tuple[IO[bytes], mmap.mmap] | None = None

    def keep(self, array: Array) -> Array:
        """A read-only copy that takes no memory until it is read, or the array if that fails."""
        if array.nbytes < _SMALL_BYTES:
            return array
        try:
            if self._open is None or self._open[0].tell() + array.nbytes > len(self._open[1]):
                self._open = _new_file(max(array.nbytes, _FILE_BYTES))
            stream, memory = self._open
            offset = _write(stream, array)
            stream.flush()
        except OSError:
            self._open = None
            return array
        return np.ndarray(array.shape, array.dtype, memory, offset)


def forget_spilled() -> None:
    """Gives back the memory that reading has taken, where the system has a way to."""
    if hasattr(mmap, "MADV_DONTNEED"):
        with contextlib.suppress(RuntimeError):  # Another thread has just made a file.
            for memory in list(_maps):
                memory.madvise(mmap.MADV_DONTNEED)


def one_at_a_time(parts: Iterable[_Part]) -> Iterator[_Part]:
    """Forgets what was read of each part before it gives the next."""
    for part in parts:
        yield part
        forget_spilled()


def _new_file(size: int) -> tuple[IO[bytes], mmap.mmap]:
    stream = tempfile.TemporaryFile()  # noqa: SIM115
    try:
        stream.truncate(size)
        memory = mmap.mmap(stream.fileno(), size, access=mmap.ACCESS_READ)
    except OSError:
        stream.close()
        raise
    weakref.finalize(memory, _close, stream)
    _maps.add(memory)
    return stream, memory


def _close(stream: IO[bytes]) -> None:
    with contextlib.suppress(OSError):  # A full disk refuses what is left in the buffer.
        stream.close()


def _write(stream: IO[bytes], array: Array) -> int:
    """Appends the array, and gives its offset."""
    offset = stream.tell()
    stream.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    stream.seek(-array.nbytes % _ALIGNMENT, 1)
    return offset


def spill(graphs: Iterable[Graph]) -> dict[Graph, Graph]:
    """A copy of each graph, whose constants take no memory until something reads them.

    The file has no name, and goes when the last of its arrays does. If it cannot be written, the
    constants stay in memory.
    """
    copies = {graph: graph.copy() for graph in dict.fromkeys(graphs)}
    blocks = [block for graph in copies.values() for block in graph.body.blocks()]
    values = {v for block in blocks for node in (*block.nodes, block.end) for v in node.operands}
    arrays = {id(value.data): value.data for value in values if value.data is not None}
    if sum(array.nbytes for array in arrays.values()) >= MIN_BYTES:
        with contextlib.suppress(OSError):
            mapped = _map(arrays)
            for value in values:
                value.data = mapped.get(id(value.data), value.data)
    return copies


def _is_spilled(array: Array) -> bool:
    return isinstance(array.base, mmap.mmap) and array.base in _maps


def _map(arrays: Mapping[int, Array]) -> dict[int, Array]:
    arrays = {key: array for key, array in arrays.items() if not _is_spilled(array)}
    with tempfile.TemporaryFile() as stream:
        offsets = {key: _write(stream, array) for key, array in arrays.items()}
        stream.write(bytes(1))  # An empty array may come last.
        stream.flush()
        memory = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_COPY)
    return {key: np.ndarray(a.shape, a.dtype, memory, offsets[key]) for key, a in arrays.items()}
