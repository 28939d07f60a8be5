"""Turns what a model keeps between calls into the state slots of its graph."""

from qfuse.frontends.torch.state.probing import refuse_hidden_state
from qfuse.frontends.torch.state.restarts import record_restarts
from qfuse.frontends.torch.state.tracing import export_with_state

__all__ = ["export_with_state", "record_restarts", "refuse_hidden_state"]
