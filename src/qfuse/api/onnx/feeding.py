"""How calibration data becomes arrays for an ONNX model's named inputs."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from qfuse.api.arguments import check_inputs
from qfuse.errors import QfuseError
from qfuse.ir import Array

_FLOATS = ("float16", "bfloat16", "float32", "float64")


def batches_of(data: Any) -> Iterable[Any]:
    """An array or a mapping is one batch. ONNX Runtime's calibration readers work too."""
    if hasattr(data, "shape") or isinstance(data, Mapping):
        return [data]
    if hasattr(data, "get_next"):
        return iter(data.get_next, None)
    if isinstance(data, str | bytes) or not (
        isinstance(data, Iterable) or hasattr(data, "__getitem__")
    ):
        raise QfuseError(
            f"The data is of type {type(data).__name__}. Pass batches of the model's inputs: an "
            "array, a mapping from input names to arrays, or a list or generator of those."
        )
    batches: Iterable[Any] = data
    return batches


def as_array(item: Any, name: str, declared: str, dtype: str) -> Array:
    """An input that the file declares as `declared`, in the `dtype` that the graph takes.

    Floats of any width fit a float input, and integers fit an integer input that holds them.
    """
    try:
        array = np.asarray(item.detach().cpu() if hasattr(item, "detach") else item)
    except (ValueError, TypeError, RuntimeError) as error:
        raise QfuseError(f"The input {name!r} is not an array ({error}). Pass one.") from None
    if array.dtype.name == declared or (declared in _FLOATS and array.dtype.name in _FLOATS):
        return array.astype(dtype, copy=False)
    if (
        declared not in _FLOATS
        and array.dtype.kind in "biu"
        and (array.astype(declared) == array).all()
    ):
        return array.astype(dtype)
    raise QfuseError(
        f"The input {name!r} is {array.dtype}, but the model takes {declared}. Convert it, and "
        "scale it as the model expects."
    )


class Feeder:
    """Fits batches to the inputs' names. `notes` tells what it dropped from them."""

    def __init__(self, names: Iterable[str], inputs: Callable[[Any], Any] | None = None) -> None:
        check_inputs(inputs)
        self.names, self.inputs = list(names), inputs
        self.notes: dict[str, None] = {}

    def feeds(self, data: Any) -> Iterator[dict[str, Any]]:
        return map(self.feed, batches_of(data))

    def feed(self, batch: Any) -> dict[str, Any]:
        batch = batch if self.inputs is None else self.inputs(batch)
        if isinstance(batch, Mapping):
            if not all(name in batch for name in self.names):
                raise QfuseError(
                    f"A batch has the keys {list(batch)}, but the model takes {self.names}. Rename "
                    "or add them, or pass inputs=, a function from a batch to the model's inputs."
                )
            self._note_dropped(", ".join(repr(key) for key in batch if key not in self.names))
            return {name: batch[name] for name in self.names}
        items = batch if isinstance(batch, tuple | list) else [batch]
        if (spare := len(items) - len(self.names)) < 0:
            raise QfuseError(
                f"The model takes {len(self.names)} inputs ({', '.join(self.names)}), but a batch "
                f"has {len(items)}. Make each batch a tuple of them all, or a mapping by name, "
                "and the data a list of batches."
            )
        self._note_dropped(f"the last {spare} of the {len(items)} items" if spare else "")
        return dict(zip(self.names, items, strict=False))

    def _note_dropped(self, what: str) -> None:
        if what:
            self.notes[f"Calibration dropped {what} of each batch. To use all, pass inputs=."] = (
                None
            )
