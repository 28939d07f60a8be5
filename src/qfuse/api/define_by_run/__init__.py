"""Quantizes a model whose Python depends on its data, stretch by stretch."""

from qfuse.api.define_by_run.module import StretchedModule, restore
from qfuse.api.define_by_run.prepared import PreparedStretches, prepare_stretches

__all__ = ["PreparedStretches", "StretchedModule", "prepare_stretches", "restore"]
