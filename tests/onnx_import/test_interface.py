"""The public functions on ONNX models."""

import copy
import pickle
import subprocess
import sys
import textwrap

import numpy as np
import onnx
import onnxruntime
import pytest
from support.onnx_models import expected, model, network_batch, noise, small_network
from support.snr import spread_snr_db

import qfuse
from qfuse import QfuseError, Recipe

CALIBRATION = [network_batch(seed) for seed in range(4)]
UNSEEN = network_batch(9, count=3, side=15)


@pytest.fixture(scope="module")
def quantized():
    return qfuse.quantize(small_network(), CALIBRATION)


def test_it_is_close_to_float_on_other_sizes(quantized):
    wanted = expected(small_network(), *UNSEEN.values())
    for reference, actual in zip(wanted, quantized(**UNSEEN), strict=True):
        assert spread_snr_db(reference, actual) > 30
    assert quantized.report().to_dict()["int8_mac_share"] > 0.99
    assert quantized.output_names == ("scores", "map")


def test_inputs_go_by_position_by_name_or_in_a_mapping(quantized):
    image, extra = UNSEEN.values()
    scores, _ = quantized(image, extra)
    for result in (
        quantized(extra=extra, image=image),
        quantized(image, extra=extra),
        quantized(UNSEEN),
        quantized(np.float64(image), extra.tolist()),
    ):
        np.testing.assert_array_equal(result[0], scores)
    np.testing.assert_allclose(quantized.reference(UNSEEN)[0], scores, atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"image": UNSEEN["image"]}, "'extra' is missing"),
        (UNSEEN | {"other": UNSEEN["extra"]}, "unexpected argument 'other'"),
        (UNSEEN | {"image": np.uint8(UNSEEN["image"])}, "is uint8, but the model takes float32"),
        (UNSEEN | {"image": UNSEEN["image"][0]}, "has shape"),
    ],
)
def test_a_wrong_call_is_named(quantized, arguments, message):
    with pytest.raises(QfuseError, match=message):
        quantized(**arguments)


def test_every_form_of_model_and_data_gives_the_same_result(quantized, tmp_path):
    class Reader:
        def __init__(self):
            self.batches = iter(CALIBRATION)

        def get_next(self):
            return next(self.batches, None)

    proto, path = small_network(), tmp_path / "model.onnx"
    before = proto.SerializeToString()
    onnx.save(small_network(), path, save_as_external_data=True, size_threshold=0)
    labelled = ((*batch.values(), "label") for batch in CALIBRATION)
    for twin in (
        qfuse.quantize(path, Reader()),
        qfuse.quantize(str(path), labelled),
        qfuse.quantize(proto, range(4), inputs=network_batch),
    ):
        np.testing.assert_array_equal(twin(UNSEEN)[0], quantized(UNSEEN)[0])
    assert proto.SerializeToString() == before


@pytest.mark.parametrize(
    ("calibration", "message"),
    [
        ([], "data is empty"),
        (7, "of type int"),
        ([UNSEEN["image"]], "takes 2 inputs"),
        ([{"pixels": UNSEEN["image"]}], r"keys \['pixels'\]"),
        ([UNSEEN | {"image": noise(3, 8, 8, 3)}], r"takes \[any, 3, any, any\]"),
        ([UNSEEN, UNSEEN | {"extra": np.full((3, 4), np.nan)}], "batch 1 .* NaN .* 'extra'"),
    ],
)
def test_bad_calibration_data_is_named(calibration, message):
    with pytest.raises(QfuseError, match=message):
        qfuse.quantize(small_network(), calibration)


def test_a_recipe_names_the_files_nodes():
    proto = small_network()
    proto.graph.node[0].name = "/stem/Conv"
    quantized = qfuse.quantize(proto, CALIBRATION, recipe=Recipe(keep_float=["/stem/*"]))
    precisions = {row["name"]: row["precision"] for row in quantized.report().to_dict()["layers"]}
    assert precisions["/stem/Conv"] != "int8"
    assert precisions["c"] == "int8"


def test_tuning_keeps_layers_in_float_until_the_metric_is_met(quantized):
    _, wanted = expected(small_network(), *UNSEEN.values())

    def metric(candidate):
        return -float(np.abs(candidate(UNSEEN)[1] - wanted).mean())

    goal = -metric(quantized) / 4
    tuned = qfuse.tune(small_network(), iter(CALIBRATION), metric=metric, max_drop=goal)
    assert metric(tuned) >= -1.01 * goal
    again = qfuse.quantize(small_network(), CALIBRATION, recipe=tuned.recipe)
    assert metric(again) == metric(tuned)


def test_saved_pickled_and_copied_models_give_the_same_bits(quantized, tmp_path):
    quantized.save(path := tmp_path / "model.qf")
    twins = qfuse.load(path), pickle.loads(pickle.dumps(quantized)), copy.deepcopy(quantized)
    for twin in (*twins, quantized.session(), qfuse.runtime.load(path)):
        for actual, wanted in zip(twin(**UNSEEN), quantized(**UNSEEN), strict=True):
            np.testing.assert_array_equal(actual, wanted)
    assert qfuse.load(path).lint() == quantized.lint()


def test_the_report_measures_each_layer(quantized):
    layers = quantized.report(model=small_network(), data=[UNSEEN]).to_dict()["layers"]
    errors = {row["name"]: row["snr_db"] for row in layers}
    assert 25 < errors["a"] < 60
    assert 25 < errors["c"] < 60


def test_the_export_keeps_the_names_and_the_results(quantized, tmp_path):
    quantized.export_onnx(path := tmp_path / "out.onnx")
    session = onnxruntime.InferenceSession(path)
    for name, ours in zip(quantized.output_names, quantized(UNSEEN), strict=True):
        assert spread_snr_db(ours, session.run([name], UNSEEN)[0]) > 35
    again = qfuse.from_quantized(path, UNSEEN)
    assert spread_snr_db(quantized(UNSEEN)[1], again(UNSEEN)[1]) > 35


def test_half_precision_goes_in_and_comes_out():
    weight = np.float16(noise(8, 8))
    proto = model("(float16[N,8] x) => (float16[N,8] y) { y = MatMul(x, w) }", w=weight)
    quantized, x = qfuse.quantize(proto, np.float16(noise(64, 8))), np.float16(noise(5, 8))
    assert quantized(x).dtype == np.float16
    assert spread_snr_db(np.float32(x) @ np.float32(weight), quantized(x)) > 30


def test_the_whole_job_needs_no_pytorch(tmp_path):
    onnx.save(small_network(), tmp_path / "model.onnx")
    np.savez(tmp_path / "data.npz", **CALIBRATION[0])
    script = """
        import sys
        sys.modules.update(torch=None, sympy=None, onnxruntime=None)
        import numpy, qfuse
        data = dict(numpy.load("data.npz"))
        qfuse.quantize("model.onnx", data).save("model.qf")
        model = qfuse.load("model.qf")
        model.report(model="model.onnx", data=data).save_html("report.html")
        model.export_onnx("out.onnx")
        model.export_c("c", example=data)
        print(qfuse.from_quantized("out.onnx", data)(data)[0].shape)
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout.endswith("(4, 4)\n"), result.stderr
    assert (tmp_path / "c" / "model.c").exists()
