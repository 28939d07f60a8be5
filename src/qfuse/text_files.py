"""Turns the bytes of a file that a person saved into text."""

from qfuse.errors import QfuseError

# Unicode in its usual forms, and what Excel and Notepad write on Western Windows.
_ENCODINGS = (
    "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be",
    "ascii", "cp1252",
)  # fmt: skip


def detect_encoding(data: bytes) -> str:
    # It is slow to import, and only a reader of text needs it.
    import chardet

    found = chardet.detect(data, max_bytes=max(len(data), 1), include_encodings=_ENCODINGS)
    return found["encoding"] or "utf-8"


def decode(data: bytes, encoding: str, name: object, remedy: str = "") -> str:
    """The text without byte-order marks, which files that were joined also have in the middle."""
    try:
        return data.decode(encoding).replace("\ufeff", "")
    except LookupError:
        raise QfuseError(f"{encoding!r} is not an encoding. Try utf-8 or cp1252.") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise QfuseError(
            f"{name}, line {line}, is not {encoding} text. Save the file as UTF-8{remedy}."
        ) from None
