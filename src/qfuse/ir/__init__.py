"""The graph that every stage reads and writes."""

from qfuse.ir.graph import Array, Block, ChannelQuant, Graph, Node, Quant, Source, Value, constant
from qfuse.ir.pattern import Const, Match, Op, Refusal, Rule, matches, rewrite
from qfuse.ir.signature import Branch, Fixed, Guard, Leaf, Parameter, Record, Signature, Tree
from qfuse.ir.sizes import Dim, Shape, Size, symbol
from qfuse.ir.verify import InvalidGraph

__all__ = [
    "Array", "Block", "Branch", "ChannelQuant", "Const", "Dim", "Fixed", "Graph", "Guard",
    "InvalidGraph", "Leaf", "Match", "Node", "Op", "Parameter", "Quant", "Record", "Refusal",
    "Rule", "Shape", "Signature", "Size", "Source", "Tree", "Value", "constant", "matches",
    "rewrite", "symbol",
]  # fmt: skip
