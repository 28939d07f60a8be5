"""The graph that every stage reads and writes."""

from qfuse.ir.graph import (
    Array,
    Block,
    ChannelQuantParams,
    Graph,
    Node,
    QuantParams,
    Source,
    Value,
    constant,
)
from qfuse.ir.pattern import Const, Match, Op, Refusal, Rule, matches, rewrite
from qfuse.ir.signature import Branch, Fixed, Guard, Leaf, Parameter, Record, Signature, Tree
from qfuse.ir.sizes import Dim, Shape, Size, symbol
from qfuse.ir.verify import InvalidGraph

# The names that the first release had.
Quant, ChannelQuant = QuantParams, ChannelQuantParams

__all__ = [
    "Array", "Block", "Branch", "ChannelQuant", "ChannelQuantParams", "Const", "Dim", "Fixed",
    "Graph", "Guard", "InvalidGraph", "Leaf", "Match", "Node", "Op", "Parameter", "Quant",
    "QuantParams", "Record", "Refusal", "Rule", "Shape", "Signature", "Size", "Source", "Tree",
    "Value", "constant", "matches", "rewrite", "symbol",
]  # fmt: skip
