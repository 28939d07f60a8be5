import numpy as np
import pytest

from qfuse import QfuseError
from qfuse.cli.arrays import read_arrays
from qfuse.cli.data import Data

X = np.arange(12, dtype=np.float32).reshape(4, 3)


@pytest.mark.parametrize("array", [X.astype("f8"), X.astype("f2"), X.astype(">f4"), X.T.copy().T])
def test_any_float_becomes_contiguous_float32(tmp_path, array):
    np.save(tmp_path / "a.npy", array)
    (found,) = read_arrays(tmp_path / "a.npy", ["x"])
    np.testing.assert_array_equal(found, X, strict=True)
    assert found.flags.c_contiguous


def test_arrays_go_by_name_if_they_can(tmp_path):
    path = tmp_path / "a.npz"
    np.savez(path, y=X + 1, x=X, notes=np.array(["a"]))
    assert {k: v[0, 0] for k, v in read_arrays(path, ["x", "y"]).items()} == {"x": 0, "y": 1}
    np.savez(path, labels=np.zeros(4), images=X)
    np.testing.assert_array_equal(read_arrays(path, ["x"]), (X,))
    np.savez(path, first=X, second=X)
    with pytest.raises(QfuseError, match=r"\['first', 'second'\], but the model takes \['x'\]"):
        read_arrays(path, ["x"])


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: path.write_text("1,2,3"), "not a NumPy file"),
        (lambda path: path.write_bytes(b"\x93NUMPY\x01"), "cannot be read as arrays"),
        (lambda path: np.save(path, np.array([{}])), "cannot be read as arrays"),
        (lambda path: np.save(path, np.array(["a"])), "not real numbers"),
        (lambda path: np.save(path, np.zeros((0, 3))), "no samples"),
    ],
)
def test_bad_files(tmp_path, write, message):
    write(tmp_path / "a.npy")
    with pytest.raises(QfuseError, match=message):
        read_arrays(tmp_path / "a.npy", ["x"])


def test_batches_are_a_repeatable_choice_from_the_whole_file(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(1000)[:, None])
    samples = Data.find(tmp_path / "a.npy").samples({}, ["x"])
    first, second = ([b.ravel().tolist() for (b,) in samples.batches(8, 20)] for _ in range(2))
    assert first == second
    assert [len(batch) for batch in first] == [8, 8, 4]
    assert first[-1][-1] > 500
