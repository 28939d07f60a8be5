"""Settings for quantization: defaults, and ordered rules that override them for some layers."""

from __future__ import annotations

import difflib
import functools
import os
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from fnmatch import fnmatchcase
from numbers import Real
from pathlib import Path
from typing import Any, Literal, TypeAlias

import tomli_w

from qfuse.errors import QfuseError
from qfuse.format.atomic import write_atomically
from qfuse.ir import Node
from qfuse.ir.quant import BLOCK
from qfuse.text_files import decode, detect_encoding

# "auto" leaves the choice to the model's structure, or to a trial on calibration samples.
Switch: TypeAlias = bool | Literal["auto"]
Bits: TypeAlias = Literal["auto", 8, 16]
RANGES = ("auto", "minmax", "percentile", "mse")


@dataclass(frozen=True, kw_only=True)
class _Methods:
    """What can be set both for a whole model and for some of its layers."""

    weight_bits: Literal[4, 8] = 8
    group_size: int | Literal["auto"] = "auto"
    activation_bits: Bits = "auto"
    symmetric_activations: bool = False
    per_token: Switch = "auto"
    range: str = "auto"
    percentile: float = 99.99
    bias_correction: Switch = "auto"
    equalize: Switch = "auto"
    smooth: Switch = "auto"
    error_feedback: Switch = "auto"

    def __post_init__(self) -> None:
        for field in fields(_Methods):
            value = getattr(self, field.name)
            if field.type == "Switch":
                valid = isinstance(value, bool) or value == "auto"
                _check(field.name, value, valid, 'True, False or "auto"')
            elif field.type == "bool":
                _check(field.name, value, isinstance(value, bool), "True or False")
        valid = type(self.weight_bits) is int and self.weight_bits in (4, 8)
        _check("weight_bits", self.weight_bits, valid, "8 or 4")
        size = self.group_size
        valid = size == "auto" or (type(size) is int and 0 < size < 2**31 and size % BLOCK == 0)
        _check("group_size", size, valid, f'a multiple of {BLOCK}, or "auto"')
        bits = self.activation_bits
        valid = type(bits) in (str, int) and bits in ("auto", 8, 16)
        _check("activation_bits", bits, valid, '8, 16 or "auto"')
        _check("range", self.range, self.range in RANGES, f"one of {', '.join(RANGES)}")
        valid = isinstance(self.percentile, int | float) and 50 < self.percentile <= 100
        _check("percentile", self.percentile, valid, "a number above 50 and at most 100")


@dataclass(frozen=True, kw_only=True)
class Settings(_Methods):
    """What holds for one layer, once the rules are applied."""

    keep_float: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        _check("keep_float", self.keep_float, isinstance(self.keep_float, bool), "True or False")


@dataclass(frozen=True, init=False, repr=False)
class Rule:
    """Settings for the layers that have a name, a kind of operator, or both.

    `name` is an `fnmatch` pattern for qualified module names. It takes in the modules'
    descendants too, unless `exact`.
    """

    name: str | None
    op: str | None
    exact: bool
    settings: tuple[tuple[str, Any], ...]

    def __init__(
        self, name: str | None = None, op: str | None = None, exact: bool = False, **settings: Any
    ) -> None:
        if (name is None and op is None) or not settings:
            raise QfuseError(
                "A rule needs a name or an op, and a setting. "
                'For example: Rule(name="head*", keep_float=True).'
            )
        for key, value in (("name", name), ("op", op)):
            _check(key, value, isinstance(value, str | None), "a string")
        _check("exact", exact, isinstance(exact, bool), "True or False")
        _check_names(settings, Settings, "A rule")
        Settings(**settings)
        vars(self).update(name=name, op=op, exact=exact, settings=tuple(sorted(settings.items())))

    def selects(self, node: Node) -> bool:
        """A fused step answers to each module in it, and to the kind of its first operator."""
        kinds = [node.op, *[source.op for source in node.sources if source.op != "pad"][:1]]
        if self.op is not None and self.op not in kinds:
            return False
        modules = {node.name, *(source.module for source in node.sources)}
        names = modules if self.exact else {name for m in modules for name in _lineage(m)}
        return self.name is None or any(fnmatchcase(name, self.name) for name in names)

    def to_dict(self) -> dict[str, Any]:
        selectors = {"name": self.name, "op": self.op, "exact": self.exact or None}
        return {k: v for k, v in selectors.items() if v is not None} | dict(self.settings)

    def __repr__(self) -> str:
        return f"Rule({', '.join(f'{key}={value!r}' for key, value in self.to_dict().items())})"


