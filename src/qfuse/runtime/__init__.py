"""Runs saved models. Needs NumPy, not PyTorch."""

import os

from qfuse.format import read_graph
from qfuse.runtime.machine import isas
from qfuse.runtime.model import Model

__all__ = ["Model", "isas", "load"]


def load(path: str | os.PathLike[str], *, threads: int | None = None) -> Model:
    """A saved model, as a callable on NumPy arrays."""
    return Model(read_graph(path), threads=threads)
