import codecs
import json

import pytest

from qfuse import QfuseError
from qfuse.cli.texts import read_texts

SENTENCES = ["a café, at last", 'so-called "fun"; dull', "12"]
CSV = 'id,text,label\n1,"a café, at last",1\n2,"so-called ""fun""; dull",0\n3,12,1\n'
SEMICOLONS = 'id;text;label\n1;a café, at last;1\n2;"so-called ""fun""; dull";0\n3;12;1\n'
TSV = "sentence\tlabel\n" + "".join(f"{sentence}\t1\n" for sentence in SENTENCES)
JSONL = "".join(json.dumps({"id": 1, "text": s}, ensure_ascii=False) + "\n" for s in SENTENCES)
CLEAN = {"a.csv": CSV, "a.tsv": TSV, "a.jsonl": JSONL, "a.txt": "\n".join(SENTENCES) + "\n"}
SAVED_AS = {
    "utf-8": str.encode,
    "utf-8 with a mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 big-endian": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
    "cp1252": lambda text: text.encode("cp1252"),
    "utf-16 big-endian without a mark": lambda text: text.encode("utf-16-be"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "empty lines": lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
}


@pytest.fixture
def read(tmp_path):
    def read(name, content, *columns, encoding=None):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return [" | ".join(text) for text in read_texts(path, columns, encoding)]

    return read


@pytest.mark.parametrize("form", SAVED_AS)
@pytest.mark.parametrize("name", CLEAN)
def test_encodings_and_line_ends(read, name, form):
    assert read(name, SAVED_AS[form](CLEAN[name])) == SENTENCES


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", SEMICOLONS),
        ("a.csv", "sep=;\n" + SEMICOLONS),
        ("a.CSV", TSV),
        ("a.txt", TSV),
        ("a.csv", "Reviews, March\n\n" + CSV),
        ("a.csv", "Text,,\n,,\n" + CSV),
        ("a.csv", '# the "best\n' + CSV),
        ("a.csv", CSV.replace("\n2", "\n,,\n2")),
        ("a.csv", CSV.replace("\n", ",,\n")),
        ("a.csv", CSV.replace("id,text", "ID, Text ")),
        ("a.csv", CSV.replace("\n3", "\nid,text,label\n3")),
        ("a.csv", CSV + "4,,1\n"),
        ("a.tsv", TSV + "Total\t3\n"),
        ("a.csv", "text\n" + "\n".join(SENTENCES)),
        ("a.tsv", SEMICOLONS.replace("; ", "@").replace(";", "\t").replace("@", "; ")),
        ("a.json", json.dumps([{"Sentence": s} for s in SENTENCES], indent=2)),
        ("a.jsonl", "\n".join(map(json.dumps, SENTENCES))),
    ],
)
def test_layouts(read, name, content):
    assert read(name, content) == SENTENCES


@pytest.mark.parametrize("last", ['"wow" he said', 'the end"', "plain"])
def test_a_quote_in_an_unquoted_tsv_is_a_character(read, last):
    assert read("a.tsv", f'text\tlabel\n"open\t1\n{last}\t0\n') == ['"open', last]


def test_only_line_ends_split_a_text(read):
    assert read("a.txt", "one\u2028two\x85three\n") == ["one\u2028two\x85three"]
    assert read("a.csv", 'text,label\r\n"one\r\ntwo",1\r\n') == ["one\ntwo"]


def test_chosen_columns(read):
    assert read("a.csv", "Titles\nq,the answer\nwhy,so\n", "The_Answer", "q") == ["so | why"]
    assert read("a.csv", "1;good, very\n0;bad\n", "2") == ["good, very", "bad"]
    assert read("a.jsonl", '{"text": "no", "body": "yes"}', "body") == ["yes"]


def test_a_named_encoding(read):
    assert read("a.txt", "да\nнет".encode("cp1251"), encoding="cp1251") == ["да", "нет"]
    assert read("a.txt", "да".encode("utf-16"), encoding="cp1251") == ["да"]


def test_only_a_guess_at_an_encoding_is_noted(read, capsys):
    assert read("a.txt", "✓ ½ €") == ["✓ ½ €"]
    assert read("a.txt", "Why is the sky blue?") == ["Why is the sky blue?"]
    assert not capsys.readouterr().err
    assert read("a.txt", "“½ price” for €5".encode("cp1252")) == ["“½ price” for €5"]
    assert "--encoding" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"text\nnot \x81\x8d known\n", r"line 2, is not .*--encoding"),
        ("a.txt", b"\x01\x02\x00\x03\x04 binary", "not text"),
        ("a.txt", b"a good film\x00\nand a bad one\n\n", "not text|not utf"),
        ("a.txt", " \n", "is empty"),
        ("a.csv", "text,label\n", "no row with any text"),
        ("a.csv", "sep=;\n", "no row with any text"),
        ("a.csv", "good,1\nbad,0\n", r"no column is named as the text among 'good', '1'.*NUMBER"),
        ("a.csv", "text,review\na,b\n", "more than one column"),
        ("a.csv", "text,label\ngood,1\nslow, but good,1\n", "line 3, has 3 cell"),
        ("a.csv", "text,label\ngood,1\n1 row in all\n", "line 3, has 1 cell"),
        ("a.csv", 'text,label\ngood,1\n"open,1\nbad,0\n', "line 3, has a stray quote"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": b}\n', "line 3, is not JSON"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b"}\n', r"line 2: no column .* among 'body'"),
        ("a.jsonl", '{"text": ["a"]}\n', "line 1: expected a string"),
        ("a.jsonl", '"\\ud83d"', "half of a character"),
    ],
)
def test_what_is_unclear_is_an_error(read, name, content, message):
    with pytest.raises(QfuseError, match=message):
        read(name, content)
