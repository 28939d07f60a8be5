"""Reads a saved model back as a module."""

import os
from typing import Any

from qfuse import format as file
from qfuse.api.module import QuantizedModule
from qfuse.api.standing_in import config_of
from qfuse.errors import QfuseError
from qfuse.runtime.machine import check_threads


def load(
    path: str | os.PathLike[str], *, model: Any = None, threads: int | None = None
) -> QuantizedModule:
    """The saved module. `model` is needed if part of it runs as Python or is a custom operator."""
    check_threads(threads)
    graphs, extra = file.read(path, custom_operators=model is not None)
    if extra:
        from qfuse.api import define_by_run, methods

        return (methods if methods.PARTS in extra else define_by_run).restore(
            graphs, extra, model, threads
        )
    if len(graphs) != 1:
        raise QfuseError(f"{path} holds {len(graphs)} graphs, not one. Save the model again.")
    return QuantizedModule(graphs[0], threads=threads, config=config_of(model))
