"""The calibrator of a model from token ids to the logits of its vocabulary."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from qfuse.ir import Array, Node
from qfuse.ops import bind_inputs
from qfuse.passes import journal
from qfuse.quantization import lower
from qfuse.quantization.accuracy.converter import Methods
from qfuse.quantization.accuracy.evaluator import Evaluator, decibels
from qfuse.quantization.accuracy.lockstep import Lockstep
from qfuse.quantization.accuracy.precision import POOR_DB
from qfuse.quantization.calibration.plan import CalibrationPlan
from qfuse.quantization.calibration.sample import Piece
from qfuse.quantization.calibrator import Calibrator, Conversion
from qfuse.quantization.language.attention import choose_attention_bits
from qfuse.quantization.language.judging import result_errors
from qfuse.quantization.language.sparing import is_open, spared_layers, sparing_notes
from qfuse.quantization.language.sweep import Sweep
from qfuse.quantization.language.tokens import enough, scrambled
from qfuse.quantization.language.vocabulary import common_tokens, split_vocabulary
from qfuse.quantization.weights import weight_group
from qfuse.spill import is_large

# Layers are fitted to about so many tokens, by the fewest bits of any, and judged on so many.
FITTED_TOKENS, JUDGED_TOKENS = {8: 4096, 4: 6144}, 512
# At 4 bits, a piece of random tokens joins every so many of text.
SCRAMBLED = 3


def is_language_model(plan: CalibrationPlan) -> bool:
    """Whether it gives a logit for each row of its table, and needs no range or search.

    It may also give what an encoder hands to its layers.
    """
    graph, placement = plan.graph, plan.placement
    tables = [node for node in placement.modes if node.op == "embedding"]
    weighted = [node for node in graph.body.nodes if node.operator.has_weight]
    if not (tables and plan.layers and graph.outputs and weighted[-1:] == plan.layers[-1:]):
        return False
    head = plan.layers[-1]
    return (
        any(table["weight"].shape[0] == head["weight"].shape[0] for table in tables)
        and graph.outputs[0].shape == head.output.shape
        and {layer["x"] for layer in plan.layers[:-1]}.issuperset(graph.outputs[1:])
        and len(placement.modes) == len(tables) + len(plan.layers)
        and all(placement.modes[layer] == "per_token" for layer in plan.layers)
        and all(layer["x"].data is None for layer in plan.layers)
        and not (placement.readers or plan.shared or graph.state or plan.recipe.min_snr_db)
        and not any(node.blocks or node.op == "bind" for node in graph.body.nodes)
    )


class LanguageCalibrator(Calibrator):
    """It observes nothing as batches come, and so need not run them."""

    @property
    def must_run(self) -> bool:
        """A small model runs all the same, which tells the range of its outputs."""
        return not is_large(self.plan.graph)

    def add(self, arrays: Sequence[Array], outputs: Sequence[Array] | None = None) -> None:
        if outputs is None:  # What comes before the first layer runs, which checks the ids.
            graph = self.plan.graph
            bind_inputs(graph, arrays)
            Lockstep(graph, [arrays], self._threads).run_up_to(self.plan.layers[0])
        super().add(arrays, outputs)

    def convert(self, progress: Callable[[str], None] = lambda stage: None) -> Conversion:
        fitted, held_out = self._pieces()
        plan, heads = self._with_rare_tokens(fitted)
        head, spared = heads[0], spared_layers(plan, *heads[1:])
        groups = {
            n: None if n in spared else weight_group(n, plan.settings[n]) for n in plan.layers
        }
        bits = 4 if any(groups.values()) else 8
        judged = enough(plan.graph, head["x"], held_out or fitted, JUDGED_TOKENS)
        pieces = enough(plan.graph, head["x"], fitted, FITTED_TOKENS[bits])
        if bits == 4:
            vocabulary = len(np.asarray(self.plan.layers[-1]["weight"].data))
            count = max(len(pieces) // SCRAMBLED, 1)
            pieces += scrambled(self.plan.graph, vocabulary, pieces[:count])
        sweep = Sweep(plan, groups, pieces, judged, self._threads)
        candidate = sweep.run(progress)
        floats = sweep.exact.known[: len(judged)]
        del sweep
        progress("Measuring the error")
        qdq = candidate.qdq()
        choose_attention_bits(plan, qdq, judged, threads := self._threads)
        softmax, *errors = result_errors(
            heads, floats, plan.graph.outputs, lower(qdq), judged, threads
        )
        notes: dict[str, Any] = asdict(Methods(per_token=True, equalize=False)) | {"trials": []}
        qdq.metadata["qfuse.methods"] = notes
        for note in sparing_notes(spared):
            journal.note(qdq, note)
        evaluator = functools.cache(lambda: Evaluator(plan.graph, judged, threads))
        swept = Conversion(qdq, decibels(np.array(errors)).tolist(), notes, candidate, evaluator)
        may_upgrade = bits == 8 and plan.recipe.activation_bits == "auto"
        if may_upgrade and decibels(min(errors[0], softmax)) < POOR_DB:
            return max(swept, super().convert(progress), key=lambda result: result.snrs_db[0])
        return swept

    def _with_rare_tokens(self, pieces: Sequence[Piece]) -> tuple[CalibrationPlan, list[Node]]:
        """The plan to follow, and its layers that give the logits: two, if some tokens are rare."""
        plan, head = self.plan, self.plan.layers[-1]
        tables = [table for table, layer in plan.tied.items() if layer is head]
        if all(is_open(plan, node) for node in (head, *tables)) and (
            count := common_tokens(plan, pieces, self._threads)
        ):
            plan = split_vocabulary(plan, count)
            return plan, plan.layers[-2:]
        return plan, [head]
