"""Generation without PyTorch."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from support.decoders import CONTEXT, llama, token_ids

import qfuse
from qfuse.ir import constant
from qfuse.runtime.binding import Binder
from qfuse.runtime.executor import profiling
from qfuse.runtime.generation import Cache, decoder
from qfuse.runtime.generation.sampling import candidates

CACHE = "qfuse.runtime.generation.cache"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("generation") / "model.qf"
    llama()[1].save(path)
    return path


@pytest.fixture(scope="module")
def model(path):
    return qfuse.runtime.load(path)


def test_it_gives_the_modules_tokens_and_imports_no_framework(path):
    script = (
        "import sys; sys.modules['torch'] = sys.modules['transformers'] = None; import qfuse\n"
        "print(list(qfuse.runtime.load(sys.argv[1]).generate([5, 6, 7], max_new_tokens=12)))"
    )
    done = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True)
    expected = llama()[1].generate(torch.tensor([[5, 6, 7]]), max_new_tokens=12)[0, 3:]
    assert done.stdout.strip() == str(expected.tolist()), done.stderr


def test_a_cache_gives_the_bits_of_a_whole_pass_whatever_it_saw_before(model, monkeypatch):
    monkeypatch.setattr(f"{CACHE}._CHUNK", 16)
    monkeypatch.setattr(f"{CACHE}._SMALLEST_CAPACITY", 1)
    ids, cache = token_ids(3, 70).numpy(), Cache(model.decoder())
    whole = model(input_ids=ids, attention_mask=np.ones_like(ids)).logits
    calls = [([0], 1), ([0], 40), ([0, 0], 41), ([0, 1], 42), ([1, 0], 43), ([1, 1], 70)]
    growing = [([2], 1), ([2], 64), ([2], 65)]
    for rows, end in [*calls, ([1], 20), ([2, 1, 0], 21), ([2, 1, 0], 21), *growing]:
        np.testing.assert_array_equal(cache.logits(ids[rows, :end]), whole[rows, end - 1])


def test_each_step_computes_one_token(model):
    tokens, counts = model.generate(token_ids(1, 63), 4, speculate=False), []
    for _ in range(4):
        with profiling() as steps:
            next(tokens)
        counts.append(next(step.macs for step in steps if step.op == "linear"))
    assert counts == [63 * counts[1], *counts[1:2] * 3]


def test_later_steps_bind_no_sizes(model, monkeypatch):
    tokens = model.generate([5, 6, 7], 10, speculate=False)
    first = [next(tokens), next(tokens)]
    expected = list(model.generate([5, 6, 7], 10))
    monkeypatch.delattr(Binder, "bind")
    assert first + list(tokens) == expected


def test_prepared_steps_give_the_bits_of_a_whole_pass_up_to_the_context(model, monkeypatch):
    monkeypatch.setattr(f"{CACHE}._AHEAD", 7)
    monkeypatch.setattr(f"{CACHE}._SMALLEST_CAPACITY", 1)
    ids, cache = token_ids(1, CONTEXT).numpy(), Cache(model.decoder())
    whole = model(input_ids=ids, attention_mask=np.ones_like(ids)).logits
    for start, stop in [(3, 12), (10, CONTEXT)]:
        cache.logits(ids[:, :start])
        for place in range(start, stop):
            np.testing.assert_array_equal(cache.next_logits(ids[0, place]), whole[:, place])
    with pytest.raises(qfuse.QfuseError, match="context holds"):
        cache.next_logits(5)


@pytest.mark.parametrize("temperature", [0, 1])
def test_no_token_is_chosen_from_logits_with_nan(path, temperature, monkeypatch):
    monkeypatch.setattr(decoder.Decoder, "_check", lambda self: None)
    broken = qfuse.runtime.load(path)
    head = [node for node in broken.graph.walk() if node.op == "linear"][-1]
    head["bias"] = constant(np.where(np.arange(96) == 40, np.nan, 0).astype(np.float32))
    with pytest.raises(qfuse.QfuseError, match="nan as a token's logit"):
        list(broken.generate([5, 6], temperature=temperature))


def test_it_stops_after_the_end_of_a_sequence(path, model):
    tokens = list(model.generate([5, 6, 7], 8))
    other = qfuse.runtime.load(path)
    other.metadata["qfuse.generation"]["eos_token_id"] = [0, tokens[3]]
    assert list(other.generate([5, 6, 7], 8)) == tokens[: tokens.index(tokens[3]) + 1]


def test_a_seed_repeats_its_tokens_in_any_thread(model):
    def sample(seed):
        return list(model.generate([5, 6, 7], 10, temperature=1.5, top_p=0.95, seed=seed))

    expected = [sample(seed) for seed in range(4)]
    assert len(set(map(tuple, expected))) == 4
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(sample, range(4))) == expected
    assert list(model.generate([5], 8, top_k=1)) == list(model.generate([5], 8))


@pytest.mark.parametrize(("top_k", "top_p"), [(None, None), (7, None), (None, 0.8), (30, 0.5)])
def test_sampling_draws_from_hugging_faces_distribution(top_k, top_p):
    logits = np.random.default_rng(0).normal(0, 2, 500).astype(np.float32)
    scores = transformers.TopKLogitsWarper(top_k or 500)(None, torch.tensor(logits[None]) / 0.7)
    expected = transformers.TopPLogitsWarper(top_p or 1)(None, scores).softmax(-1)[0]
    tokens, chances = candidates(logits, 0.7, top_k, top_p)
    np.testing.assert_allclose(np.bincount(tokens, chances, 500), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("ids", "options", "message"),
    [
        ([], {}, "one sequence"),
        ("text", {}, "one sequence"),
        ([[5], [6]], {}, "one sequence"),
        ([5] * (CONTEXT + 1), {}, "context holds"),
        ([5] * CONTEXT, {}, "context holds"),
        ([5, 1000], {}, "range"),
        ([5], {"max_new_tokens": -1}, "max_new_tokens"),
        ([5], {"temperature": float("nan")}, "temperature"),
        ([5], {"top_k": 0.5}, "top_k"),
        ([5], {"seed": 0.0}, "seed"),
        ([5], {"top_p": 2}, "top_p"),
        ([5], {"speculate": 4}, "speculate"),
    ],
)
def test_bad_input_is_refused(model, ids, options, message):
    with pytest.raises(qfuse.QfuseError, match=message):
        list(model.generate(ids, **options))
