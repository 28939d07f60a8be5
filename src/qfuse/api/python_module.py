"""What the quantized modules share that run a private copy of the model's Python."""

from typing import Any, NoReturn

from torch import nn

from qfuse import format as file
from qfuse.api.module import CpuModule, Path, QuantizedModule
from qfuse.errors import QfuseError, warn
from qfuse.frontends.torch import as_module
from qfuse.ir import Graph


class PythonModule(QuantizedModule):
    """Where a `QuantizedModule` has one graph, this has a tuple of them."""

    def _start_runtime(self, graph: Graph) -> None:
        """The model's Python decides which graph runs."""

    def save(self, path: Path) -> None:
        """Writes the graphs as a `.qf` file. The model's Python is not in it."""
        file.write_atomically(path, self._to_bytes())
        warn(
            "Part of this model runs as Python, which a file cannot hold. Load it with "
            "qfuse.load(path, model=...), giving the float model with the same weights."
        )

    def export_onnx(self, path: Path) -> None:
        self._refuse_export("ONNX")

    def export_c(
        self,
        folder: Path,
        *,
        name: str = "model",
        example: Any = None,
        max_ram: int | None = None,
        integer_outputs: bool = False,
    ) -> Any:
        self._refuse_export("C")

    def _refuse_export(self, form: str) -> NoReturn:
        raise QfuseError(
            f"This model's Python decides what runs, so it cannot be exported as {form}. Write its "
            "branches and loops with torch.cond and torch.while_loop, or script it."
        )


def float_model(model: Any) -> nn.Module:
    """The `model` argument of `load` or `report`."""
    if model is None:
        raise QfuseError(
            "Part of this model runs as Python, which the file does not hold. Pass the float "
            "model too: qfuse.load(path, model=...)."
        )
    if not isinstance(model, nn.Module) or isinstance(model, CpuModule):
        raise QfuseError(f"`model` is a {type(model).__name__}. Pass the float nn.Module.")
    return as_module(model)