@dataclass(frozen=True, kw_only=True)
class Recipe(_Methods):
    """Frozen, validated settings. `keep_float` comes first among the rules; the last match wins."""

    keep_float: Sequence[str] = ()
    rules: Sequence[Rule] = ()
    min_snr_db: float | None = None
    samples: int = 64
    seed: int = 0

    def __new__(cls, *args: Any, **settings: Any) -> Recipe:
        if args:
            raise QfuseError('A recipe takes its settings by name: Recipe(keep_float=["head*"]).')
        _check_names(settings, cls, "A recipe")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        super().__post_init__()
        names = _listed("keep_float", self.keep_float, str, 'a list of names, such as ["head*"]')
        rules = _listed("rules", self.rules, (Rule, Mapping), "a list of qfuse.Rule")
        rules = tuple(
            rule if isinstance(rule, Rule) else Rule(**{str(key): rule[key] for key in rule})
            for rule in rules
        )
        vars(self).update(keep_float=names, rules=rules)
        for name, least in (("samples", 1), ("seed", 0)):
            value = getattr(self, name)
            _check(name, value, type(value) is int and value >= least, f"an integer from {least}")
        goal = self.min_snr_db
        valid = goal is None or (
            type(goal) is not bool and isinstance(goal, Real) and 0 < goal < 200
        )
        _check("min_snr_db", goal, valid, "None, or a number of decibels between 0 and 200")
        vars(self).update(min_snr_db=goal and float(goal))

    def settings(self, node: Node) -> Settings:
        """What holds for one node of a graph."""
        settings = Settings(**{field.name: getattr(self, field.name) for field in fields(_Methods)})
        for rule in self._all_rules:
            if rule.selects(node):
                settings = replace(settings, **dict(rule.settings))
        return settings

    def bits_between(self, nodes: Iterable[Node]) -> Bits:
        """The bits of a tensor that these nodes write or read.

        A rule goes before the recipe's own setting. Where rules disagree, the most bits win.
        """
        ruled = {self.settings(node).activation_bits for node in nodes} - {self.activation_bits}
        order: tuple[Bits, ...] = (16, "auto", 8)
        return next((bits for bits in order if bits in ruled), self.activation_bits)

    def check_matches(self, nodes: Iterable[Node]) -> None:
        """Raises unless each rule selects one of the nodes: a typo must not pass for a choice."""
        nodes = list(nodes)
        for rule in self._all_rules:
            if any(rule.selects(node) for node in nodes):
                continue
            sources = [source for node in nodes for source in node.sources]
            known = {name for source in sources for name in _lineage(source.module)}
            if rule.name is None:
                known = {source.op for source in sources} | {node.op for node in nodes}
            near = difflib.get_close_matches(rule.name or rule.op or "", sorted(known), 5, 0)
            raise QfuseError(
                f"The recipe's {rule} matches no layer that the model runs. Remove or correct "
                f"it. The nearest {'kinds' if rule.name is None else 'names'} are {near}."
            )

    @functools.cached_property
    def _all_rules(self) -> list[Rule]:
        return [*(Rule(name, keep_float=True) for name in self.keep_float), *self.rules]

    def to_dict(self) -> dict[str, Any]:
        rules = [rule.to_dict() for rule in self.rules]
        # TOML has no None.
        settings = {name: value for name, value in asdict(self).items() if value is not None}
        return settings | {"keep_float": list(self.keep_float), "rules": rules}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the recipe as TOML, whole or not at all."""
        write_atomically(path, tomli_w.dumps(self.to_dict()).encode())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Recipe:
        """Reads a TOML file. Settings that it leaves out have their defaults."""
        try:
            data = Path(path).read_bytes()
            return cls(**tomllib.loads(decode(data, detect_encoding(data), "the file")))
        except OSError as error:
            raise QfuseError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
        except tomllib.TOMLDecodeError as error:
            raise QfuseError(f"{path} is not valid TOML: {error}. Correct the file.") from None
        except QfuseError as error:
            raise QfuseError(f"In {path}: {error}") from None


def _lineage(module: str) -> list[str]:
    """A qualified name and those of its ancestors."""
    parts = module.split(".")
    return [".".join(parts[: length + 1]) for length in range(len(parts))]


def _check(name: str, value: object, valid: bool, expected: str) -> None:
    if not valid:
        raise QfuseError(f"The setting {name} cannot be {value!r}. Make it {expected}.")


def _check_names(settings: Iterable[str], owner: type[_Methods], subject: str) -> None:
    known = [field.name for field in fields(owner)]
    for name in settings:
        if name not in known:
            raise QfuseError(f"{subject} has no setting {name!r}. Use one of: {', '.join(known)}.")


def _listed(name: str, value: Any, kind: Any, expected: str) -> tuple[Any, ...]:
    """A tuple of the items, where one item may stand alone."""
    items = (value,) if isinstance(value, kind) or not isinstance(value, Iterable) else tuple(value)
    _check(name, value, all(isinstance(item, kind) for item in items), expected)
    return items
