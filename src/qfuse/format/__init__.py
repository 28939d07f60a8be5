"""The `.qf` file, which docs/format.md specifies. Loading runs no code from it."""

import io
import json
import os
import stat
from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO, TypeAlias

from qfuse.errors import QfuseError
from qfuse.format import container
from qfuse.format.atomic import write_atomically
from qfuse.format.decode import decode
from qfuse.format.encode import encode
from qfuse.format.pure_operators import is_allowed
from qfuse.format.rules import VERSION, Damaged, Invalid, Unreadable
from qfuse.ir import Array, Graph

__all__ = ["VERSION", "from_bytes", "read", "read_graph", "to_bytes", "write", "write_atomically"]

Path: TypeAlias = str | os.PathLike[str]
Contents: TypeAlias = tuple[list[Graph], dict[str, Any]]


def to_bytes(graphs: Sequence[Graph], extra: Mapping[str, Any] | None = None) -> bytes:
    """The file's bytes: always the same for the same graphs."""
    return b"".join(_parts(graphs, extra))


def _parts(graphs: Sequence[Graph], extra: Mapping[str, Any] | None) -> list[bytes | memoryview]:
    try:
        document, tensors = encode(graphs, extra or {})
        # Whatever the reader would refuse is refused now, while the user still has the model.
        decode(json.loads(json.dumps(document)), tensors, expands=False)
        return container.pack(document, tensors)
    except Unreadable as error:
        raise QfuseError(f"The model cannot be saved: {error.problem}.") from None


def write(path: Path, graphs: Sequence[Graph], extra: Mapping[str, Any] | None = None) -> None:
    """Saves graphs, and plain data beside them. A failure leaves an earlier file as it was."""
    write_atomically(path, *_parts(graphs, extra))


def from_bytes(data: bytes, *, custom_operators: bool = False) -> Contents:
    """The inverse of `to_bytes`."""
    return _load(io.BytesIO(data), len(data), "The saved model", custom_operators)


def read(path: Path, *, custom_operators: bool = False) -> Contents:
    """A file's graphs and extra data.

    With `custom_operators`, the caller vouches for every PyTorch operator that the file names.
    """
    if not isinstance(path, str | os.PathLike):
        raise QfuseError(f"Expected the path of a .qf file, but got {type(path).__name__}.")
    name = repr(os.fspath(path))
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise QfuseError(f"{name} is not a regular file. Give the path of a .qf file.")
        with open(path, "rb") as stream:
            return _load(stream, os.fstat(stream.fileno()).st_size, name, custom_operators)
    except OSError as error:
        raise QfuseError(f"Cannot read {name}: {error.strerror}. Check the path.") from None


def read_graph(path: Path) -> Graph:
    """The graph of a model that is wholly in its file."""
    graphs, extra = read(path)
    if len(graphs) != 1 or extra:
        raise QfuseError(
            f"Part of the model in {os.fspath(path)!r} runs as Python. "
            "Load it with qfuse.load(path, model=...), giving the float model."
        )
    return graphs[0]


def _load(stream: BinaryIO, size: int, name: str, custom_operators: bool) -> Contents:
    try:
        graphs, extra = _decode(*container.unpack(stream, size))
    except Unreadable as error:
        raise QfuseError(f"{name} {error}") from None
    except RecursionError:
        raise QfuseError(f"{name} {Damaged('it is nested too deeply')}") from None
    except MemoryError:
        raise QfuseError(f"{name} does not fit in memory. Free some, and load it again.") from None
    if not custom_operators:
        _refuse_unlisted_operators(graphs, name)
    return graphs, extra


def _decode(document: dict[str, Any], tensors: list[Array]) -> Contents:
    try:
        return decode(document, tensors)
    except Damaged as error:
        raise Invalid(error.problem) from None


def _refuse_unlisted_operators(graphs: list[Graph], name: str) -> None:
    targets = {node.attrs["target"] for g in graphs for node in g.walk() if node.op == "torch"}
    for target in sorted(targets):
        if not is_allowed(target):
            raise QfuseError(
                f"{name} calls {target[:200]!r}, which is not among the pure operators that a "
                "file may call. If you trust the file, load it with qfuse.load(path, model=...), "
                "giving the float model."
            )
