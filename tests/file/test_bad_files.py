import gzip
import io
import json
import zipfile
import zlib

import numpy as np
import pytest
import safetensors.numpy
from support import specimens

from qfuse import format as file
from qfuse import runtime
from qfuse.errors import QfuseError
from qfuse.format import container, rules
from qfuse.format.encode import encode
from qfuse.ir import Block, Graph, Node, Value

GOOD = file.to_bytes([specimens.build("loop_int8")])


def edited(edit, name="residual_int8"):
    """A file with a right checksum whose document `edit` has changed."""
    document, tensors = encode([specimens.build(name)], {})
    document = json.loads(json.dumps(document))
    edit(document, document["graphs"][0])
    return b"".join(container.pack(document, tensors))


def test_a_file_cut_anywhere_is_refused():
    for length in range(len(GOOD)):
        with pytest.raises(QfuseError, match=r"cut short|empty|only \d bytes"):
            file.from_bytes(GOOD[:length])


def test_a_bit_flipped_in_any_byte_is_noticed():
    for place in range(len(GOOD)):
        data = bytearray(GOOD)
        data[place] ^= 1 << place % 8
        with pytest.raises(QfuseError):
            file.from_bytes(bytes(data))


def archive():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as opened:
        opened.writestr("data.pkl", b"")
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        pytest.param(GOOD + b"\n", "follow its end", id="longer"),
        pytest.param(b"\xef\xbb\xbf" + GOOD, "not a qfuse model", id="byte-order mark"),
        pytest.param(GOOD.decode(errors="replace").encode(), "(damaged|not a)", id="saved as text"),
        pytest.param(archive(), "zip archive", id="zip"),
        pytest.param(gzip.compress(GOOD), "gzip", id="gzip"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<!doctype html><title>404</title>", "web page"),
        (b"some other kind of file", "not a qfuse model"),
        pytest.param(safetensors.numpy.save({"w": np.ones(2)}), "no graph", id="weights"),
        pytest.param(
            (200_005).to_bytes(8, "little") + b'{"a":' + b"[" * 200_000, "nested", id="deep"
        ),
    ],
)
def test_a_foreign_file_is_named(data, cause, tmp_path):
    (tmp_path / "model.qf").write_bytes(data)
    with pytest.raises(QfuseError, match=rf"model\.qf.*{cause}"):
        runtime.load(tmp_path / "model.qf")


def test_a_path_that_is_no_file_is_named(tmp_path):
    for path, cause in [(tmp_path, "not a regular"), (tmp_path / "x", "No such"), (3, "path")]:
        with pytest.raises(QfuseError, match=cause):
            runtime.load(path)


@pytest.mark.parametrize(
    "edit",
    [
        lambda document, graph: document.update(version=file.VERSION + 1, more=1),
        lambda document, graph: graph["body"]["nodes"][1].update(op="fft"),
        lambda document, graph: graph["body"]["nodes"][1]["attrs"].update(novel=1),
        lambda document, graph: graph["body"]["nodes"][1]["inputs"].update(novel=0),
        lambda document, graph: graph.update(novel=[]),
        lambda document, graph: graph["values"][1]["quant"]["type"].update(bits=3),
        lambda document, graph: graph["values"][2]["quant"]["type"].update(bits=2, group=32),
    ],
)
def test_a_newer_file_asks_for_an_upgrade(edit):
    with pytest.raises(QfuseError, match="model needs a newer qfuse"):
        file.from_bytes(edited(edit))


@pytest.mark.parametrize(
    ("attribute", "item"),
    [
        ("stride", [1.0, 1]),
        ("stride", [True, 1]),
        ("stride", [0, 1]),
        ("stride", [1]),
        ("stride", [2**40, 1]),
        ("stride", [{"$size": "n"}, 1]),
        ("padding", [[1, 1], [-1, 1]]),
        ("padding", [[1, 1], [{"$size": "unbound"}, 1]]),
        ("padding", [[1, 1], [{"$size": "__import__('os')"}, 1]]),
        ("groups", 2),
        ("groups", None),
        ("activation", "system"),
        ("clamp", [0]),
        ("clamp", [{"$float": "nan"}, 1]),
    ],
)
def test_a_bad_attribute_is_refused(attribute, item):
    def edit(document, graph):
        graph["body"]["nodes"][1]["attrs"][attribute] = item

    with pytest.raises(QfuseError, match="damaged, or needs a newer qfuse"):
        file.from_bytes(edited(edit))


