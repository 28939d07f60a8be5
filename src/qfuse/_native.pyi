from collections.abc import Sequence
from typing import Any

STRUCTS: dict[str, tuple[int, list[tuple[str, str, int, int]]]]
CONSTANTS: dict[str, int]

class Program:
    def __init__(
        self,
        isa: str,
        steps: Sequence[tuple[int, int, bytes, Sequence[tuple[int, int]]]],
        slots: int,
        scratch_bytes: int,
        threads: int,
        beside_torch: bool,
        /,
    ) -> None: ...
    def run(self, slots: list[Any], seconds: Any | None) -> int: ...

def has_nan(array: Any, /) -> bool: ...
def address(array: Any, /) -> int: ...
def find_runs(panels: Any, reordered: Any, orders: Any, /) -> None: ...
def isas() -> list[tuple[str, int, int, int, int, bool, bool]]: ...
