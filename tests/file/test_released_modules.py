"""What release 0.1.0 saved of whole modules and recipes. These files are never written again."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support.released import Classifier, Router, Scores

import qfuse

FOLDER = Path(__file__).parent / "version1" / "modules"
MODELS = {"classifier": Classifier, "router": Router}

# A segment that no longer matched its saved template would run in float, with a warning.
pytestmark = pytest.mark.filterwarnings("error::qfuse.QfuseWarning")


def recorded(name):
    """The float model, some inputs, and the released module's first output for each."""
    with np.load(FOLDER / f"{name}.npz") as file:
        tensors = {key: torch.from_numpy(array) for key, array in file.items()}
    inputs, outputs = tensors.pop("inputs"), tensors.pop("outputs")
    model = MODELS[name]().eval()
    model.load_state_dict(tensors)
    return model, inputs, outputs


def unpickled(name):
    return pickle.loads((FOLDER / f"{name}.pkl").read_bytes())


def from_state_dict(name, model, inputs):
    module = qfuse.quantize(model, [3 * x + 1 for x in inputs])
    module.load_state_dict(torch.load(FOLDER / f"{name}_state.pt"))
    return module


LOADERS = {
    "file": lambda name, model, inputs: qfuse.load(FOLDER / f"{name}.qf", model=model),
    "pickle": lambda name, model, inputs: unpickled(name),
    "state_dict": from_state_dict,
}


@pytest.mark.parametrize("way", LOADERS)
@pytest.mark.parametrize("name", MODELS)
def test_an_old_module_gives_its_bits_also_once_saved_again(name, way):
    model, inputs, outputs = recorded(name)
    module = LOADERS[way](name, model, inputs)
    assert isinstance(module, qfuse.QuantizedModule)
    assert module.report().int8_mac_share == 1
    for each in (module, pickle.loads(pickle.dumps(module))):
        for x, expected in zip(inputs, outputs, strict=True):
            assert torch.equal(each(x) if name == "router" else each(x).logits, expected)


def test_an_old_pickle_keeps_the_class_of_its_output():
    assert type(unpickled("classifier")(recorded("classifier")[1][0])) is Scores


def test_an_old_pickle_of_a_runtime_model_needs_no_pytorch():
    script = """
import pickle, sys, numpy as np
sys.modules["torch"] = None
model, arrays = pickle.load(open("classifier_runtime.pkl", "rb")), np.load("classifier.npz")
np.testing.assert_array_equal(model(arrays["inputs"][0]).logits, arrays["outputs"][0])
"""
    subprocess.run([sys.executable, "-c", script], cwd=FOLDER, check=True)


def test_an_old_recipe_keeps_every_setting():
    expected = qfuse.Recipe(
        range="mse",
        percentile=99.9,
        symmetric_activations=True,
        per_token=False,
        bias_correction=True,
        equalize=False,
        smooth=False,
        error_feedback=True,
        keep_float=["head*"],
        samples=16,
        seed=3,
        rules=[qfuse.Rule(name="conv", op="conv2d", exact=True, range="minmax")],
    )
    assert qfuse.Recipe.load(FOLDER / "recipe.toml") == unpickled("recipe") == expected
