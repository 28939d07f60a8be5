from collections.abc import Sequence
from typing import Any, TypeAlias

STRUCTS: dict[str, tuple[int, list[tuple[str, str, int, int]]]]
CONSTANTS: dict[str, int]

_Fields: TypeAlias = Sequence[tuple[int, int]]
_Microkernel: TypeAlias = tuple[int, int, int, bool, float]

class Formulas:
    def __init__(self, formulas: Sequence[tuple[int, int, int]], sizes: int, /) -> None: ...
    def evaluate(self, sizes: Sequence[int], /) -> bytes | None: ...

class Program:
    def __init__(
        self, steps: Sequence[tuple[int, bytes, _Fields, _Fields]], slots: int, /
    ) -> None: ...

class Plan:
    def __init__(
        self,
        program: Program,
        numbers: bytes,
        arena_bytes: int,
        isa: str,
        threads: int,
        task_cycles: int,
        beside_torch: bool,
        /,
    ) -> None: ...
    @property
    def workspace_bytes(self) -> int: ...
    def run(self, slots: list[Any], seconds: Any | None) -> int: ...

def prepare(isa: str, kernel: int, arguments: bytes, /) -> tuple[bytes, int, int, int]: ...
def extremes(array: Any, /) -> tuple[float, float]: ...
def address(array: Any, /) -> int: ...
def find_int16_groups(panels: Any, reordered: Any, orders: Any, /) -> None: ...
def isas() -> list[tuple[str, int, int, int, list[str], dict[str, _Microkernel]]]: ...
def cpus() -> list[int]: ...
