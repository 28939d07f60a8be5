"""A JSON document and numbered tensors, as a checksummed safetensors file.

The safetensors library copies every tensor as it reads or writes, which doubles the peak of memory,
and its reader kills the process if the file shrinks. So both are done here.
"""

import json
import math
import mmap
import zlib
from collections.abc import Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from qfuse.format import rules
from qfuse.format.rules import Damaged, Foreign, Newer, brief, check, expect, limit
from qfuse.ir import Array
from qfuse.spill import one_at_a_time

KEY = "qfuse"
CHECKSUM = "crc32"
DTYPES = {
    "BOOL": "bool", "U8": "uint8", "I8": "int8", "U16": "uint16", "I16": "int16", "U32": "uint32",
    "I32": "int32", "U64": "uint64", "I64": "int64", "F16": "float16", "F32": "float32",
    "F64": "float64",
}  # fmt: skip
_PREFIX = 8
_LOOKALIKES = {
    b"PK\x03\x04": "it is a zip archive, as PyTorch saves them; quantize that model first",
    b"\x1f\x8b\x08": "it is compressed with gzip; unpack it first",
    b"version https://git-lfs": "it is a Git LFS pointer; fetch the file with `git lfs pull`",
    b"<!DOCTYPE": "it is a web page, perhaps from a download that failed",
}


class _Entry(NamedTuple):
    start: int
    stop: int
    name: str
    dtype: str
    shape: tuple[int, ...]


def pack(document: dict[str, Any], tensors: Sequence[Array]) -> list[bytes | memoryview]:
    """The file in parts, which share the tensors' memory."""
    text = json.dumps(document, separators=(",", ":"), allow_nan=False)
    limit(len(text), rules.MAX_HEADER_BYTES, "bytes of graphs and metadata")
    checksum = np.zeros(4, np.uint8)
    named = {CHECKSUM: checksum} | {str(index): tensor for index, tensor in enumerate(tensors)}
    # The widest types come first, so that each tensor is aligned.
    names = sorted(named, key=lambda name: -named[name].itemsize)
    header: dict[str, Any] = {"__metadata__": {KEY: text}}
    codes, offset = {dtype: code for code, dtype in DTYPES.items()}, 0
    for name in names:
        tensor, start = named[name], offset
        offset += tensor.nbytes
        kind = codes[tensor.dtype.name]
        header[name] = {"dtype": kind, "shape": tensor.shape, "data_offsets": [start, offset]}
    head = json.dumps(header, separators=(",", ":")).encode()
    head += b" " * (-len(head) % _PREFIX)
    head = len(head).to_bytes(_PREFIX, "little") + head
    raw = {name: named[name].reshape(-1).view(np.uint8).data for name in names}
    total = zlib.crc32(head)
    for name in one_at_a_time(names):
        total = total if name == CHECKSUM else zlib.crc32(raw[name], total)
    checksum[:] = list(total.to_bytes(4, "little"))
    return [head, *raw.values()]


def unpack(stream: BinaryIO, size: int) -> tuple[dict[str, Any], list[Array]]:
    head, header = _read_header(stream, size)
    document = _document(header.pop("__metadata__", None))
    entries = sorted(_entry(name, item) for name, item in header.items())
    stops = [0, *(entry.stop for entry in entries)]
    check([entry.start for entry in entries] == stops[:-1], "its tensors overlap or leave gaps")
    _check_length(size, len(head) + stops[-1])
    check(size == len(head) + stops[-1], f"{size - len(head) - stops[-1]:,} bytes follow its end")
    names = [str(index) for index in range(len(header) - 1)]
    check(header.keys() == {CHECKSUM, *names}, "its tensors have other names")

    tensors, checksum = {}, zlib.crc32(head)
    for entry in entries:
        raw = _allocate(entry.stop - entry.start)
        got = stream.readinto(raw)  # type: ignore[attr-defined]
        check(got == len(raw), "it was cut short while it was being read")
        check(entry.dtype != "bool" or raw.max(initial=0) <= 1, "a boolean is neither 0 nor 1")
        if entry.name != CHECKSUM:
            checksum = zlib.crc32(raw.data, checksum)
        tensors[entry.name] = raw.view(entry.dtype).reshape(entry.shape)
    stored = tensors[CHECKSUM].tobytes()
    check(stored == checksum.to_bytes(4, "little"), "its checksum does not match its contents")
    return document, [tensors[name] for name in names]


def _allocate(size: int) -> Array:
    """A large tensor gets pages of its own, which go back to the system once it has been packed."""
    if size < 1 << 16:
        return np.empty(size, np.uint8)
    try:
        return np.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), np.uint8)
    except OSError:
        raise MemoryError from None


def _check_length(size: int, needed: int) -> None:
    check(size >= needed, f"it is cut short, at {size:,} bytes of at least {needed:,}")


def _read_header(stream: BinaryIO, size: int) -> tuple[bytes, dict[str, Any]]:
    start = stream.read(32)
    stream.seek(0)
    if start[_PREFIX : _PREFIX + 1] != b"{":
        if size <= _PREFIX:
            raise Foreign(f"it has only {size} bytes" if size else "it is empty")
        hints = [
            hint for magic, hint in _LOOKALIKES.items() if start.upper().startswith(magic.upper())
        ]
        raise Foreign(hints[0] if hints else "it does not start like one")
    length = _PREFIX + int.from_bytes(start[:_PREFIX], "little")
    _check_length(size, length)
    limit(length - _PREFIX, rules.MAX_HEADER_BYTES, "bytes of graphs and metadata")
    limit(size, rules.MAX_FILE_BYTES, "bytes")
    head = stream.read(length)
    return head, _parse(head[_PREFIX:], "its header")


def _parse(text: bytes | str, what: str) -> dict[str, Any]:
    try:
        parsed = json.loads(text.decode() if isinstance(text, bytes) else text)
    except ValueError:
        raise Damaged(f"{what} is not valid JSON") from None
    return expect(parsed, dict, what)


def _document(metadata: Any) -> dict[str, Any]:
    if not isinstance(metadata, dict) or KEY not in metadata:
        raise Foreign("it holds tensors, but no graph")
    document = _parse(expect(metadata[KEY], str, "its graph"), "its graph")
    # The version is read first, since a later one may change anything else.
    version = expect(document.get("version"), int, "its version")
    if version > rules.VERSION:
        raise Newer(f"its format is version {brief(version)}, and this one reads {rules.VERSION}")
    check(version >= 1, "its version is not positive")
    return document


def _entry(name: str, item: Any) -> _Entry:
    what = f"the tensor {brief(name)}"
    keys = expect(item, dict, what).keys()
    check(keys == {"dtype", "shape", "data_offsets"}, f"{what} has other fields")
    dtype = DTYPES.get(expect(item["dtype"], str, f"the dtype of {what}"), "")
    shape, span = (
        [
            expect(n, int, f"a size of {what}")
            for n in expect(item[key], list, f"the {key} of {what}")
        ]
        for key in ("shape", "data_offsets")
    )
    limit(len(shape), rules.MAX_RANK, "dimensions in a tensor")
    valid = dtype and len(span) == 2 and all(0 <= n <= rules.MAX_FILE_BYTES for n in shape + span)
    check(valid and math.prod(filter(None, shape)) <= rules.MAX_FILE_BYTES, f"{what} is not valid")
    check(
        span[1] - span[0] == math.prod(shape) * np.dtype(dtype).itemsize, f"{what} has a wrong size"
    )
    return _Entry(span[0], span[1], name, dtype, tuple(shape))
