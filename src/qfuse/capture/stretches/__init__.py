"""Define-by-run: the model's Python runs, and each stretch of its tensor work becomes a graph."""

from qfuse.capture.stretches.host import Host, Run
from qfuse.capture.stretches.recorder import Runner
from qfuse.capture.stretches.tape import Result, Tape
from qfuse.capture.stretches.template import Template, capture_tape

__all__ = ["Host", "Result", "Run", "Runner", "Tape", "Template", "capture_tape"]
