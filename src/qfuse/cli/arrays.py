"""Reads `.npy` and `.npz` files."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from qfuse.cli.messages import foreign, note
from qfuse.errors import QfuseError

SUFFIXES = frozenset([".npy", ".npz"])
_LABELS = {"label", "labels", "target", "targets", "y"}

Arrays = tuple[np.ndarray, ...] | dict[str, np.ndarray]
"""A model's arguments, by position or by name."""


def read_arrays(path: Path, parameters: Sequence[str]) -> Arrays:
    """The arrays in a file: by name if it uses the model's `parameters`, otherwise in order."""
    remedy = "Save arrays of numbers with numpy.save or numpy.savez."
    with foreign(f"{path} cannot be read as arrays", remedy), path.open("rb") as file:
        if file.read(2) not in (b"\x93N", b"PK"):
            raise QfuseError(f"{path} is not a NumPy file. {remedy}")
        file.seek(0)
        loaded = np.load(file, allow_pickle=False)
        found = {"arr_0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    used = [name for name in found if name in parameters]
    by_name = bool(used)
    if not by_name:
        used = [name for name in found if name.lower() not in _LABELS]
        if len(used) != 1 and not (used and all(re.fullmatch(r"arr_\d+", name) for name in used)):
            raise QfuseError(
                f"{path} holds the arrays {list(found)}, but the model takes {list(parameters)}. "
                "Save them under the model's names."
            )
    if unused := [name for name in found if name not in used]:
        note(f"Ignoring {', '.join(unused)} in {path}.")
    arrays = {name: _native(found[name], path) for name in used}
    return arrays if by_name else tuple(arrays.values())


def _native(array: object, path: Path) -> np.ndarray:
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "biuf":
        kind = getattr(array, "dtype", "other data")
        raise QfuseError(
            f"{path} holds {kind}, not real numbers. Give text as a .txt or .csv file."
        )
    if array.ndim == 0 or array.size == 0:
        raise QfuseError(f"{path} holds no samples: an array has the shape {array.shape}.")
    dtype = np.float32 if array.dtype.kind == "f" else array.dtype.newbyteorder("=")
    return np.ascontiguousarray(array, dtype)
