import json
import os
import pickle
import threading

import numpy as np
import pytest
import safetensors
from support import specimens

from qfuse import format as file
from qfuse import ops, runtime
from qfuse.errors import QfuseError
from qfuse.ir import Block, Branch, Fixed, Graph, Guard, Leaf, Parameter, Signature, constant
from qfuse.ir.sizes import call


def test_specimens_use_every_operator_that_runs_without_pytorch():
    used = {node.op for name in specimens.SPECIMENS for node in specimens.build(name).walk()}
    assert set(ops.OPERATORS) - used == {"torch", "observe"}


def test_every_attribute_has_a_kind_that_accepts_its_default():
    for declared in ops.OPERATORS.values():
        for attribute in declared.attributes.values():
            has_default = attribute.default is not ops.registry.REQUIRED
            assert attribute.accepts(attribute.default) == has_default


def test_signature_guards_metadata_and_extra_come_back():
    graph = specimens.build("encoder_int8")
    nested = Branch("dict", (Leaf(0), Branch("list", (Leaf(1), Fixed(None)))), ("ids", 3))
    parameters = (Parameter("batch", nested), Parameter("top", Fixed(float("inf")), True))
    result = Branch("record", (Leaf(1), Fixed("ü\n")), ("logits", "note"))
    graph.signature = Signature(parameters, result, "bfloat16")
    graph.guards = (Guard(call("le", specimens.T, 12), "t <= 12"),)
    graph.metadata = {"labels": {0: "cat", 1: "猫"}, "$odd": (1, [2.5, None]), "snr": -np.inf}
    extra = {"counts": np.arange(3), "nan": float("nan"), "mean": np.float32(0.5)}
    (first, second), back = file.from_bytes(file.to_bytes([graph, graph], extra))
    assert (first.signature, first.guards) == (graph.signature, graph.guards)
    assert first.metadata == second.metadata == graph.metadata
    np.testing.assert_equal(back, extra)


@pytest.mark.parametrize("dtype", ["bool", "int16", "float16", ">f8", "complex64", "complex128"])
@pytest.mark.parametrize("shape", [(), (0, 3), (3, 2)])
def test_constants_of_any_type_and_layout_come_back(dtype, shape):
    data = np.random.default_rng(0).normal(size=shape) * (5 + 2j if "complex" in dtype else 5)
    data = np.asarray(data).astype(dtype).T
    (graph,), _ = file.from_bytes(file.to_bytes([Graph.of(Block([], [], [constant(data)]))]))
    assert graph.body.results[0].dtype == data.dtype.name
    np.testing.assert_array_equal(graph.body.results[0].data, data)


def test_a_long_text_is_compressed_and_comes_back():
    graph, text = specimens.build("bags_int8"), '{"é\ud800": "\\"}' * 20_000
    short = len(file.to_bytes([graph]))
    graph.metadata = {"nested": {"tokenizer": text}, "keys": {text[:20_000]: 1}}
    assert file.from_bytes(file.to_bytes([graph]))[0][0].metadata == graph.metadata
    del graph.metadata["keys"]
    assert len(file.to_bytes([graph])) < short + len(text) // 10


def test_equal_constants_are_stored_once():
    table = np.random.default_rng(0).normal(size=10_000).astype(np.float32)
    graphs = [Graph.of(Block([], [], [constant(table.copy())])) for _ in range(4)]
    assert table.nbytes < len(file.to_bytes(graphs)) < 1.1 * table.nbytes


def test_the_safetensors_library_reads_the_file(tmp_path):
    graph = specimens.build("residual_int8")
    file.write(tmp_path / "model.qf", [graph])
    with safetensors.safe_open(tmp_path / "model.qf", "numpy") as opened:
        document = json.loads(opened.metadata()["qfuse"])
        weight = next(v for v in document["graphs"][0]["values"] if "scales" in v.get("quant", ()))
        stored = opened.get_tensor(str(weight["data"]))
    np.testing.assert_array_equal(stored, graph.body.nodes[1].inputs[1].data)


def test_a_loaded_model_outlives_its_file(tmp_path):
    graph, path = specimens.build("residual_int8"), tmp_path / "model.qf"
    inputs = specimens.example(graph)
    file.write(path, [graph])
    model = runtime.load(path)
    os.truncate(path, 0)
    np.testing.assert_array_equal(model(*inputs), runtime.Model(graph)(*inputs))


@pytest.mark.parametrize("fault", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_old_file_alone(fault, tmp_path, monkeypatch):
    def fail(descriptor):
        raise fault

    path = tmp_path / "model.qf"
    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(QfuseError if isinstance(fault, OSError) else KeyboardInterrupt):
        file.write(path, [specimens.build("mobile_int8")])
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == b"old"


@pytest.mark.skipif(os.name == "nt", reason="Windows has other permissions, and guards links.")
def test_saving_again_keeps_links_and_permissions(tmp_path):
    path, link = tmp_path / "model.qf", tmp_path / "latest.qf"
    path.touch(0o600)
    link.symlink_to(path)
    file.write(link, [specimens.build("mobile_int8")])
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o600
    assert file.read_graph(path).body.nodes


@pytest.mark.parametrize(("name", "cause"), [("no/model.qf", "No such"), ("", "not a regular")])
def test_a_bad_destination_is_named(name, cause, tmp_path):
    with pytest.raises(QfuseError, match=cause):
        file.write(tmp_path / name, [specimens.build("mobile_int8")])


def test_a_file_is_replaced_while_a_reader_has_it_open(tmp_path):
    path = tmp_path / "model.qf"
    path.write_bytes(b"old")
    with path.open("rb") as reader:
        threading.Timer(0.05, reader.close).start()  # Windows has to wait for this.
        file.write_atomically(path, b"new")
    assert path.read_bytes() == b"new"


def test_objects_in_metadata_are_refused_not_pickled():
    graph = specimens.build("mobile_int8")
    graph.metadata["hook"] = pickle.dumps
    with pytest.raises(QfuseError, match=r"cannot be saved.*builtin_function"):
        file.to_bytes([graph])


def test_a_model_in_several_graphs_needs_its_python(tmp_path):
    file.write(tmp_path / "model.qf", [specimens.build("mobile_int8")], {"stretches": []})
    with pytest.raises(QfuseError, match="model="):
        runtime.load(tmp_path / "model.qf")
