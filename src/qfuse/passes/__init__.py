"""Graph to graph: fusion, observers, Q/DQ insertion and lowering. No pass changes its input."""

from qfuse.passes.fuse import fuse
from qfuse.passes.lower import is_int8, lower
from qfuse.passes.observe import insert_observers
from qfuse.passes.placement import Placement, place
from qfuse.passes.qdq import NEVER_REACHED, Choices, insert_qdq
from qfuse.passes.sites import Site

__all__ = [
    "NEVER_REACHED", "Choices", "Placement", "Site", "fuse", "insert_observers", "insert_qdq",
    "is_int8", "lower", "place",
]  # fmt: skip
