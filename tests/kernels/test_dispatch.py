"""An emulated processor is offered just the instruction sets that it has."""

import pytest


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "offered"),
    [
        ("neon", ["neon", "portable"]),
        ("neondot", ["neondot", "neon", "portable"]),
        ("neoni8mm", ["neoni8mm", "neondot", "neon", "portable"]),
    ],
)
def test_arm(replays, name, offered):
    assert list(replays(name).isas) == offered


@pytest.mark.slow
def test_amx_is_offered_but_is_not_the_default(replays):
    assert list(replays("amx").isas)[:2] == ["avx512vnni", "amx"]
