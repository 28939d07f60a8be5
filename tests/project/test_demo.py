import re

import pytest

from examples import demo

timm = pytest.importorskip("timm")


def predictions(out):
    """The float and the int8 class in each row."""
    return re.findall(r"│ ([\w -]+) \d+% +│ ([\w -]+) \d+% +│", out)


@pytest.mark.slow
def test_without_a_network_it_trains_on_digits(monkeypatch, capsys):
    def offline(*_, **__):
        raise ConnectionError

    monkeypatch.setattr(timm, "create_model", offline)
    demo.show(demo.choose_task(None))
    out = capsys.readouterr().out
    assert "no network" in out
    assert "conv2d + batch_norm + add + relu" in out
    rows = predictions(out)
    assert len(rows) == demo.SHOWN
    assert all(ours == theirs for theirs, ours in rows)


@pytest.mark.hub
def test_on_a_folder_of_photos(tmp_path, capsys):
    for name, photo in demo.shipped_photos().items():
        photo.save(tmp_path / f"{name}.jpg")
    demo.show(demo.choose_task(tmp_path))
    assert ("espresso", "espresso") in predictions(capsys.readouterr().out)
