"""Define-by-run, by lazy tracing: the model's Python runs, and its tensor work is recorded.

The work between two points at which the Python reads a tensor is a segment. Each segment becomes a
graph of its own.
"""

from qfuse.frontends.torch.lazy.compilation import LazyCompilation, traced_graphs
from qfuse.frontends.torch.lazy.host import Host
from qfuse.frontends.torch.lazy.program import Graphs, LazyProgram

__all__ = ["Graphs", "Host", "LazyCompilation", "LazyProgram", "traced_graphs"]
