"""The format's version and limits, and how a file can break them."""

from typing import Any, TypeVar

from qfuse.errors import QfuseError

VERSION = 2

MAX_HEADER_BYTES = 64 << 20
MAX_TEXT_BYTES = 64 << 20
MAX_FILE_BYTES = 64 << 30
MAX_NODES = 100_000
MAX_BLOCK_DEPTH = 16
MAX_DATA_DEPTH = 32
MAX_RANK = 16
MAX_SIZE = 2**31 - 1

T = TypeVar("T")


class Unreadable(QfuseError):
    """The message continues a sentence that starts with the file's name."""

    template = "{}"

    def __init__(self, problem: str) -> None:
        super().__init__(self.template.format(problem))
        self.problem = problem


class Foreign(Unreadable):
    template = "is not a qfuse model: {}. Give a .qf file that qfuse saved."


class Damaged(Unreadable):
    template = "is damaged: {}. Copy or save it again."


class Newer(Unreadable):
    template = "needs a newer qfuse: {}. Upgrade qfuse, or quantize the model again with this one."


class Invalid(Unreadable):
    """The checksum is right, so what breaks a rule may be what a later release allows."""

    template = "is damaged, or needs a newer qfuse: {}. Upgrade qfuse, or save the model again."


class OverLimit(Unreadable):
    template = "is past a limit of the format: {}. Save a smaller model."


def check(condition: object, problem: str) -> None:
    if not condition:
        raise Damaged(problem)


def limit(amount: int, most: int, what: str) -> None:
    if amount > most:
        raise OverLimit(f"it has more than {most:,} {what}")


def expect(item: Any, kind: type[T], what: str) -> T:
    """`item`, if it is exactly of that type: `True` is no integer."""
    if type(item) is not kind:
        raise Damaged(f"{what} is {type(item).__name__}, not {kind.__name__}")
    return item


def fields(item: Any, what: str, required: str, optional: str = "") -> dict[str, Any]:
    """A JSON object with all the `required` keys. A later release may add to the `optional`."""
    keys = expect(item, dict, what).keys()
    needed = set(required.split())
    if unknown := keys - needed - set(optional.split()):
        raise Newer(f"{what} has the unknown field {brief(min(unknown))}")
    if missing := needed - keys:
        raise Damaged(f"{what} lacks the field {brief(min(missing))}")
    return dict(item)


def pair(item: Any, what: str) -> list[Any]:
    check(len(expect(item, list, what)) == 2, f"{what} is not a pair")
    return list(item)


def position(item: Any, length: int, what: str) -> int:
    check(0 <= expect(item, int, what) < length, f"{what} is out of range")
    return int(item)


def brief(item: Any) -> str:
    """Something from a file, safe to put in a message."""
    text = ascii(item)
    return text if len(text) <= 80 else text[:77] + "..."
