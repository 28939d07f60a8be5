"""Reads sentences from lines, CSV, TSV and JSON Lines, as people and spreadsheets save them."""

import csv
import io
import json
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from qfuse.cli.messages import note
from qfuse.errors import QfuseError
from qfuse.text_files import decode, detect_encoding

Text = tuple[str, ...]
"""A sentence, or a pair of them."""
Row = tuple[int, list[str]]
"""The number of a row's first line, and its cells."""

_DELIMITERS = {".csv": ",;\t|", ".tsv": "\t,;|", ".tab": "\t,;|"}
_JSON = (".jsonl", ".ndjson", ".json")
SUFFIXES = frozenset([".txt", *_DELIMITERS, *_JSON])
_USUAL_COLUMNS = ("text", "sentence", "review", "content", "comment", "message", "query", "input")
_MARKED = ("utf-8-sig", "utf-16", "utf-32")


def read_texts(path: Path, columns: Sequence[str] = (), encoding: str | None = None) -> list[Text]:
    """The non-empty texts in a file. `columns` names or numbers a table's columns, or JSON keys."""
    if len(columns) > 2:
        raise QfuseError("--column takes one column, or two for a model of sentence pairs.")
    content, suffix = read_text(path, encoding), path.suffix.lower()
    if not content.strip():
        raise QfuseError(f"{path} is empty.")
    if suffix in _JSON:
        texts = list(_from_json(content, columns, path))
    elif suffix in _DELIMITERS or columns or _has_tabbed_header(content):
        texts = list(_from_table(content, _DELIMITERS.get(suffix, "\t,;|"), columns, path))
    else:
        texts = [(line,) for line in content.split("\n") if line.strip()]
    whole = [tuple(part.strip() for part in text) for text in texts if all(map(str.strip, text))]
    if not whole:
        raise QfuseError(f"{path} has no row with any text.")
    if len(whole) < len(texts):
        note(f"Skipping {len(texts) - len(whole)} row(s) of {path} that have no text.")
    return whole


def read_text(path: Path, encoding: str | None = None) -> str:
    """A whole file, or standard input for `-`, with plain line ends."""
    data = sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
    detected = detect_encoding(data).lower()
    # A byte-order mark is more reliable than the option, which is for all of a command's files.
    found = detected if detected in _MARKED else encoding or detected
    is_guess = not encoding and found not in (*_MARKED, "utf-8", "ascii")
    if is_guess:
        note(f"Reading {path} as {found}. If it has another encoding, give --encoding.")
    content = decode(data, found, path, ", or name its encoding, such as --encoding cp1251")
    # A stray zero byte makes any file look like UTF-16, but then it has no ASCII, not even a space.
    unbroken = 0 in data and not re.search("[ -~\\n]", content)
    if "\0" in content or (is_guess and unbroken):
        raise QfuseError(f"{path} is not text: it holds zero bytes. Save it as UTF-8 text or CSV.")
    # DOS ends a file with Ctrl-Z.
    return re.sub(r"\r+\n|\r", "\n", content.removesuffix("\x1a"))


