"""The sample that calibration keeps for its later passes."""

import numpy as np

from qfuse.ir import Block, Graph, Value, symbol
from qfuse.quantization.calibration.sample import Sample


def sampled(batches, function=lambda x: 2 * x, size=32, seed=0):
    graph = Graph.of(Block([Value("float32", (symbol("n"), 1))]))
    sample = Sample(graph, lambda arrays: [function(arrays[0])], size, seed)
    for batch in batches:
        sample.add([batch], [function(batch)])
    return [[x for piece in part for x in piece.arrays[0].ravel()] for part in sample.split()]


def numbers(count, batches):
    return np.split(np.arange(count, dtype=np.float32)[:, None], batches)


def test_it_is_bounded_seeded_and_drawn_from_the_whole_stream():
    fitted, held = sampled(numbers(4000, 1000))
    assert (len(fitted), len(held)) == (24, 8)
    assert {x // 1000 for x in fitted} == {0, 1, 2, 3}
    assert sampled(numbers(4000, 1000)) == [fitted, held] != sampled(numbers(4000, 1000), seed=1)


def test_a_single_batch_is_split_into_fitted_and_held_out():
    fitted, held = sampled(numbers(16, 1))
    assert len(held) == 4
    assert sorted(fitted + held) == list(range(16))


def test_a_batch_whose_rows_act_on_each_other_stays_whole():
    assert sampled(numbers(16, 1), lambda x: x - x.mean()) == [list(range(16)), []]


def test_a_loader_may_reuse_its_buffer():
    buffer = np.zeros((1, 1), np.float32)
    fitted, held = sampled(np.add(buffer, 1, out=buffer) for _ in range(4))
    assert sorted(fitted + held) == [1, 2, 3, 4]
