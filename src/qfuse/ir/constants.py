"""The constants of graphs, as a file holds them."""

import hashlib
from collections.abc import Iterable, Iterator

import numpy as np

from qfuse.ir.graph import Array, Graph, Value


def distinct_constants(graphs: Iterable[Graph]) -> Iterator[tuple[Value, Array]]:
    """One value for each different array. Tied weights are equal, but once packed not identical."""
    seen = set()
    values = (value for graph in graphs for node in graph.walk() for value in node.operands)
    for value in dict.fromkeys(values):
        if (data := value.data) is not None:
            digest = hashlib.sha256(np.ravel(data).view(np.uint8).data).digest()
            key = data.dtype, data.shape, digest
            if key not in seen:
                seen.add(key)
                yield value, data
