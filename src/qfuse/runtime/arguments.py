"""Turns a call's arguments into a graph's inputs, with the liberties that the model allows."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from qfuse.errors import QfuseError, warn
from qfuse.ir import Fixed, Graph, Signature
from qfuse.ir.signature import leaves_in
from qfuse.ir.sizes import resolve
from qfuse.ops.interpreter import Symbols, bind_sizes

# By parameter, the keys of a dict that the model never reads.
UNREAD_KEYS = "qfuse.unread_keys"
# The parameters for which `None` means zeros.
ZERO_DEFAULTS = "qfuse.zero_defaults"


def call_leaves(graph: Graph, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """A call's tensors. Warns if it counts on a default that calibration overrode."""
    if takes_liberties(graph):
        leaves = _lenient_leaves(graph, args, kwargs)
    else:
        leaves = graph.signature.flatten(args, kwargs)
    changed = graph.metadata.get("qfuse.changed_defaults")
    if isinstance(changed, list):
        for parameter in graph.signature.parameters[len(args) :]:
            omitted = parameter.name in changed and parameter.name not in kwargs
            if omitted and isinstance(parameter.tree, Fixed):
                warn(
                    f"The argument {parameter.name!r} is left out, but was fixed at "
                    f"{parameter.tree.value!r} when the model was quantized, so the result is not "
                    "that for its default. Pass that value, or quantize again without it."
                )
    return leaves


def takes_liberties(graph: Graph) -> bool:
    return UNREAD_KEYS in graph.metadata or ZERO_DEFAULTS in graph.metadata


def _lenient_leaves(graph: Graph, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    unread, zeros = graph.metadata.get(UNREAD_KEYS, {}), graph.metadata.get(ZERO_DEFAULTS, [])
    if not (isinstance(unread, dict) and all(type(x) is list for x in (zeros, *unread.values()))):
        raise QfuseError("The model's record of its arguments is damaged. Quantize it again.")
    positional, named = list(args), dict(kwargs)
    absent: set[int] = set()
    for position, parameter in enumerate(graph.signature.parameters):
        name, by_position = parameter.name, position < len(args)
        item = args[position] if by_position else named.get(name)
        if name in unread and isinstance(item, Mapping):
            item = {key: value for key, value in item.items() if key not in unread[name]}
        elif name in zeros and item is None:
            absent.update(leaf.index for leaf in leaves_in(parameter.tree))
            item = Signature((), parameter.tree).unflatten([np.zeros(())] * len(graph.inputs))
        else:
            continue
        if by_position:
            positional[position] = item
        else:
            named[name] = item
    leaves = graph.signature.flatten(positional, named)
    sizes: Symbols = {}
    for index, leaf in enumerate(leaves if absent else ()):
        if hasattr(leaf, "shape"):
            bind_sizes([graph.inputs[index]], [leaf], sizes)
    for index in absent:
        try:
            leaves[index] = np.zeros(resolve(graph.inputs[index].shape, sizes), np.float32)
        except (KeyError, ValueError):
            # The other inputs are at fault, and the executor will say how.
            continue
    return leaves
