"""Define-by-run: the model's Python runs, and each stretch of its tensor work becomes a graph."""

from qfuse.frontends.torch.lazy.host import Host, Run
from qfuse.frontends.torch.lazy.recorder import Runner
from qfuse.frontends.torch.lazy.tape import Result, Tape
from qfuse.frontends.torch.lazy.template import Template, capture_tape

__all__ = ["Host", "Result", "Run", "Runner", "Tape", "Template", "capture_tape"]
