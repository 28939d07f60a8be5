"""Between the tensors that an ONNX file declares and a graph's flat arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from qfuse.api.onnx.feeding import as_array
from qfuse.errors import QfuseError
from qfuse.extras import require
from qfuse.ir import Array, Graph

# In a graph's metadata: the names and the types of the file's inputs, and of its outputs.
INTERFACE = "qfuse.onnx"


class Interface:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        try:
            described = graph.metadata[INTERFACE]
            self.inputs: dict[str, str] = {name: str(kind) for name, kind in described["inputs"]}
            self.outputs = [(str(name), _dtype(kind)) for name, kind in described["outputs"]]
            self._params = [(v.name, self.inputs[v.name], v.dtype) for v in graph.inputs]
            pairs = zip(self.outputs, graph.outputs, strict=True)
            self._converts = any(dtype != value.dtype for (_, dtype), value in pairs)
        except (KeyError, TypeError, ValueError):
            raise QfuseError(
                "The model's record of its ONNX inputs is damaged. Quantize and save it again."
            ) from None
        self._dtypes = [np.dtype(value.dtype) for value in graph.inputs]

    def arrays(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Array]:
        """A call has its inputs by position, by name, or in one mapping as ONNX Runtime's has."""
        if len(args) == 1 and isinstance(named := args[0], Mapping):
            args, kwargs = [], {**named, **kwargs}
        if kwargs or not len(args) == len(self._params) == len(self.inputs):
            args = self.graph.signature.flatten(args, kwargs)
        return [
            item if type(item) is np.ndarray and item.dtype == dtype else as_array(item, *param)
            for item, dtype, param in zip(args, self._dtypes, self._params, strict=True)
        ]

    def result(self, arrays: Sequence[Array]) -> Any:
        if self._converts:
            with np.errstate(over="ignore"):
                arrays = [
                    x.astype(dtype) for x, (_, dtype) in zip(arrays, self.outputs, strict=True)
                ]
        return arrays[0] if len(arrays) == 1 else tuple(arrays)


def _dtype(name: str) -> np.dtype[Any]:
    """NumPy learns of bfloat16 and of 4-bit integers from a package that onnx brings."""
    if name not in np.sctypeDict:
        require("onnx")
    return np.dtype(name)
