"""Functions and old opsets keep their meaning through the onnx package's tools."""

import numpy as np
import onnx
import onnxruntime
import pytest
from support.onnx_models import agrees, model, noise

from qfuse import QfuseError
from qfuse.api.onnx import float_model

FUNCTION = '<domain: "local", opset_import: ["": 17, "local": 1]>'
LEAKY = FUNCTION + "Leaky <k: float = 0.5> (a) => (b) { b = LeakyRelu<alpha: float = @k>(a) }"


def test_a_call_takes_the_functions_default_attributes():
    proto = model(
        """(float[N] x) => (float[N] y, float[N] z, float[N] w) {
            y = local.Leaky(x)
            z = local.Leaky<k = 0.25>(x)
            w = local.Outer(x)
        }"""
        + LEAKY
        + FUNCTION
        + "Outer <j: float = 3.0> (a) => (b) { b = local.Leaky<k: float = @j>(a) }"
    )
    before = proto.SerializeToString()
    agrees(proto, noise(8))
    assert proto.SerializeToString() == before


def test_an_absent_attribute_that_is_passed_on_is_refused():
    outer = FUNCTION + "Outer <j> (a) => (b) { b = local.Leaky<k: float = @j>(a) }"
    proto = model("(float[N] x) => (float[N] y) { y = local.Outer(x) }" + LEAKY + outer)
    with pytest.raises(QfuseError, match="'j' without a value"):
        float_model(proto, noise(8))


def test_a_default_attributes_external_data_stays_in_the_folder(tmp_path):
    proto = model(
        "(float[1] x) => (float[1] y) { y = local.Stored(x) }"
        + FUNCTION
        + "Stored <w: tensor = float[1] {0}> (a) => (b) { b = Constant<value: tensor = @w>() }"
    )
    tensor = proto.functions[0].attribute_proto[0].t
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value="../outside.bin")
    (path := tmp_path / "model.onnx").write_bytes(proto.SerializeToString())
    with pytest.raises(QfuseError, match="outside the model's folder"):
        float_model(path, noise(1))


@pytest.mark.parametrize("sizes", ["10,16", "H,W"])
@pytest.mark.parametrize("scales", [(0.6, 0.4), (0.6, 2.5), (1.5, 3)])
def test_nearest_resizing_of_opset_10_rounds_up_where_it_shrinks(sizes, scales):
    if scales[1] < 1 and onnxruntime.__version__.startswith("1.23."):
        pytest.skip("ONNX Runtime 1.23 rounds the last axis otherwise than later releases")
    text = f"(float[1,2,{sizes}] x) => (float[1,2,?,?] y) {{ y = Resize(x, scales) }}"
    agrees(model(text, 10, scales=np.float32([1, 1, *scales])), noise(1, 2, 10, 16))