@pytest.mark.parametrize(
    "edit",
    [
        lambda document, graph: graph["body"]["nodes"].reverse(),
        lambda document, graph: graph["body"].update(results=[-1]),
        lambda document, graph: graph["values"][1]["quant"].update(scale=0.0),
        lambda document, graph: graph["values"][1]["quant"].update(zero_point=256),
        lambda document, graph: graph["values"][1]["quant"]["type"].update(bits=16),
        lambda document, graph: graph["body"]["nodes"][1]["inputs"].pop("weight"),
        lambda document, graph: graph["body"]["nodes"][1]["inputs"].update(bias=[0]),
        lambda document, graph: graph["values"][2].update(data=10**6),
        lambda document, graph: graph["values"][2].update(shape=[16, 3, 3, 4]),
        lambda document, graph: graph["values"][0].update(dtype="object"),
        lambda document, graph: graph.update(result={"leaf": 1}),
        lambda document, graph: graph.update(result={"leaf": 0, "scalar": True}),
        lambda document, graph: graph.update(parameters=[]),
        lambda document, graph: graph.update(guards=[[{"$size": "z"}, ""]]),
        lambda document, graph: graph.update(metadata={"$pickle": ""}),
    ],
)
def test_a_graph_that_does_not_hang_together_is_refused(edit):
    with pytest.raises(QfuseError, match="damaged"):
        file.from_bytes(edited(edit))


def nest_blocks(document, graph):
    for _ in range(rules.MAX_BLOCK_DEPTH + 1):
        node = {"op": "if", "inputs": {}, "outputs": [], "blocks": [graph["body"]]}
        graph["body"] = {"params": [], "nodes": [node], "results": []}


@pytest.mark.parametrize(
    ("edit", "what"),
    [
        (nest_blocks, "nested blocks"),
        (lambda d, graph: d.update(extra=json.loads('{"a":' * 40 + "1" + "}" * 40)), "nested data"),
        (lambda d, graph: graph["body"].update(nodes=[0] * (rules.MAX_NODES + 1)), "nodes"),
        (lambda d, graph: graph["values"][0].update(shape=[1] * 17), "dimensions"),
    ],
)
def test_a_file_past_a_limit_is_refused(edit, what):
    with pytest.raises(QfuseError, match=f"past a limit.*{what}"):
        file.from_bytes(edited(edit))


@pytest.mark.parametrize(
    ("packed", "cause"),
    [
        (zlib.compress(bytes(600)), "bytes of long texts"),
        (zlib.compress(b"text")[:-1], "does not end"),
        (zlib.compress(b"text") + b"!", "does not end"),
        (zlib.compress(b"\xff"), "not compressed UTF-8"),
        (b"text", "not compressed UTF-8"),
    ],
    ids=["too long together", "cut", "longer", "no UTF-8", "plain"],
)
def test_a_bad_long_text_is_refused(packed, cause, monkeypatch):
    monkeypatch.setattr(rules, "MAX_TEXT_BYTES", 1000)
    document, tensors = encode([], {"array": np.frombuffer(packed, np.uint8)})
    document["extra"] = {"first": {"$text": 0}, "second": {"$text": 0}}
    with pytest.raises(QfuseError, match=cause):
        file.from_bytes(b"".join(container.pack(document, tensors)))


def test_a_huge_header_is_refused_unread(tmp_path):
    with open(tmp_path / "model.qf", "wb") as stream:
        stream.write((2**31).to_bytes(8, "little") + b"{")
        stream.truncate(2**31 + 8)
    with pytest.raises(QfuseError, match="past a limit"):
        runtime.load(tmp_path / "model.qf")


@pytest.mark.parametrize("target", ["aten.from_file.default", "os.system", "mine.scale.default"])
def test_only_listed_operators_load_unless_the_caller_vouches(target):
    x, y = Value("float32", (2,)), Value("float32", (2,))
    node = Node("torch", [x], [y], {"target": target, "args": (), "kwargs": ()})
    data = file.to_bytes([Graph.of(Block([x], [node], [y]))])
    with pytest.raises(QfuseError, match="pure operators"):
        file.from_bytes(data)
    (graph,), _ = file.from_bytes(data, custom_operators=True)
    assert graph.body.nodes[0].attrs["target"] == target
