"""What a fused operator does to its real-valued result before it stores it."""

import numpy as np

from qfuse.ir import Array, Node
from qfuse.ops.attributes import BOUND, NUMBER, one_of, optional, pair
from qfuse.ops.codes import store
from qfuse.ops.functions import FUNCTIONS
from qfuse.ops.registry import Attrs

# `activation` is a key of FUNCTIONS, given `parameter`. Then `clamp`, a pair (low, high) that may
# hold infinities, applies.
EPILOGUE_ATTRS = {
    "activation": optional(one_of(FUNCTIONS)),
    "parameter": NUMBER(1.0),
    "clamp": optional(pair(BOUND, BOUND)),
}
# The epilogue that does nothing.
EPILOGUE: Attrs = {name: attribute.default for name, attribute in EPILOGUE_ATTRS.items()}


def activate(attrs: Attrs, x: Array) -> Array:
    if attrs["activation"] is not None:
        x = FUNCTIONS[attrs["activation"]](x, np.float32(attrs["parameter"]))
    if attrs["clamp"] is not None:
        low, high = attrs["clamp"]
        x = np.minimum(np.maximum(x, np.float32(low)), np.float32(high))
    return x


def finish(node: Node, attrs: Attrs, x: Array) -> Array:
    return store(node.output, activate(attrs, x))
