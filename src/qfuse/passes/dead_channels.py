"""Removes the channels between convolutions that provably hold a constant, or that nothing reads.

Weight decay leaves channels whose ReLU can never open, and pruning leaves rows of zeros. The proof
is interval arithmetic from float32's own range and the graph's clamps, so it holds for any input.
"""

from typing import Any, NamedTuple

import numpy as np

from qfuse.ir import Array, Block, Graph, Node, Value
from qfuse.ops import FUNCTIONS, rebuild
from qfuse.passes import journal
from qfuse.passes.equalize import shared_weights
from qfuse.passes.rules.common import data, floats, has_constant_weights

# Kernels work on so many channels at a time, and gain nothing from fewer.
_MULTIPLE = 16
_LARGEST = float(np.finfo(np.float32).max)
_ROUNDING = 1.01  # Far more than float32 can add to a sum.


class _Bounds(NamedTuple):
    """For each channel, or for all."""

    low: Array
    high: Array


_ANY = _Bounds(np.array([-_LARGEST]), np.array([_LARGEST]))


def remove_dead_channels(graph: Graph) -> None:
    """Constant channels become part of their readers' biases."""
    shared, removed = shared_weights(graph), 0
    for block in graph.body.blocks():
        bounds: dict[Value, _Bounds] = {}
        for node in block.nodes:
            if _is_plain(node):
                bounds[node.output] = _convolved(node, bounds)
            elif node.op == "max_pool" and node["x"] in bounds:
                bounds[node.output] = bounds[node["x"]]
        for path in filter(None, [_path_from(node, shared) for node in block.nodes]):
            removed += _narrow(block, path, bounds[path[-1].output])
    if removed:
        journal.note(graph, f"{removed} channels were constant or never read, and are left out.")


def _is_plain(node: Node) -> bool:
    if node.op != "conv" or not node["x"].is_float or not has_constant_weights(node):
        return False
    return node["weight"].is_float and not (node.operand("gain") or node.operand("slope"))


def _is_depthwise(node: Node) -> bool:
    return bool(node["weight"].shape[:2] == (node.attrs["groups"], 1))


def _is_padded(node: Node) -> bool:
    return any(sides != (0, 0) for sides in node.attrs["padding"])


@np.errstate(all="ignore")
def _convolved(node: Node, bounds: dict[Value, _Bounds]) -> _Bounds:
    low, high = bounds.get(node["x"], _ANY)
    if not _is_depthwise(node):
        low, high = low.min(), high.max()
    if _is_padded(node):
        low, high = np.minimum(low, 0), np.maximum(high, 0)
    weight = data(node["weight"], 0)
    rows = weight.reshape(len(weight), -1)
    up, down = (pick(rows, 0).sum(1, dtype=np.float64) for pick in (np.maximum, np.minimum))
    middle = (up + down) * (low + high) / 2 + data(node.operand("bias"), 0)
    radius = _ROUNDING * (up - down) * (high - low) / 2
    if residual := node.operand("residual"):
        least, most = bounds.get(residual, _ANY)
        middle, radius = middle + (least + most) / 2, radius + _ROUNDING * (most - least) / 2
    low, high = middle - radius, middle + radius
    if name := node.attrs["activation"]:
        point = FUNCTIONS[name](middle.astype(np.float32), np.float32(node.attrs["parameter"]))
        low, high = (np.where(radius == 0, point, end) for end in _ANY)
    floor, ceiling = np.clip(node.attrs["clamp"] or (-np.inf, np.inf), -_LARGEST, _LARGEST)
    return _Bounds(np.clip(low, floor, ceiling), np.clip(high, floor, ceiling))


def _path_from(writer: Node, shared: set[Node]) -> list[Node]:
    """The writer, and what keeps its channels apart until only convolutions that mix them read."""

    def is_free(node: Node) -> bool:
        return _is_plain(node) and node not in shared

    if not is_free(writer) or writer.attrs["groups"] > 1 or writer.operand("residual"):
        return []
    path = [writer]
    while len(users := path[-1].output.users) == 1:
        (user,) = users
        apart = is_free(user) and _is_depthwise(user) and not user.operand("residual")
        if not apart and user.op != "max_pool":
            break
        path.append(user)
    y = path[-1].output
    mixed = all(is_free(n) and n.attrs["groups"] == 1 and y not in n.inputs[1:] for n in users)
    return path if users and mixed else []


def _narrow(block: Block, path: list[Node], bounds: _Bounds) -> int:
    """Returns how many channels went."""
    readers = list(path[-1].output.users)
    dead = bounds.low == bounds.high
    if any(map(_is_padded, readers)):  # Near the edge, a constant would add less.
        dead &= bounds.low == 0
    constants = np.where(dead, bounds.low, 0)
    weights = [data(reader["weight"], 0) for reader in readers]
    dead |= ~np.any([weight.any((0, *range(2, weight.ndim))) for weight in weights], 0)
    kept = max(-(-int((~dead).sum()) // _MULTIPLE), 1) * _MULTIPLE
    if kept >= len(dead):
        return 0
    live, gone = map(np.sort, np.split(np.argsort(dead, kind="stable"), [kept]))
    x = path[0]["x"]
    for node in path:
        changes: dict[str, Any] = {
            name: floats(data(value, 0)[live], value)
            for name in ("weight", "bias")
            if (value := node.operand(name))
        }
        if node.attrs.get("groups", 1) > 1:
            changes["groups"] = kept
        twin = rebuild(node, x=x, sources=node.sources, **changes)
        block.insert_before(node, twin)
        x = twin.output
    for reader, weight in zip(readers, weights, strict=True):
        added = weight[:, gone].sum(tuple(range(2, weight.ndim)), np.float64) @ constants[gone]
        bias = reader.operand("bias")
        reader["x"], reader["weight"] = x, floats(weight[:, live], reader["weight"])
        reader["bias"] = floats(data(bias, 0) + added, bias)
    for node in reversed(path):
        block.remove(node)
    return len(gone)
