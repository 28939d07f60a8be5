"""A recipe's file is read as editors save it, and is never left half written."""

import os

import pytest

from qfuse import QfuseError, Recipe


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be", "cp1252"])
def test_names_that_are_not_ascii(tmp_path, encoding):
    path = tmp_path / "recipe.toml"
    path.write_text('# Für Müller\nkeep_float = ["tête"]\n', encoding)
    assert Recipe.load(path) == Recipe(keep_float=["tête"])


def test_a_save_that_fails_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    path, old = tmp_path / "recipe.toml", Recipe(keep_float=["head"])
    old.save(path)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(QfuseError, match="No space left"):
        Recipe().save(path)
    assert Recipe.load(path) == old
    assert list(tmp_path.iterdir()) == [path]
