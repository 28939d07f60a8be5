"""Float graph to float graph: canonical forms and fusion. No pass changes its input."""

from qfuse.passes.fuse import fuse

__all__ = ["fuse"]
