"""Finds what makes a lowered graph slower or less accurate than it could be."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from qfuse.ir import Graph, Node
from qfuse.ops import quant_of
from qfuse.passes import journal
from qfuse.quantization.accuracy.converter import SENSITIVE
from qfuse.quantization.placement import KEPT
from qfuse.quantization.qdq import TIED
from qfuse.quantization.steps import maker_of, readers_of, reason, source_ops, steps

# No useful activation has a narrower range, or a wider one.
NARROWEST, WIDEST = 2.5e-7, 2.5e8


@dataclass(frozen=True)
class Finding:
    code: str
    layer: str
    message: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.layer}: {self.message} {self.remedy} [{self.code}]"


def lint(graph: Graph) -> list[Finding]:
    """Every finding, each once."""
    checks = (_unpaired, _redundant, _islands, _missed_fusions, _uncalibrated, _degenerate)
    return list(dict.fromkeys(finding for check in checks for finding in check(graph)))


def _layer(node: Node) -> str:
    """A conversion belongs to no module, so it takes the name of the nearest that does."""
    near = [node, *filter(None, map(maker_of, node.operands)), *readers_of(node.output)]
    return next((other.module for other in near if other.module), node.name)


def _unpaired(graph: Graph) -> Iterator[Finding]:
    for value in graph.body.results:
        if quant_of(value):
            yield Finding(
                "unpaired-qdq",
                _layer(value.producer) if value.producer else value.name,
                "Its result is quantized and returned as codes, with no dequantize.",
                "Dequantize the output at the end of the model.",
            )
    for node in graph.walk():
        if node.op == "quantize" and not any(readers_of(node.output)):
            yield Finding(
                "unpaired-qdq",
                _layer(node),
                "A value is quantized, but nothing reads the codes.",
                "Remove that quantize from the model.",
            )
        if node.op == "dequantize" and node.operands[0].data is not None:
            for user in readers_of(node.output):
                if user.operator.is_layer and maker_of(user["weight"]) is node:
                    yield Finding(
                        "unpaired-qdq",
                        user.name,
                        "Its weight is quantized but its input is not, so it runs in float.",
                        "Quantize its input too, or start from the float model.",
                    )


def _redundant(graph: Graph) -> Iterator[Finding]:
    for node in graph.walk():
        if node.op in ("quantize", "requantize") and (problem := _needless(node)):
            remedy = "Remove the extra pair from the model, or start from the float model."
            yield Finding("redundant-qdq", _layer(node), problem, remedy)


def _needless(node: Node) -> str | None:
    x, quant = node.operands[0], node.output.quant
    maker, readers = maker_of(x), list(readers_of(node.output))
    if x.quant == quant:
        return "Codes are requantized to the scale that they have."
    if maker is not None and maker.op == "dequantize":
        return "A value is dequantized only to be quantized again."
    if (
        maker is not None
        and maker.operator.is_conversion
        and list(readers_of(maker.output)) == [node]
    ):
        return "A value is rounded twice in a row."
    if readers and all(reader.op == "dequantize" for reader in readers):
        return "A value is quantized only to be dequantized: it loses precision and gains no speed."
    if next(u for u in x.users if u.op == node.op and u.output.quant == quant) is not node:
        return "A value is quantized twice to the same scale."
    return None


def _could_be_int8(node: Node) -> bool:
    """Float by exception. Norms, softmax and the residual stream are float by design."""
    if node.op == "torch":
        return any(value.is_float for value in node.outputs)
    avoidable = reason(node) not in (None, TIED)
    return avoidable and (node.operator.is_layer or node.reason == KEPT)


def _touches_int8(start: Node, neighbours: Callable[[Node], list[Node]]) -> bool:
    seen, frontier = {start}, [start]
    while frontier:
        for node in neighbours(frontier.pop()):
            if node.op != "return" and node not in seen:
                if not node.operator.is_view and reason(node) is None:
                    return True
                seen.add(node)
                frontier.append(node)
    return False


def _before(node: Node) -> list[Node]:
    return [value.producer for value in node.operands if value.producer]


def _after(node: Node) -> list[Node]:
    return [user for value in node.outputs for user in value.users]


def _islands(graph: Graph) -> Iterator[Finding]:
    for node in filter(_could_be_int8, steps(graph.body)):
        if _touches_int8(node, _before) and _touches_int8(node, _after):
            yield Finding(
                "float-island",
                node.name,
                f"{'+'.join(source_ops(node))} runs in float between int8 steps: {reason(node)}.",
                _island_remedy(node),
            )


def _island_remedy(node: Node) -> str:
    if node.op == "torch":
        return "Express it in operators that qfuse knows, or move it to an end of the model."
    if node.reason == SENSITIVE:
        return "Leave it, unless speed matters more than that accuracy: then set activation_bits=8."
    return "If accuracy allows, let the recipe quantize it."


def _missed_fusions(graph: Graph) -> Iterator[Finding]:
    for entry in journal.read(graph, "refusals"):
        shared = "is also" in entry["reason"]
        yield Finding(
            "missed-fusion",
            entry["layer"],
            f"{'+'.join(entry['ops'])} is not fused: {entry['reason']}.",
            "If the other use can take the final value instead, pass it that one."
            if shared
            else "Change the model so that this no longer holds, or accept one more step.",
        )


def _uncalibrated(graph: Graph) -> Iterator[Finding]:
    for layer in journal.read(graph, "uncalibrated"):
        yield Finding(
            "uncalibrated-branch",
            layer,
            "No calibration sample took this branch, so it runs in float.",
            "Add samples that take it, and quantize again.",
        )


def _degenerate(graph: Graph) -> Iterator[Finding]:
    problems: dict[str, str] = {}
    for node in graph.walk():
        quant = quant_of(node.output) if node.outputs and not node.operator.is_view else None
        if quant and not NARROWEST < (span := quant.type.steps * quant.scale) < WIDEST:
            problems[_layer(node)] = f"Its codes span a range of {span:.3g}."
    for entry in journal.read(graph, "ranges"):
        low, high = entry["seen"]
        if low == high:
            problems[entry["layer"]] = f"Calibration saw only the value {low:g} here."
    remedy = "Calibrate on real, varied inputs; if the range is right, keep the layer in float."
    for layer, problem in problems.items():
        yield Finding("degenerate-range", layer, problem, remedy)
