"""The graph that every stage reads and writes."""

from qfuse.ir.graph import (
    Array,
    Block,
    ChannelQuant,
    Graph,
    Node,
    Quant,
    Slot,
    Source,
    Value,
    constant,
)
from qfuse.ir.operator import Axes, Kind
from qfuse.ir.pattern import Const, Match, Op, Refusal, Rule, matches, rewrite
from qfuse.ir.quant import ChannelQuantParams, GroupQuantParams, QuantParams, QuantType
from qfuse.ir.signature import Branch, Fixed, Guard, Leaf, Parameter, Record, Signature, Tree
from qfuse.ir.sizes import Dim, Shape, Size, symbol
from qfuse.ir.verify import InvalidGraph

__all__ = [
    "Array", "Axes", "Block", "Branch", "ChannelQuant", "ChannelQuantParams", "Const", "Dim",
    "Fixed", "Graph", "GroupQuantParams", "Guard", "InvalidGraph", "Kind", "Leaf", "Match", "Node",
    "Op", "Parameter", "Quant", "QuantParams", "QuantType", "Record", "Refusal", "Rule", "Shape",
    "Signature", "Size", "Slot", "Source", "Tree", "Value", "constant", "matches", "rewrite",
    "symbol",
]  # fmt: skip
