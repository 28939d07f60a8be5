"""The recipe: validation, the order of its rules, and its file."""

import copy
import dataclasses
import pickle

import pytest
from support.checks import checked, layers, noise, quantize
from torch import nn

from qfuse import QfuseError, Recipe, Rule
from qfuse.ir import Node, Source


def node(op, *sources):
    return Node(op, (), (), sources=[Source(*source.split()) for source in sources])


CONV = node("conv", "conv2d stage1.0.conv", "batch_norm stage1.0.norm", "add stage1.0")


@pytest.mark.parametrize(
    ("selector", "selected"),
    [
        ({"name": "stage1"}, True),
        ({"name": "stage?.*.norm"}, True),
        ({"name": "stage"}, False),
        ({"name": "conv"}, False),
        ({"name": "stage1", "exact": True}, False),
        ({"name": "stage1.0.conv", "exact": True}, True),
        ({"op": "conv"}, True),
        ({"op": "conv2d"}, True),
        ({"op": "add"}, False),
        ({"name": "stage1", "op": "linear"}, False),
    ],
)
def test_what_a_rule_selects(selector, selected):
    recipe = Recipe(rules=[Rule(**selector, keep_float=True)])
    assert recipe.settings(CONV).keep_float == selected


def test_the_last_match_wins_setting_by_setting():
    rules = [Rule("stage1", range="mse", keep_float=False), Rule(op="conv", range="percentile")]
    recipe = Recipe(keep_float=["stage*"], range="minmax", smooth=False, rules=rules)
    settings = recipe.settings(CONV)
    assert (settings.range, settings.keep_float, settings.smooth) == ("percentile", False, False)
    other = recipe.settings(node("linear", "linear stage2"))
    assert (other.range, other.keep_float) == ("minmax", True)


def test_a_recipe_is_a_frozen_value():
    names = ["head"]
    recipe = Recipe(keep_float=names, rules=[Rule(op="conv", equalize=True)])
    names.append("body")
    assert recipe.keep_float == Recipe(keep_float="head").keep_float == ("head",)
    assert {recipe, copy.deepcopy(recipe), pickle.loads(pickle.dumps(recipe))} == {recipe}
    with pytest.raises(dataclasses.FrozenInstanceError):
        recipe.seed = 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        recipe.rules[0].op = "linear"


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"symetric_activations": True}, "symmetric_activations"),
        ({"symmetric_activations": "yes"}, "symmetric_activations"),
        ({"range": "entropy"}, "minmax"),
        ({"percentile": 0.999}, "percentile"),
        ({"percentile": float("nan")}, "percentile"),
        ({"equalize": 1}, "equalize"),
        ({"samples": 0}, "samples"),
        ({"keep_float": True}, "keep_float"),
        ({"keep_float": [nn.ReLU()]}, "keep_float"),
        ({"rules": ["head"]}, "rules"),
        ({"rules": [{"name": "head", 12: 2}]}, "12"),
        ({"rules": [{"keep_float": True}]}, "name or an op"),
        ({"rules": [{"name": "head"}]}, "a setting"),
        ({"rules": [{"name": "head", "samples": 3}]}, "samples"),
        ({"rules": [{"op": nn.Linear, "smooth": True}]}, "a string"),
    ],
)
def test_bad_settings_are_named(settings, named):
    with pytest.raises(QfuseError, match=named):
        Recipe(**settings)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_toml_round_trip(tmp_path, encoding):
    rules = [Rule('tête."0"', exact=True, smooth=True), Rule(op="linear", percentile=99.5)]
    recipe, path = Recipe(keep_float=["head*"], per_token=False, rules=rules), tmp_path / "r.toml"
    recipe.save(path)
    path.write_text(path.read_text("utf-8"), encoding)
    assert Recipe.load(path) == recipe


@pytest.mark.parametrize(
    ("text", "cause"), [(None, "Cannot read"), ("range = ", "not valid TOML"), ("bits = 4", "bits")]
)
def test_a_bad_file_is_named(tmp_path, text, cause):
    if text is not None:
        (tmp_path / "r.toml").write_text(text)
    with pytest.raises(QfuseError, match=cause) as caught:
        Recipe.load(tmp_path / "r.toml")
    assert "r.toml" in str(caught.value)


def network():
    return nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Sequential(nn.Linear(8, 4))).eval()


@pytest.mark.parametrize(
    ("settings", "hint"),
    [({"keep_float": ["2.1"]}, "'2.0'"), ({"rules": [Rule(op="lineal", smooth=True)]}, "'linear'")],
)
def test_a_rule_that_matches_no_layer_is_an_error(settings, hint):
    with pytest.raises(QfuseError, match=f"matches no layer.*{hint}"):
        quantize(network(), noise(8, 8), **settings)


def test_the_recipe_shapes_the_model():
    quantized = checked(network(), noise(32, 8), keep_float=["2"], symmetric_activations=True)
    assert [step["precision"] for step in layers(quantized)] == ["int8", "float"]
    quants = [node.output.quant for node in quantized.graph.walk()]
    assert {quant.zero_point for quant in quants if quant} == {128}
    assert quantized.recipe == Recipe(keep_float=["2"], symmetric_activations=True)
