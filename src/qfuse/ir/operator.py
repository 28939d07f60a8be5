"""What an operator declares, and the table of all of them, which `qfuse.ops` fills."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from qfuse.ir.sizes import Dim, Shape

Attrs: TypeAlias = Mapping[str, Any]
# Takes the attributes, then each operand's shape (or None). Gives a shape, or a list of them.
ShapeRule: TypeAlias = Callable[..., Shape | list[Shape]]
# Takes the node, its attributes with sizes evaluated, then each operand's array (or None).
Reference: TypeAlias = Callable[..., Any]

REQUIRED: Any = object()


class Kind(enum.Enum):
    """The family of operators that passes treat alike."""

    VIEW = "shows its operand's elements in another arrangement, and copies nothing"
    COPY = "picks, joins or pads elements, and changes none"
    ELEMENTWISE = "arithmetic on each element of its broadcast operands"
    PER_CHANNEL = "a cheap function of each element, with constants for each channel"
    DECISION = "a comparison, index or cast, which the smallest change of an operand can flip"
    AVERAGE = "a sum or a mean, over windows or whole axes"
    EXTREME = "the largest or smallest, over windows or whole axes"
    INTERPOLATION = "weighted means of neighbouring elements"
    LAYER = "sums of products of `x` and `weight`, then `bias`, `residual` and `gain`"
    EMBEDDING = "reads the rows of its `weight`"
    RECURRENT = "multiplies a float state by its `weight` at each time step"
    PRODUCT = "sums of products of two activations"
    CONVERSION = "converts to, from or between codes"
    CONTROL = "the interpreter runs it between native partitions, and its outputs' types are given"
    OTHER = "passes assume nothing of it"


class Axes(enum.Enum):
    """What an operator does to its operands' axes, which decides their layout in memory."""

    KEPT = "each axis means in the output what it meant in the operands"
    SPATIAL = "it works on [batch, channel, *space], and wants the channels last in memory"
    OTHER = "it moves or mixes axes, or wants rows"


class Scales(enum.Enum):
    """How the scales of an operator's activations relate."""

    OBSERVED = "each operand and the output has its own scale, or is float"
    SHARED = "moves or selects codes: the output has the first operand's scale"
    FLOAT = "computes in float, though it can read and write codes"
    NONE = "is never given codes by lowering"


@dataclass(frozen=True)
class Attribute:
    """An attribute's type. A tuple with `per_spatial_axis` has one item for each such axis."""

    accepts: Callable[[Any], bool]
    default: Any = REQUIRED
    per_spatial_axis: bool = False

    def __call__(self, default: Any) -> Attribute:
        """The same type, with a default."""
        return replace(self, default=default)


class Operand(NamedTuple):
    """`accepts` holds dtypes, "codes" for a quantized activation and "weight" for a weight."""

    name: str
    accepts: frozenset[str]
    optional: bool = False
    variadic: bool = False

    def __str__(self) -> str:
        return self.name + "?" * self.optional + "*" * self.variadic


@dataclass(frozen=True, kw_only=True)
class Operator:
    """One operator's definition. What has a default here is safe to leave out."""

    name: str
    summary: str
    operands: tuple[Operand, ...]
    kind: Kind
    axes: Axes
    scales: Scales
    # Whether the reference gives the kernels' bits on every CPU, so that it may fold constants.
    exact: bool
    shape: ShapeRule | None = None
    reference: Reference | None = None
    attributes: Mapping[str, Attribute] = field(default_factory=dict)
    # The outputs' dtypes before quantization. `None` stands for that of the first operand.
    dtypes: tuple[str | None, ...] = (None,)
    # Whether its two operands may match a pattern in either order: see `Match.swapped`.
    commutative: bool = False
    # Why it runs in float even between int8 steps, for the report.
    why_float: str = ""
    blocks: int = 0
    macs: Callable[..., Dim] | None = None
    # Takes a node, and raises `ShapeError` for what types and the shape rule cannot express.
    check: Callable[[Any], None] | None = None

    @cached_property
    def attrs(self) -> Attrs:
        """Each attribute's default, or `REQUIRED`."""
        return {name: attribute.default for name, attribute in self.attributes.items()}

    @cached_property
    def positions(self) -> Mapping[str, int]:
        return {operand.name: index for index, operand in enumerate(self.operands)}

    @property
    def codes(self) -> tuple[str, ...]:
        """The operands that may be quantized activations."""
        return tuple(operand.name for operand in self.operands if "codes" in operand.accepts)

    @property
    def is_view(self) -> bool:
        return self.kind is Kind.VIEW

    @property
    def is_control(self) -> bool:
        return self.kind is Kind.CONTROL

    @property
    def is_layer(self) -> bool:
        return self.kind is Kind.LAYER

    @property
    def is_conversion(self) -> bool:
        return self.kind is Kind.CONVERSION

    @property
    def has_weight(self) -> bool:
        """Whether its `weight` is one that quantization rounds."""
        return self.kind in (Kind.LAYER, Kind.EMBEDDING, Kind.RECURRENT)

    @property
    def is_spatial(self) -> bool:
        return self.axes is Axes.SPATIAL

    @property
    def keeps_axes(self) -> bool:
        return self.axes is Axes.KEPT

    @property
    def shares_scale(self) -> bool:
        return self.scales is Scales.SHARED

    @property
    def has_epilogue(self) -> bool:
        """Whether it can apply an activation and a clamp to its result."""
        return "activation" in self.attributes

    def operand_at(self, index: int) -> Operand:
        return self.operands[min(index, len(self.operands) - 1)]

    def operand_name(self, index: int) -> str:
        return self.operand_at(index).name

    def takes_codes(self, index: int) -> bool:
        return "codes" in self.operand_at(index).accepts

    def infer(self, attrs: Attrs, shapes: Sequence[Shape | None]) -> list[Shape]:
        assert self.shape is not None
        result = self.shape(attrs, *shapes)
        return result if isinstance(result, list) else [result]


OPERATORS: dict[str, Operator] = {}
# Those that only the runtime makes. No pass, file or exporter meets them.
RUNTIME_OPERATORS: dict[str, Operator] = {}


def definition(name: str) -> Operator:
    return OPERATORS.get(name) or RUNTIME_OPERATORS[name]


# It closes every block, and stands nowhere else.
RETURN = Operator(
    name="return",
    summary="Gives the block's results.",
    operands=(Operand("results", frozenset(), variadic=True),),
    kind=Kind.CONTROL,
    axes=Axes.OTHER,
    scales=Scales.NONE,
    exact=False,
)
