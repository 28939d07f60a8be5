"""Rewrites the document of an older file as the current version's, so that one decoder serves all.

Each upgrader holds what it needs to know of its version, and never asks today's operators.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

from qfuse.format import rules
from qfuse.format.rules import Newer, brief, check, expect, limit, pair

Document: TypeAlias = dict[str, Any]

# Version 2's names for the operands that version 1 listed by position. `*` takes all the rest.
_OPERANDS_1 = {
    op: operands.split()
    for operands, ops in {
        "": "arange size",
        "x": (
            "abs adaptive_avg_pool adaptive_max_pool amax amin argmax avg_pool bind cast clamp cos "
            "cumsum dequantize elu erf exp expand gelu gelu_tanh hardsigmoid hardswish leaky_relu "
            "log max_pool mean mish observe pad permute quantize requantize reshape resize_linear "
            "resize_nearest rsqrt sigmoid silu sin slice softmax softplus sqrt sum tanh"
        ),
        "a b": "add and div eq floor_divide le lt matmul maximum minimum mul ne or remainder",
        "a b condition": "where",
        "condition operands*": "if",
        "operands*": "torch while",
        "parts*": "cat",
        "query key value mask": "attention",
        "weight ids": "embedding",
        "x gain shift": "quantize_rows",
        "x indices*": "index",
        "x scale shift": "batch_norm",
        "x row_scale row_zero_point": "dequantize_rows",
        "x table": "lookup",
        "x weight bias": "layer_norm",
        "x weight bias gain shift": "layer_norm_rows",
        "x weight bias residual gain": "conv conv_transpose",
        "x weight bias residual gain row_scale row_zero_point": "linear",
    }.items()
    for op in ops.split()
}
# Version 1 computed these less accurately, or more slowly.
_FUNCTIONS_1 = {name: f"coarse_{name}" for name in ("elu", "erf", "softplus")} | {
    "gelu": "erfc_gelu"
}
_FLOAT32_SUMS_1 = (
    "adaptive_avg_pool", "avg_pool", "cumsum", "layer_norm", "layer_norm_rows", "mean", "softmax",
    "sum",
)  # fmt: skip


def upgrade(document: Document) -> None:
    """Changes the document in place."""
    for version in range(document["version"], rules.VERSION):
        _UPGRADERS[version](document)
    document["version"] = rules.VERSION


def _from_version_1(document: Document) -> None:
    """Names each operand, states the type of each value's codes, and keeps the arithmetic."""
    for graph in _objects(document, "graphs"):
        for value in _objects(graph, "values"):
            if "quant" in value:
                scale, zero_point = pair(value["quant"], "a scale and zero point")
                kind = {"bits": 8, "signed": False}
                value["quant"] = {"type": kind, "scale": scale, "zero_point": zero_point}
            elif "scales" in value:
                kind = {"bits": 8, "signed": True, "axis": 0}
                value["quant"] = {"type": kind, "scales": value.pop("scales")}
        _name_operands(expect(graph.get("body"), dict, "a block"), 0)


def _name_operands(block: Document, depth: int) -> None:
    limit(depth, rules.MAX_BLOCK_DEPTH, "levels of nested blocks")
    for node in _objects(block, "nodes"):
        op = expect(node.get("op"), str, "an operator's name")
        if op not in _OPERANDS_1:
            raise Newer(f"it uses the unknown operator {brief(op)}")
        names, given = _OPERANDS_1[op], expect(node.get("inputs"), list, "a node's operands")
        if names and names[-1].endswith("*"):
            given = [*given[: len(names) - 1], given[len(names) - 1 :]]
        check(len(given) == len(names), f"a {op} node has the wrong number of operands")
        named = zip(names, given, strict=True)
        node["inputs"] = {name.rstrip("*"): item for name, item in named if item is not None}
        _keep_arithmetic(node)
        for inner in _objects(node, "blocks"):
            _name_operands(inner, depth + 1)


def _keep_arithmetic(node: Document) -> None:
    """Asks for the forms of operators that give version 1's bits."""
    attrs = expect(node.setdefault("attrs", {}), dict, "a node's attributes")
    if node["op"] in _FLOAT32_SUMS_1:
        attrs["precise"] = False
    for holder, key in ((node, "op"), (attrs, "activation")):
        if isinstance(name := holder.get(key), str):
            holder[key] = _FUNCTIONS_1.get(name, name)


def _objects(parent: Document, key: str) -> list[Document]:
    items = expect(parent.get(key, []), list, f"the list of {key}")
    return [expect(item, dict, f"one of the {key}") for item in items]


# By the version that each reads. It writes the next.
_UPGRADERS: dict[int, Callable[[Document], None]] = {1: _from_version_1}
