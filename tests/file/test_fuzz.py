"""The fuzzer's short form: seeded, and without coverage to guide it."""

import collections
import random

import pytest

from fuzz import mutations, target

SEEDS = target.seeds()


@pytest.mark.parametrize("name", SEEDS)
def test_a_mutated_file_runs_or_gets_our_error(name, tmp_path):
    rng, pool, outcomes = random.Random(name), [SEEDS[name]], collections.Counter()
    for _ in range(50):
        data = mutations.mutate(rng.choice(pool), rng)
        (tmp_path / "last.qf").write_bytes(data)  # To look at, should the process die.
        outcome = target.load_and_run(data)
        outcomes[outcome] += 1
        pool += [data] * (outcome == "ran")
    # The mutations must reach both sides of the reader's checks.
    assert 0 < outcomes["refused"] < 40
