"""Writes onnx-operators.md from the code: `python docs/generate_onnx_operators.py`."""

import textwrap
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from qfuse.frontends.onnx.builder import TRANSLATIONS
from qfuse.frontends.onnx.tensors import HELD_AS
from qfuse.frontends.onnx.versions import EXPANDED, NEWEST_OPSET, OLDEST_OPSET

PAGE = Path(__file__).with_name("onnx-operators.md")
# ONNX Runtime writes it into the standard's domain.
NOT_STANDARD = {"SimplifiedLayerNormalization"}

TEMPLATE = """\
<!-- Written by docs/generate_onnx_operators.py. Edit that, and run it. -->
# ONNX operators

qfuse [imports](onnx-import.md) {count} of the standard's operators, in opsets {oldest} to {newest}.
All run on its own kernels. The `onnx` package converts a model of an earlier opset first.

## The standard's operators

{standard}

## ONNX Runtime's operators

{others}

## Element types

| The file's type | Is computed in |
| --- | --- |
{types}

Arithmetic on narrow integers wraps around as it does in their own type. A cast to a narrow float
does not round, since the graph keeps float32 throughout.

## Forms that are refused

| Operator | Form |
| --- | --- |
| `Cast`, `CastLike` | To a type that is not listed above, or to 2 or 4 bits |
| `Dropout` | In training mode, with a ratio above zero |
| `RoiAlign` | `mode="max"` |
| `MatMulNBits`, `GatherBlockQuantized` | Other than 2, 4 or 8 bits; `g_idx`; blocks across rows |
| `GridSample` | Other than two or three spatial axes |
| `Loop` | One that carries a sequence for a number of steps that depends on the data |
| `If` | Branches that give different ranks, under a condition that depends on the data |
| Sequences, optionals | As the model's own inputs or outputs |
| Any | An axis, a step or a rank that depends on the data |

## How this is checked

`tests/onnx_import/test_node_cases.py` runs the `onnx` package's own backend node tests through
import and the native float kernels: every case whose operators and types are listed here. A sample
runs in `make test`, and all of them among the slow tests. Each case has its own tolerance, with an
absolute one of at least 10⁻⁶ or float32's rounding of its largest result, and of a few units in the
last place for `float16` and `bfloat16`. These tests let NaN in, which a model's call refuses.
One case is left out, because its `float64` input is closer to −1 than float32 can tell.
"""


def listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(names))


def page() -> str:
    families, others, types = defaultdict(list), list(NOT_STANDARD), defaultdict(list)
    for target, function in TRANSLATIONS.items():
        domain, _, name = target.rpartition(".")
        if domain:
            others.append(name)
        elif name not in NOT_STANDARD:
            families[function.__module__.rpartition(".")[2].capitalize()].append(name)
    for name, dtype in HELD_AS.items():
        types[dtype].append(name)
    groups = [*sorted(families.items()), ("Expanded by the `onnx` package", EXPANDED)]
    return TEMPLATE.format(
        count=sum(len(names) for _, names in groups),
        oldest=OLDEST_OPSET,
        newest=NEWEST_OPSET,
        standard="\n\n".join(
            textwrap.fill(f"**{family}:** {listed(names)}.", 100) for family, names in groups
        ),
        others=textwrap.fill(f"{listed(others)}.", 100),
        types="\n".join(f"| {listed(names)} | `{dtype}` |" for dtype, names in types.items()),
    )


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
