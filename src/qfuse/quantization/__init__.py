"""Float graph to integer graph: placement, calibration, Q/DQ insertion and lowering.

A package named `quantize` would hide the function `qfuse.quantize`.
"""

from qfuse.quantization.lower import is_int8, lower
from qfuse.quantization.observe import insert_observers
from qfuse.quantization.observer_groups import ObserverGroup
from qfuse.quantization.placement import Placement, place
from qfuse.quantization.qdq import NEVER_REACHED, Choices, insert_qdq

__all__ = [
    "NEVER_REACHED", "Choices", "ObserverGroup", "Placement", "insert_observers", "insert_qdq",
    "is_int8", "lower", "place",
]  # fmt: skip
