"""What a file holds beside the segments' graphs. docs/format.md specifies these fields."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from qfuse.errors import QfuseError
from qfuse.frontends.torch.lazy.dispatch import Entry
from qfuse.frontends.torch.lazy.template import Template
from qfuse.ir import Graph

SEGMENTS = "stretches"


@dataclass(frozen=True)
class Saved:
    """`weights` and `code` are digests, which tell whether a float model is the one quantized."""

    entries: Sequence[Entry]
    weights: Mapping[str, str]
    state: set[str]
    code: str
    compiles: bool
    metadata: dict[str, Any]

    def extra(self) -> dict[str, Any]:
        return {
            SEGMENTS: [_encode_entry(entry) for entry in self.entries],
            "weights": self.weights,
            "state": sorted(self.state),
            "code": self.code,
            "compiles": self.compiles,
            "metadata": self.metadata,
        }

    @classmethod
    def read(cls, graphs: Sequence[Graph], extra: Mapping[str, Any]) -> Saved:
        remaining = list(graphs)
        try:
            notes = list(map(str, extra["metadata"]["qfuse.notes"]))
            return cls(
                entries=[
                    Entry(_decode_template(item), remaining.pop(0) if item["has_graph"] else None)
                    for item in extra[SEGMENTS]
                ],
                weights={str(name): str(digest) for name, digest in extra["weights"].items()},
                state=set(map(str, extra["state"])),
                code=str(extra["code"]),
                compiles=bool(extra.get("compiles")),
                metadata={**extra["metadata"], "qfuse.notes": notes},
            )
        except (AttributeError, LookupError, OverflowError, TypeError, ValueError):
            raise QfuseError("The file's list of segments is damaged. Save it again.") from None


def _encode_entry(entry: Entry) -> dict[str, Any]:
    template = entry.template
    return {
        "key": template.key,
        "place": template.place,
        "numbers": list(template.numbers),
        "sizes": list(template.sizes),
        "scalars": list(template.scalars),
        "inputs": list(template.inputs),
        "outputs": [list(result) for result in template.outputs],
        "has_graph": entry.graph is not None,
    }


def _decode_template(item: Mapping[str, Any]) -> Template:
    template = Template(
        key=str(item["key"]),
        place=str(item["place"]),
        numbers=tuple(n if isinstance(n, int) else float(n) for n in item["numbers"]),
        sizes=tuple(map(int, item["sizes"])),
        scalars=tuple(map(int, item["scalars"])),
        inputs=tuple(map(int, item["inputs"])),
        outputs=tuple((int(op), int(index)) for op, index in item["outputs"]),
    )
    if not template.free <= set(range(len(template.numbers))):
        raise ValueError
    return template
