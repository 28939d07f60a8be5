"""The commands on a model whose Python runs, and on one that keeps state."""

from pathlib import Path

import numpy as np
import pytest
import torch
from support.streams import CAPTURED, UNCAPTURED, frames, outputs

import qfuse

FACTORY = """
from support.streams import UNCAPTURED
model = UNCAPTURED["branch on a counter"]
"""


@pytest.mark.parametrize("in_python", [True, False])
def test_each_input_is_one_stream(cli, in_python):
    model = (UNCAPTURED["branch on a counter"] if in_python else CAPTURED["buffer"][0])()
    q, stream = qfuse.quantize(model, frames(40)), frames(12, seed=2)
    with qfuse.errors.held_warnings():
        q.save("m.qf")
    Path("factory.py").write_text(FACTORY)
    np.save("x.npy", torch.cat(stream).numpy())
    source = ["--model", "factory.py:model"] if in_python else []
    cli("run", "m.qf", "x.npy", "x.npy", "-o", "y.npz", *source)
    np.testing.assert_array_equal(np.load("y.npz")["output"], outputs(q, stream).repeat(2, 1))

    result = cli("bench", "m.qf", "--seconds", 0, "--layers", "--json", *source)
    assert result["shapes"] == {"x": [1, 16]}
    assert {"take", "head"} <= {layer["name"] for layer in result["layers"]}
    if in_python:
        assert "--model" in cli("run", "m.qf", "x.npy", code=1).err
