"""Files that version 2 wrote, and what they gave for some calls in a row. Both stay as they are."""

from pathlib import Path

import numpy as np
import pytest

from qfuse import format as file
from qfuse import runtime

FOLDER = Path(__file__).parent / "version2"


@pytest.mark.parametrize("isa", runtime.isas())
@pytest.mark.parametrize("name", ["mixed_bits", "per_token", "stream"])
def test_a_file_gives_its_recorded_bits_also_once_saved_again(name, isa, tmp_path, monkeypatch):
    monkeypatch.setenv("QFUSE_ISA", isa)
    file.write(tmp_path / "again.qf", [file.read_graph(FOLDER / f"{name}.qf")])
    for path in (FOLDER / f"{name}.qf", tmp_path / "again.qf"):
        model = runtime.load(path)
        with np.load(FOLDER / f"{name}.npz") as recorded:
            outputs = np.stack([model(x) for x in recorded["inputs"]])
            np.testing.assert_array_equal(outputs, recorded["outputs"], strict=True)
