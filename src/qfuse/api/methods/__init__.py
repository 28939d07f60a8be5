"""Quantizes a model that is used through its own methods, one submodule at a time."""

from qfuse.api.methods.module import PARTS, PartsModule, restore
from qfuse.api.methods.prepared import PreparedParts

__all__ = ["PARTS", "PartsModule", "PreparedParts", "restore"]
