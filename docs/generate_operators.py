"""Writes operators.md from the code: `python docs/generate_operators.py`."""

import inspect
import textwrap
from collections import defaultdict
from pathlib import Path

from qfuse import ops
from qfuse.export.onnx.registry import TRANSLATIONS as ONNX_TRANSLATIONS
from qfuse.frontends.torch.builder import TRANSLATIONS
from qfuse.ops.registry import Operator, Scales

PAGE = Path(__file__).with_name("operators.md")

TEMPLATE = """\
<!-- Written by docs/generate_operators.py. Edit that, and run it. -->
# Operators

Capture translates PyTorch's operators into a small set of qfuse's own. A PyTorch operator with no
translation is taken apart by PyTorch's decompositions where there is one, and otherwise runs in
float through PyTorch, as a `torch` step. So does a form that a translation does not cover.
[The report](report.md) tells what became of each layer of your model.

## qfuse's operators

Every operator that computes has a native kernel in float32, or on integers and booleans where
its summary says so. The int8 column tells what it can do with 8-bit codes:

| int8 | Meaning |
| --- | --- |
| sums | Multiplies uint8 by int8 (`matmul`: by uint8) and adds up in int32. |
| own scales | Reads and writes codes, each operand and the result with its own scale. |
| same scale | Moves or selects codes, which keep their scale. |
| table | A chain of such functions of one value becomes one `lookup`, or a layer's epilogue. |
| weights | The table is int8, and the result float. |
| converts | Goes between floats and codes. |
| float inside | Can read and write codes, but computes in float32. |

An operand with `?` is optional, and one with `*` stands for any number.

| Operator | Operands | int8 | [ONNX](onnx.md) | Summary |
| --- | --- | --- | --- | --- |
{operators}

## PyTorch operators that capture translates

These are ATen's names. In-place and `out=` spellings are made functional first.

{translations}
"""


def int8_support(op: Operator) -> str:
    if op.is_conversion:
        return "converts"
    if op.has_weight and not op.is_layer:
        return "weights"
    if op.name == "lookup" or op.name in ops.FUNCTIONS:
        return "table"
    if op.scales is Scales.OBSERVED:
        return "sums" if op.macs else "own scales"
    if op.scales is Scales.SHARED:
        return "same scale"
    return "float inside" if op.codes else ""


def operator_row(op: Operator) -> str:
    operands = ", ".join(f"`{operand}`" for operand in op.operands)
    exported = "yes" if op.name in ONNX_TRANSLATIONS else "no"
    return f"| `{op.name}` | {operands} | {int8_support(op)} | {exported} | {op.summary} |"


def translations() -> str:
    families = defaultdict(list)
    for target, function in sorted(TRANSLATIONS.items()):
        if target.startswith("qfuse."):  # The importers' own, which no model is written with.
            continue
        name = target.removeprefix("aten.").removeprefix("complex.")
        module = inspect.getmodule(getattr(function, "func", function))
        families[module.__name__.rpartition(".")[2]].append(f"`{name}`")
    return "\n\n".join(
        textwrap.fill(
            f"**{family.capitalize().replace('_', ' ')}:** {', '.join(dict.fromkeys(names))}.", 100
        )
        for family, names in sorted(families.items())
    )


def page() -> str:
    rows = [operator_row(op) for name, op in sorted(ops.OPERATORS.items())]
    return TEMPLATE.format(operators="\n".join(rows), translations=translations())


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
