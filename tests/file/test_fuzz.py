"""The fuzzer's short form: seeded, and without coverage to guide it."""

import collections
import random

import numpy as np
import pytest
from support import specimens

from fuzz import mutations, target
from qfuse import format as file
from qfuse import runtime
from qfuse.ir import Graph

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


@pytest.mark.parametrize(("rows", "outcome"), [(2, "ran"), (target.MOST_WORK, "loaded")])
@pytest.mark.parametrize("observed", [False, True], ids=["one partition", "several"])
def test_the_fuzzer_gives_up_a_model_with_too_much_work(rows, outcome, observed):
    s = specimens.Sketch(np.random.default_rng(0), codes=False)
    x = s("expand", s.input(1, 2), shape=(rows, 2))
    graph = Graph.of(s.block([s("observe", x, site=0) if observed else x]))
    assert target.load_and_run(file.to_bytes([graph])) == outcome


@pytest.mark.parametrize("window", [{"dilation": 2**19}, {"stride": 2**19}])
def test_a_window_with_vast_gaps_needs_no_vast_scratch(window):
    s = specimens.Sketch(np.random.default_rng(0), codes=True)
    x = s.conv(s.activation(1, 4, 8, 8), 4, 3, groups=4, padding=((2**19,) * 2,) * 2, **window)
    graph = Graph.of(s.block([x]))
    (inputs,) = specimens.example(graph)
    output = runtime.Model(graph)(inputs)
    assert output.shape[2:] == ((8, 8) if "dilation" in window else (3, 3))
    assert not np.array_equal(output, runtime.Model(graph)(-inputs))
