"""Files that cannot be taken are refused before any calibration, with the cause."""

import random
import warnings

import numpy as np
import onnx
import pytest
from support.onnx_models import model, network_batch, noise, small_network

import qfuse
from qfuse import QfuseError
from qfuse.api.onnx import float_model

PLAIN = "(float[N,4] x) => (float[N,4] y)"


def refused(source, message):
    def batches():
        yield noise(4, 4)
        pytest.fail("Calibration began.")

    with pytest.raises(QfuseError, match=message):
        qfuse.quantize(source, batches())


def test_one_error_names_every_operator_that_is_lacking():
    proto = model(
        PLAIN
        + """{
            a = Det(x)
            b = local.Mystery(a)
            c = Cast<to = 13>(x)
            unread = Unique(x)
            d = If<
                then_branch = yes () => (float[] p) { p = RandomNormalLike(x) },
                else_branch = no () => (float[] q) { q = Identity(x) }
            >(b)
            y = Sum(b, c, d)
        }"""
    )
    names = r"Cast \(where it has elements of type uint64\), Det, RandomNormalLike, local.Mystery\."
    refused(proto, f"lacks: {names}")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("{ y = Relu(z) }", "nothing computes the tensor 'z'"),
        ("{ y = Relu(z) z = Relu(y) }", "cycle"),
        ("{ y = Concat(x, x) }", "'y' .Concat. is not valid"),
        ("{ y = Transpose<perm = [0,0]>(x) }", "not a permutation"),
        ("{ y = Relu<mode = 1>(x) }", "Relu .where it has the attribute mode"),
        ("{ c = Cast<to = 7>(x) y = Add(x, c) }", "damaged"),
        ("{ y = ConstantOfShape(huge) }", "1000000000000 elements"),
    ],
)
def test_a_graph_that_is_not_valid(body, message):
    refused(model(PLAIN + body, huge=[10**6, 10**6]), message)


def test_a_file_that_was_optimised_for_one_cpu():
    proto = model(PLAIN + "{ y = com.microsoft.nchwc.ReorderInput(x) }")
    refused(proto, "ORT_ENABLE_EXTENDED")


def test_nodes_may_stand_in_any_order():
    imported = float_model(model(PLAIN + "{ y = Neg(a) a = Relu(x) }"), noise(2, 4))
    np.testing.assert_array_equal(imported(noise(3, 4)), -noise(3, 4).clip(0))


def test_what_is_no_model(tmp_path):
    refused(tmp_path / "absent.onnx", "Cannot read")
    refused(tmp_path, "is not a file")
    whole = small_network().SerializeToString()
    for content in (b"", b"version https://git-lfs.github.com/spec/v1", whole[: len(whole) // 2]):
        (tmp_path / "model.onnx").write_bytes(content)
        refused(tmp_path / "model.onnx", "damaged")


def test_limits(tmp_path):
    with (tmp_path / "large.onnx").open("wb") as file:
        file.truncate(2**31)
    refused(tmp_path / "large.onnx", "at most 2,147,483,647")
    proto = model(PLAIN + "{ y = Add(x, w) }", w=(4,))
    proto.graph.initializer[0].dims[:] = [2**20, 2**20]
    refused(proto, "elements in the tensor 'w'")
    proto.graph.initializer[0].dims[:] = [5]
    refused(proto, "data of 'w' does not fit")
    refused(model(PLAIN + "{ y = Relu(x) }", opset=999), "opset 999")
    refused(model("(string[N] x) => (string[N] y) { y = Identity(x) }"), "type string")


def test_functions_that_would_inline_without_end():
    def function(name, inner):
        body = f"b = local.{inner}(a) c = local.{inner}(b)"
        return f'<domain: "local", opset_import: ["local": 1]> {name} (a) => (c) {{ {body} }}'

    doubling = " ".join(function(f"F{n}", f"F{n + 1}") for n in range(40))
    refused(model(PLAIN + "{ y = local.F0(x) }" + doubling), "once its functions are inlined")
    refused(model(PLAIN + "{ y = local.F(x) }" + function("F", "F")), "call themselves")


@pytest.fixture
def external(tmp_path):
    """Saves a model whose weight lies at a given place. `tmp_path/secret.bin` is outside."""
    (folder := tmp_path / "model").mkdir()
    for path in (tmp_path / "secret.bin", folder / "own.bin"):
        path.write_bytes(np.float32([1, 2, 3, 4]).tobytes())
    (folder / "link.bin").symlink_to(tmp_path / "secret.bin")

    def save(**entries):
        proto = model(PLAIN + "{ y = Add(x, w) }", w=(4,))
        weight = proto.graph.initializer[0]
        weight.ClearField("raw_data")
        weight.data_location = onnx.TensorProto.EXTERNAL
        for key, value in entries.items():
            weight.external_data.add(key=key, value=str(value))
        (folder / "model.onnx").write_bytes(proto.SerializeToString())
        return folder / "model.onnx"

    return save


def test_external_data_stays_in_the_models_folder(external, tmp_path):
    for location in ("../secret.bin", tmp_path / "secret.bin", "link.bin"):
        refused(external(location=location), "outside the model's folder")
    refused(external(location="absent.bin"), "Cannot read the model's external data")
    refused(external(location="own.bin", offset=8, length=16), "does not hold all the data")
    refused(external(location="own.bin", offset="far"), "no valid place")
    refused(onnx.load(external(location="own.bin"), load_external_data=False), "path instead")


def test_a_hub_caches_links_are_followed(external, tmp_path):
    path = external(location="weights.bin")
    (snapshot := tmp_path / "snapshot").mkdir()
    (snapshot / "model.onnx").symlink_to(path)
    (snapshot / "weights.bin").symlink_to(path.with_name("own.bin"))
    zeros = np.zeros((1, 4), np.float32)
    assert float_model(snapshot / "model.onnx", zeros)(zeros).tolist() == [[1, 2, 3, 4]]


def test_a_file_with_changed_bytes_runs_or_is_refused(tmp_path):
    proto, chance, refusals = small_network(), random.Random(0), 0
    whole, batch = proto.SerializeToString(), network_batch(0, 1, 4)
    weights = [tensor.raw_data for tensor in proto.graph.initializer]
    spans = [range(at := whole.index(data), at + len(data)) for data in weights]
    structure = [at for at in range(len(whole)) if not any(at in span for span in spans)]
    for _ in range(300):
        content = bytearray(whole)
        content[chance.choice(structure)] = chance.choice(
            [0, 1, 2, 7, 127, 255, chance.randrange(256)]
        )
        (tmp_path / "model.onnx").write_bytes(content)
        try:
            with warnings.catch_warnings(action="ignore"):
                float_model(tmp_path / "model.onnx", tuple(batch.values()))(*batch.values())
        except QfuseError:
            refusals += 1
    assert 100 < refusals < 300
