"""Warnings about a model that works, but is perhaps not what its user hoped for."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from qfuse.errors import warn
from qfuse.ir import Graph, Node
from qfuse.passes import journal
from qfuse.quantization import is_int8
from qfuse.quantization.accuracy.converter import SENSITIVE
from qfuse.quantization.calibration.sample import HELD_OUT
from qfuse.quantization.steps import reason, steps

# Below this, the error is over an eighth of the output's spread, and decisions start to change.
POOR_SNR_DB = 18.0
# A detector keeps the boxes whose scores pass a threshold, and loses some below this.
DETECTOR_SNR_DB = 25.0
# With fewer held-out samples than this, unseen inputs often fare several dB worse.
FEWEST_JUDGED = 8
# Tables that automatic precision leaves in float are told of if they add so many bytes.
LARGE_TABLE_BYTES = 2**20


def warn_of_shortcomings(graphs: Sequence[Graph]) -> None:
    nodes = [node for graph in graphs for node in steps(graph.body)]
    if not any(map(is_int8, nodes)):
        reasons = Counter(f"{node.name}: {reason(node)}" for node in nodes if reason(node))
        why = "; ".join(list(reasons)[:3]) or "the model has no arithmetic on floats"
        warn(f"Nothing was quantized ({why}). The report gives each layer's reason.")
    if skipped := [name for graph in graphs for name in journal.read(graph, "uncalibrated")]:
        warn(
            f"Calibration never reached the branch at {', '.join(skipped)}, which stays in float. "
            "To quantize it, add batches that take it."
        )
    _warn_of_float_tables(nodes)
    errors = [entry for graph in graphs for entry in journal.read(graph, "errors")]
    worst = min(errors, key=lambda entry: entry["snr_db"], default=None)
    recipes = [graph.metadata.get("qfuse.recipe", {}) for graph in graphs]
    promised = max((recipe.get("min_snr_db", 0) for recipe in recipes), default=0)
    if worst is not None and promised and worst["snr_db"] < promised:
        warn(
            f"The recipe asks for {promised:g} dB, but {worst['output']!r} reaches only "
            f"{worst['snr_db']:.1f} dB on held-out samples, and more precision does not raise it "
            "to that. Lower min_snr_db, or lift the rules that hold tensors to 8 bits."
        )
    elif worst is not None and worst["snr_db"] < POOR_SNR_DB:
        warn(
            f"The quantized model is far from the float one: {worst['output']!r} has a "
            f"signal-to-noise ratio of {worst['snr_db']:.1f} dB on the calibration data. Find the "
            "layers at fault with report(model=..., data=...), and keep them in float with "
            "Recipe(keep_float=[...]) or qfuse.tune."
        )
    elif boxes := [e for e in errors if "boxes" in e["output"] and e["snr_db"] < DETECTOR_SNR_DB]:
        warn(
            f"The quantized detector may lose boxes near its threshold: {boxes[0]['output']!r} has "
            f"a signal-to-noise ratio of {boxes[0]['snr_db']:.1f} dB on the calibration data. "
            "Count its boxes on your own data, and use qfuse.tune if too many are lost."
        )
    methods = [graph.metadata.get("qfuse.methods", {}) for graph in graphs]
    judged = max((notes.get("judged", FEWEST_JUDGED) for notes in methods), default=FEWEST_JUDGED)
    if promised and judged < FEWEST_JUDGED:
        warn(
            f"The recipe asks for {promised:g} dB, but only {judged} of the calibration samples "
            "could be held out to check that, so other inputs may fall well short of it. Calibrate "
            f"on {2 * HELD_OUT * FEWEST_JUDGED} samples or more, and keep Recipe.samples as high."
        )


def _warn_of_float_tables(nodes: Sequence[Node]) -> None:
    tables = [n for n in nodes if n.op in ("embedding", "embedding_bag") and n.reason == SENSITIVE]
    added = sum(3 * np.asarray(table["weight"].data).size for table in tables)
    if added >= LARGE_TABLE_BYTES:
        warn(
            f"Automatic precision keeps {', '.join(table.name for table in tables)} in float, "
            f"which adds {added / 1e6:.1f} MB, since the outputs need it. If size matters more, "
            f"give the recipe Rule(name={tables[0].name!r}, activation_bits=8) for each table."
        )
