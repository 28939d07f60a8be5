"""Makes a module of what a saved PyTorch model's file holds."""

from typing import Any

from qfuse.api.module import QuantizedModule
from qfuse.api.standing_in import config_of
from qfuse.errors import QfuseError
from qfuse.ir import Graph


def restore(
    path: object, graphs: list[Graph], extra: dict[str, Any], model: Any, threads: int | None
) -> QuantizedModule:
    if extra:
        from qfuse.api import define_by_run, methods

        if methods.PARTS in extra:
            return methods.restore(graphs, extra, model, threads)
        return define_by_run.restore(graphs, extra, model, threads)
    if len(graphs) != 1:
        raise QfuseError(f"{path} holds {len(graphs)} graphs, not one. Save the model again.")
    return QuantizedModule(graphs[0], threads=threads, config=config_of(model))
