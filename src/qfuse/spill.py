"""Moves the constants of graphs that are rarely read out of memory, and into a temporary file."""

import contextlib
import mmap
import tempfile
from collections.abc import Iterable, Mapping

import numpy as np

from qfuse.ir import Array, Graph

# Less than this is not worth an open file.
MIN_BYTES = 1 << 20
_ALIGNMENT = 64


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
                value.data = mapped.get(id(value.data))
    return copies


def _map(arrays: Mapping[int, Array]) -> dict[int, Array]:
    offsets = {}
    with tempfile.TemporaryFile() as stream:
        for key, array in arrays.items():
            offsets[key] = stream.tell()
            stream.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
            stream.write(bytes(-array.nbytes % _ALIGNMENT))
        stream.flush()
        memory = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_COPY)
    return {key: np.ndarray(a.shape, a.dtype, memory, offsets[key]) for key, a in arrays.items()}
