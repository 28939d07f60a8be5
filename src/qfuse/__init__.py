"""A graph-mode int8 quantization compiler for PyTorch and ONNX models.

Whatever needs PyTorch is imported on first use, so that ONNX models and the runtime do without.
"""

from typing import TYPE_CHECKING, Any

from qfuse.errors import QfuseError, QfuseWarning
from qfuse.extras import require as _require

if TYPE_CHECKING:
    from qfuse.api.entry import from_quantized, load, quantize, tune
    from qfuse.api.fusions import find_fusions
    from qfuse.api.module import QuantizedModule
    from qfuse.api.quantize import convert, prepare
    from qfuse.recipe import Recipe, Rule

__all__ = [
    "QfuseError", "QfuseWarning", "QuantizedModule", "Recipe", "Rule", "convert", "find_fusions",
    "from_quantized", "load", "prepare", "quantize", "tune",
]  # fmt: skip

_HOMES = {
    "QuantizedModule": "api.module",
    "Recipe": "recipe",
    "Rule": "recipe",
    "convert": "api.quantize",
    "find_fusions": "api.fusions",
    "from_quantized": "api.entry",
    "load": "api.entry",
    "prepare": "api.quantize",
    "quantize": "api.entry",
    "tune": "api.entry",
}


def __getattr__(name: str) -> Any:
    if name == "runtime":
        return _require("qfuse.runtime")
    if name == "__version__":
        return _require("importlib.metadata").version("qfuse")
    if name not in _HOMES:
        raise AttributeError(f"module 'qfuse' has no attribute {name!r}")
    return getattr(_require(f"qfuse.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "runtime"]
