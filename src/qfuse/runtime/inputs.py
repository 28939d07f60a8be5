"""Checks a call's arrays against the graph, quickly enough to do so for every new shape."""

import contextlib
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from qfuse import _native
from qfuse.errors import QfuseError
from qfuse.ir import Array, Graph, Size, Value
from qfuse.ops import bind_inputs
from qfuse.ops.interpreter import Symbols
from qfuse.runtime.input_ranges import RangeCheck
from qfuse.runtime.planning.formulas import Formulas
from qfuse.runtime.planning.views import Ints, order_of, row_major


class InputCheck:
    def __init__(self, graph: Graph, unscanned: Collection[Value] = ()) -> None:
        self._graph, params = graph, graph.body.params
        self._types: list[Any] = [(param.dtype, param.rank) for param in params]
        self._floats = [i for i, v in enumerate(params) if v.is_float and v not in unscanned]
        self._ranges = RangeCheck(graph.metadata)
        dims = [size for param in params for size in param.shape]
        self._symbols = {
            n.symbol: i for i, n in enumerate(dims) if isinstance(n, Size) and n.symbol
        }
        self._formulas: _native.Formulas | None = None
        with contextlib.suppress(ArithmeticError):  # Then no shape fits, as `bind_inputs` will say.
            formulas = Formulas(list(self._symbols), dims)
            for guard in graph.guards:
                formulas.require(formulas.of(guard.condition))
            self._formulas = formulas.compile()

    def symbols(self, arrays: Sequence[Array]) -> Symbols:
        """The symbols' values for these inputs, once their types and the guards are checked."""
        if self._formulas and [(array.dtype, array.ndim) for array in arrays] == self._types:
            dims = [size for array in arrays for size in array.shape]
            symbols = {name: dims[index] for name, index in self._symbols.items()}
            if self._formulas.evaluate([*symbols.values(), *dims]) is not None:
                return symbols
        return bind_inputs(self._graph, arrays)  # It is slower, and says what is wrong.

    def scan(self, arrays: Sequence[Array]) -> None:
        """Looks at the values of float inputs that have no gaps."""
        for index in self._floats:
            low, high = _native.extremes(arrays[index])
            if not low <= high:
                raise QfuseError(
                    f"The input {self._graph.body.params[index].name!r} holds NaN, which integers "
                    "cannot stand for. Replace it first, for example with nan_to_num."
                )
            if arrays[index].size:
                self._ranges.check(self._graph.body.params[index].name, arrays[index], low, high)


def memory_order(array: Array) -> Ints:
    return (
        row_major(array.ndim) if array.flags.c_contiguous else order_of(array.shape, array.strides)
    )


def densified(array: Any) -> Array:
    """The array itself if it has no gaps in some order of its axes, else a row-major copy."""
    flags = array.flags
    gapless = flags.c_contiguous or array.transpose(memory_order(array)).flags.c_contiguous
    result: Array = array if gapless and flags.aligned else np.array(array, order="C")
    return result
