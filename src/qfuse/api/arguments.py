"""Checks of what the public functions take for a model of any form."""

from typing import Any

from qfuse.errors import QfuseError
from qfuse.recipe import Recipe


def check_recipe(recipe: Any) -> None:
    if not isinstance(recipe, Recipe | None):
        raise QfuseError(
            f"The recipe is of type {type(recipe).__name__}. Pass a qfuse.Recipe(...), or "
            "qfuse.Recipe.load(path) for a file."
        )


def check_inputs(inputs: Any) -> None:
    if inputs is not None and not callable(inputs):
        raise QfuseError("`inputs` must be a function from a batch to the model's arguments.")
