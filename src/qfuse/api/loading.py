"""Reads a saved model back as a module."""

import os
from typing import Any

from qfuse import format as file
from qfuse.api.module import QuantizedModule
from qfuse.api.quantize import config_of
from qfuse.errors import QfuseError
from qfuse.runtime.machine import check_threads


def load(
    path: str | os.PathLike[str], *, model: Any = None, threads: int | None = None
) -> QuantizedModule:
    """The saved module. `model` is needed if part of it runs as Python or is a custom operator."""
    check_threads(threads)
    graphs, extra = file.read(path, custom_operators=model is not None)
    if extra:
        from qfuse.api.define_by_run import restore

        return restore(graphs, extra, model, threads)
    if len(graphs) != 1:
        raise QfuseError(f"{path} holds {len(graphs)} graphs, not one. Save the model again.")
    return QuantizedModule(graphs[0], threads=threads, config=config_of(model))
