"""Replaces any chain of functions of one tensor of 8-bit codes by a table of its 256 results."""

import numpy as np

from qfuse.ir import Array, Block, Node, Value, constant
from qfuse.ops import FUNCTIONS, compute, quant_of
from qfuse.ops.codes import real
from qfuse.ops.elementwise import LOOKUP_SIZE
from qfuse.passes.kinds import is_pointwise, variables


def _has_few_values(codes: Value) -> bool:
    """A table for 16 bits would not stay in the cache, and is slower than computing."""
    quant = quant_of(codes)
    return quant is not None and quant.bits == 8 and codes.data is None


def tabulate_chains(block: Block) -> None:
    """Works on Q/DQ form. The tables hold floats, until lowering absorbs a `quantize`."""
    tables: dict[Value, Array] = {}
    chains: dict[Value, tuple[Value, list[Node]]] = {}
    for node in block.nodes:
        if node.op == "dequantize" and _has_few_values(codes := node["x"]):
            tables[node.output] = real(codes, np.arange(LOOKUP_SIZE, dtype=codes.dtype))
            chains[node.output] = (codes, [])
        elif is_pointwise(node) and all(value in chains for value in variables(node)):
            roots, links = zip(*(chains[value] for value in variables(node)), strict=True)
            if len(set(roots)) == 1:
                arrays = [tables[v] if v.data is None else v.data.ravel() for v in node.operands]
                (tables[node.output],) = compute(node, arrays)
                before = dict.fromkeys(link for chain in links for link in chain)
                chains[node.output] = (roots[0], [*before, node])
    members = {chain[-1] for _, chain in chains.values() if chain}
    for value, (codes, chain) in chains.items():
        # A lone add, product or clamp has a kernel of its own.
        worthwhile = len(chain) > 1 or any(node.op in (*FUNCTIONS, "div") for node in chain)
        if worthwhile and not members.issuperset(value.users):
            last = chain[-1]
            sources = [source for node in chain for source in node.sources]
            inputs = [codes, constant(tables[value])]
            block.insert_before(last, Node("lookup", inputs, [value], sources=sources))
            block.remove(last)
    block.prune()
