"""What a report says, as plain data."""

from dataclasses import asdict, dataclass, field
from typing import Any

from qfuse.ops import OPERATORS
from qfuse.quantization.lint import Finding


@dataclass(frozen=True)
class Layer:
    """One executed step. `inputs` are the positions, among the layers, of the steps it reads."""

    name: str
    ops: list[str]
    precision: str
    engine: str
    reason: str | None
    shape: list[int]
    macs: int
    block: str
    inputs: list[int]
    snr_db: float | None = None
    seconds: float | None = None
    activation_bits: int | None = None
    saturated: float | None = None
    """The share of its values that lay beyond the range of its codes."""
    float_elements: int = 0
    """Of its weight, if it runs in float; of its largest float tensor, if PyTorch runs it."""
    weight_bits: int | None = None

    @property
    def work(self) -> int:
        return max(self.macs, self.float_elements)

    @property
    def converts(self) -> bool:
        """Whether the step only goes to or from codes."""
        return self.ops[0] in OPERATORS and OPERATORS[self.ops[0]].is_conversion


@dataclass(frozen=True)
class Range:
    """An activation's extremes in calibration, the histogram between them, and the codes' span."""

    layer: str
    seen: list[float]
    chosen: list[float]
    counts: list[int]


@dataclass(frozen=True)
class Trial:
    """A change of method that calibration tried on held-out samples."""

    change: str
    gain_db: float
    taken: bool


@dataclass(repr=False)
class Contents:
    """What runs, in what precision and why. Times are per batch; `errors` are SNRs by output."""

    layers: list[Layer] = field(default_factory=list)
    weight_bytes: int = 0
    float_weight_bytes: int = 0
    errors: dict[str, float] = field(default_factory=dict)
    seconds: float | None = None
    float_seconds: float | None = None
    notes: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    ranges: list[Range] = field(default_factory=list)
    trials: list[Trial] = field(default_factory=list)

    @property
    def macs(self) -> int:
        return sum(layer.macs for layer in self.layers)

    @property
    def int8_mac_share(self) -> float:
        """Of the layers' work; in a model without multiply-adds, of the steps that compute."""
        if self.macs:
            work = sum(layer.work for layer in self.layers)
            return sum(layer.work for layer in self.layers if not layer.reason) / work
        working = [layer for layer in self.layers if not layer.converts]
        return sum(not layer.reason for layer in working) / max(len(working), 1)

    def to_dict(self) -> dict[str, Any]:
        """Everything, as plain JSON data."""
        return {"int8_mac_share": self.int8_mac_share, "macs": self.macs, **asdict(self)}