def _key(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()


def _select(names: Sequence[str], columns: Sequence[str]) -> list[int]:
    """The positions among `names` of the wanted columns, or of those with a usual name."""
    keys = [_key(name) for name in names]
    if not columns:
        return [index for index, key in enumerate(keys) if key in _USUAL_COLUMNS]
    wanted = [_key(column) for column in columns]
    if not set(wanted) <= set(keys):
        return []
    return [index for column in wanted for index, key in enumerate(keys) if key == column]


def _choose(names: Sequence[str], columns: Sequence[str], place: str, hint: str = "") -> list[int]:
    chosen = _select(names, columns)
    if len(chosen) == max(len(columns), 1):
        return chosen
    wanted = " and ".join(map(repr, columns)) or "the text"
    fault = "more than one column could be" if chosen else "no column is named as"
    found = ", ".join(repr(name[:40]) for name in names)
    raise QfuseError(f"{place}: {fault} {wanted} among {found}. Choose with --column NAME{hint}.")


def _has_tabbed_header(content: str) -> bool:
    """Spreadsheets save tab-separated tables as .txt."""
    lines = content.split("\n", 20)[:20]
    return any("\t" in line.strip() and _select(line.split("\t"), ()) for line in lines)


def _from_table(
    content: str, delimiters: str, columns: Sequence[str], path: Path
) -> Iterator[Text]:
    content = re.sub(r'\A"?sep=."?(?=\n)', "", content)  # Excel's hint.
    numbered = bool(columns) and all(column.isdecimal() for column in columns)
    delimiter, start = _layout(content, delimiters, columns, numbered)
    rows = [row for row in _rows(content, start, delimiter, path) if any(map(str.strip, row[1]))]
    if not rows:
        return
    first = rows[0][1]
    if numbered:
        chosen = [int(column) - 1 for column in columns]
        if not all(0 <= index < len(first) for index in chosen):
            raise QfuseError(f"{path} has columns 1 to {len(first)}. Give --column one of those.")
    else:
        hint = ", or with --column NUMBER if the file has no header"
        chosen = _choose(first, columns, f"{path}, line {rows[0][0]}", hint)
        rows = [row for row in rows if list(map(_key, row[1])) != list(map(_key, first))]
    if rows and len(first) > 1 and _key(rows[-1][1][0]).rstrip(":") in ("total", "grand total"):
        note(f"Skipping the total in line {rows.pop()[0]} of {path}.")
    for line, cells in rows:
        if len(first) == 1:  # Nothing to separate, so the delimiter is part of the text.
            cells = [delimiter.join(cells)]
        if len(cells) < _width(first) or _width(cells) > len(first):
            raise QfuseError(
                f"{path}, line {line}, has {len(cells)} cell(s), but the table has {len(first)}."
                f" Complete or remove the line, and put text that holds {delimiter!r} in quotes."
            )
        yield tuple(cells[index] if index < len(cells) else "" for index in chosen)


def _width(cells: list[str]) -> int:
    return max((index + 1 for index, cell in enumerate(cells) if cell.strip()), default=0)


def _layout(
    content: str, delimiters: str, columns: Sequence[str], numbered: bool
) -> tuple[str, int]:
    """The delimiter, and how many lines of titles and comments stand above the table."""
    lines = content.split("\n", 50)[:50]
    cells = {
        (delimiter, start): next(
            csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), []
        )
        for delimiter in delimiters
        for start, line in enumerate(lines)
    }
    headers = [place for place in cells if not numbered and _select(cells[place], columns)]
    if headers:  # A title may be the word "Text" too, but it is narrower than the header.
        return max(headers, key=lambda place: (_width(cells[place]), -place[1]))
    # Without a header: the delimiter that splits the most lines.
    splits = {d: [i for i in range(len(lines)) if _width(cells[d, i]) > 1] for d in delimiters}
    delimiter = max(splits, key=lambda d: len(splits[d]))
    if len(splits[delimiter]) * 2 <= sum(bool(line.strip()) for line in lines):
        return delimiters[0], 0
    return delimiter, splits[delimiter][0]


def _rows(content: str, start: int, delimiter: str, path: Path) -> list[Row]:
    lines = io.StringIO(content).readlines()[start:]
    csv.field_size_limit(max(csv.field_size_limit(), len(content)))
    # Blanks after a delimiter are padding, unless there is only one column.
    padded = delimiter in lines[0]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=padded, strict=True)
    rows, line = [], start + 1
    try:
        for cells in reader:
            if delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
                raise csv.Error("a quote swallows the next row")
            rows.append((line, cells))
            line = start + reader.line_num + 1
    except csv.Error as error:
        if delimiter != "\t":
            raise QfuseError(
                f"{path}, line {line}, has a stray quote ({error}). Close it, and double any quote "
                "inside a quoted cell."
            ) from None
        # Many tab-separated files quote nothing, and a quote is a character like any other.
        return [(n, text.rstrip("\n").split("\t")) for n, text in enumerate(lines, start + 1)]
    return rows


def _from_json(content: str, columns: Sequence[str], path: Path) -> Iterator[Text]:
    for line, record in _json_records(content, path):
        place = f"{path}, line {line}"
        if isinstance(record, dict):
            values = [[*record.values()][index] for index in _choose([*record], columns, place)]
        else:
            values = [record]
        for value in values:
            if not isinstance(value, str | None):
                raise QfuseError(f"{place}: expected a string, not {json.dumps(value)[:40]}.")
            if value and re.search("[\ud800-\udfff]", value):
                raise QfuseError(f"{place}: a \\u escape holds half of a character. Remove it.")
        yield tuple(value or "" for value in values)


def _json_records(content: str, path: Path) -> Iterator[tuple[int, Any]]:
    """Values one after another, on a line each or not, or inside an array."""
    decoder, visible, position, line = json.JSONDecoder(), re.compile(r"[^\s,]"), 0, 1
    while found := visible.search(content, position):
        line += content.count("\n", position, found.start())
        try:
            value, position = decoder.raw_decode(content, found.start())
        except (ValueError, RecursionError) as error:
            line, cause = getattr(error, "lineno", line), getattr(error, "msg", error)
            raise QfuseError(
                f"{path}, line {line}, is not JSON ({cause}). Each line should be like "
                '{"text": "..."}.'
            ) from None
        for record in value if isinstance(value, list) else [value]:
            yield line, record
        line += content.count("\n", found.start(), position)
