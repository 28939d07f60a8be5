"""Moves attention to integers where that saves time and held-out samples show no loss.

A choice is judged in the float graph, where its error is the only one. In the quantized graph any
change flips other roundings, which would drown what is measured.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from qfuse.ir import Array, Block, Graph, Node, Value
from qfuse.ir.sizes import evaluate
from qfuse.ops import bind_inputs, build
from qfuse.quantization.accuracy.evaluator import Score, decibels
from qfuse.quantization.accuracy.search import Search
from qfuse.quantization.calibration.sample import Piece
from qfuse.recipe import Recipe
from qfuse.runtime.executor import Executor

# With fewer queries or keys, quantizing them takes what the products save.
LEAST_TOKENS = 48
# Below this share of the model's multiply-adds, 8 bits save too little over 16 to be tried.
LEAST_SHARE = 0.03
# The most that a choice may add to any output's error, in dB.
TOLERANCE_DB = 0.1
# A mask hides a key with a term below this.
HIDDEN = -1e3

CAUSAL = "a decoder's attention runs in float, as it does in each step of generation"
SHORT = "attention over so few tokens is no faster in integers"
LOSSY = "held-out samples lose accuracy if this attention runs in integers"

# The bits of each attention, by its place among the graph's.
Bits = Mapping[int, int]


class AttentionSearch:
    """Judges with the samples of `search`, and adds its trials to that one's log."""

    def __init__(self, search: Search) -> None:
        self.graph, self.recipe = search.converter.plan.graph, search.converter.plan.recipe
        self.evaluator, self.macs, self.log = search.evaluator, search.costs.macs, search.log
        self.nodes = attentions_of(self.graph)

    def apply(self, qdq: Graph, score: Score, judged: bool) -> Score:
        """Changes the Q/DQ graph, whose score is given, and returns its new one.

        Unless the samples are `judged`, only the recipe's rules move an attention to integers.
        """
        ruled, reasons, open_ = triage(self.graph, self.recipe, self.evaluator.pieces)
        if ruled:
            score = self.evaluator.score(_with_bits(qdq, ruled))
        chosen: Bits = {}
        if open_ and judged:
            chosen, score = self._choose(_with_bits(qdq, ruled), score, open_)
            reasons |= {i: LOSSY for i in open_ if i not in chosen}
        mark_attentions(qdq, {**chosen, **ruled}, reasons)
        return score

    def _choose(self, qdq: Graph, score: Score, places: list[int]) -> tuple[Bits, Score]:
        promise = self.recipe.min_snr_db
        for title, bits in self._choices(places):
            added = self.evaluator.score(_with_bits(self.graph, bits)).shares
            loss = float((decibels(score.shares) - decibels(score.shares + added)).max())
            new = self.evaluator.score(_with_bits(qdq, bits)) if loss <= TOLERANCE_DB else None
            if new and promise:
                least = np.minimum(decibels(score.shares), promise)
                new = new if (decibels(new.shares) >= least).all() else None
            change = {"attention_bits": title}
            self.log.append({"change": change, "gain_db": round(-loss, 2), "taken": bool(new)})
            if new:
                return bits, new
        return {}, score

    def _choices(self, places: list[int]) -> Iterator[tuple[str, Bits]]:
        """The fastest first. The errors of early layers pass through more of the model."""
        wide = dict.fromkeys(places, 16)
        share = sum(self.macs[self.nodes[i]] for i in places) / max(sum(self.macs.values()), 1)
        if share >= LEAST_SHARE and self.recipe.activation_bits != 16:
            yield "8", dict.fromkeys(places, 8)
            if len(places) > 1:
                yield "16 then 8", wide | dict.fromkeys(places[len(places) // 2 :], 8)
        yield "16", wide


def triage(
    graph: Graph, recipe: Recipe, pieces: Sequence[Piece]
) -> tuple[dict[int, int], dict[int, str], list[int]]:
    """By their places, the attentions with a rule's bits, with a reason for float, and to judge."""
    free = {i: n for i, n in enumerate(attentions_of(graph)) if not recipe.settings(n).keep_float}
    decoding = decoding_attentions(graph, max(pieces, key=sample_length)) if free else set()
    ruled, reasons, open_ = {}, {}, []
    for place, node in free.items():
        if node in decoding:
            reasons[place] = CAUSAL
        elif bits := _ruled_bits(recipe, node):
            ruled[place] = bits
        elif _is_short(graph, node, pieces):
            reasons[place] = SHORT
        else:
            open_.append(place)
    return ruled, reasons, open_


def mark_attentions(qdq: Graph, bits: Bits, reasons: Mapping[int, str]) -> None:
    for place, node in enumerate(attentions_of(qdq)):
        node.attrs["bits"] = bits.get(place, node.attrs["bits"])
        node.reason = reasons.get(place, node.reason)


def _ruled_bits(recipe: Recipe, attention: Node) -> int | None:
    bits = recipe.settings(attention).activation_bits
    return None if bits in ("auto", recipe.activation_bits) else int(bits)


def _is_short(graph: Graph, attention: Node, pieces: Sequence[Piece]) -> bool:
    """In every sample. A size that is known only as the model runs counts as short."""
    tokens = [attention[name].shape[2] for name in ("query", "key")]
    for piece in pieces:
        sizes = defaultdict(int, bind_inputs(graph, piece.arrays))
        if min(evaluate(count, sizes) for count in tokens) >= LEAST_TOKENS:
            return False
    return True


def changed_db(
    attention: Node, known: Mapping[Value, Array], threads: int | None, **changes: Any
) -> float:
    """The signal-to-noise ratio of its result with other attributes, on these operands."""
    arrays = [np.asarray(known.get(value, value.data)) for value in attention.operands]
    params = [Value(array.dtype.name, array.shape) for array in arrays]
    forms = [build("attention", *params, **attention.attrs | own) for own in ({}, changes)]
    both = Graph.of(Block(params, forms, [form.output for form in forms]))
    exact, changed = Executor(both, threads=threads).run(arrays)
    return float(decibels(np.square(changed - exact).sum() / (np.square(exact).sum() + 1e-30)))


def sample_length(piece: Piece) -> float:
    return sum(array.size for array in piece.arrays) / piece.size


def attentions_of(graph: Graph) -> list[Node]:
    return [node for node in graph.walk() if node.op == "attention"]


def _with_bits(graph: Graph, bits: Bits) -> Graph:
    copy = graph.copy()
    nodes = attentions_of(copy)
    for place, count in bits.items():
        nodes[place].attrs["bits"] = count
    return copy


def decoding_attentions(graph: Graph, piece: Piece) -> set[Node]:
    """Causal attention, and all attention that follows it, such as a decoder's over its source.

    A mask inside a branch or a loop cannot be looked at, so it may be causal.
    """
    masked = [n for n in graph.body.nodes if n.op == "attention" and n.operand("mask")]
    copies: dict[Value, Value] = {}
    probe = replace(graph, state=()).copy(copies)
    probe.body.results = [copies[node["mask"]] for node in masked]
    probe.body.prune()
    masks = Executor(probe, threads=1).run(piece.arrays) if masked else []
    both_ways = {node for node, mask in zip(masked, masks, strict=True) if _looks_ahead(mask)}
    later: set[Value] = set()
    found: set[Node] = set()
    for node in graph.body.nodes:
        inside = [node, *(inner for block in node.blocks for inner in block.walk())]
        attentions = [n for n in inside if n.op == "attention"]
        if later.intersection(node.operands) or any(
            n.attrs["causal"] or (n.operand("mask") and n not in both_ways) for n in attentions
        ):
            later.update(node.outputs)
            found.update(attentions)
    return found


def _looks_ahead(mask: Array) -> bool:
    """Whether some query sees a later key. A row that is hidden as a whole does not count."""
    return mask.ndim < 2 or mask.shape[-2] == 1 or bool(np.triu(mask > HIDDEN, 1).any())
