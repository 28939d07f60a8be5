"""Guessed tokens save steps, and change no result."""

import itertools
import math

import numpy as np
import pytest
import torch
from support.decoders import CONTEXT, VOCABULARY, llama, quantized, token_ids
from torch import nn

import qfuse
from qfuse.runtime import Model
from qfuse.runtime.generation import Speculator
from qfuse.runtime.generation.speculation import MOST_GUESSES, Guesser, Pricer

PHRASE = [11, 12, 13, 14, 15, 16, 17]


@pytest.fixture(scope="module")
def model():
    return Model(llama()[1].graph)


@pytest.fixture
def guessed(monkeypatch):
    """Makes guesses free, so that no clock decides. Gives the number of them in each step."""
    counts = []
    monkeypatch.setattr(Pricer, "price", lambda self: 0)
    monkeypatch.setattr(Pricer, "record", lambda self, guesses, seconds: counts.append(guesses))
    return counts


def follow(model, ids, start):
    """The logits after each token from `start` on, when they are given one by one."""
    speculator = Speculator(model.decoder())
    return np.concatenate([speculator.logits(ids[:, :end]) for end in range(start, ids.size + 1)])


def test_the_longest_and_then_the_latest_match_is_followed():
    assert Guesser([1, 2, 3, 9, 2, 4, 1, 2]).guesses(2, 0) == [3, 9]
    assert Guesser([2, 3, 2, 4, 1, 2]).guesses(1, 0) == [4]
    assert Guesser([5, 6, 5]).guesses(4, 0) == [6, 5, 6, 5]
    assert Guesser([5, 6, 7]).guesses(4, 0) == []


def test_guesses_that_fail_are_given_up():
    guesser = Guesser([5, 6, 5])
    assert guesser.guesses(1, 0.15) == [6]
    for token in range(20, 30):
        guesser.append(token)
        guesser.append(5)
    assert (guesser.guesses(1, 0.15), guesser.guesses(1, 0)) == ([], [29])


def test_the_price_of_a_guess_follows_the_times_of_recent_steps():
    pricer = Pricer()
    assert pricer.price() == math.inf
    for guesses, seconds in [(0, 50), (0, 2), (0, 2), (2, 5.6), (1, 3.8), (4, 9.2)]:
        pricer.record(guesses, seconds)
    assert pricer.price() == pytest.approx(0.9)
    for _ in range(32):
        pricer.record(0, 2)
    assert pricer.price() < 0.5


def test_a_text_that_repeats_takes_a_step_for_every_few_tokens(model, guessed):
    follow(model, np.array([PHRASE * 7]), 14)
    assert guessed == [MOST_GUESSES] * (5 * len(PHRASE) // (1 + MOST_GUESSES))


@pytest.mark.parametrize("seed", range(4))
def test_right_and_wrong_guesses_give_a_whole_pass_up_to_the_context(
    model, guessed, monkeypatch, seed
):
    monkeypatch.setattr("qfuse.runtime.generation.cache._SMALLEST_CAPACITY", 1)
    monkeypatch.setattr("qfuse.runtime.generation.cache._AHEAD", 7)
    random, prices = np.random.default_rng(seed), itertools.cycle([0, 1, 0.1, 1, 1])
    monkeypatch.setattr(Pricer, "price", lambda self: next(prices))
    ids = np.resize(PHRASE, (1, CONTEXT))
    ids[0, random.integers(CONTEXT, size=12)] = random.choice(PHRASE, 12)
    whole = model(input_ids=ids, attention_mask=np.ones_like(ids)).logits[0]
    np.testing.assert_array_equal(follow(model, ids, 3), whole[2:])
    assert {0, MOST_GUESSES} < set(guessed)
    assert len(guessed) < CONTEXT - 10


def test_another_sequence_gets_none_of_the_guesses(model, guessed):
    speculator, ids = Speculator(model.decoder()), np.array([PHRASE * 3, PHRASE[::-1] * 3])
    whole = model(input_ids=ids, attention_mask=np.ones_like(ids)).logits
    calls = [([0], 9), ([0], 10), ([0], 10), ([0], 11), ([1], 12), ([1], 13), ([0, 1], 14)]
    for rows, end in [*calls, ([1], 15), ([1], 16), ([1], 18), ([1], 19)]:
        np.testing.assert_array_equal(speculator.logits(ids[rows, :end]), whole[rows, end - 1])
    assert any(guessed)


def test_a_token_that_is_refused_leaves_no_trace(model, guessed):
    speculator, ids = Speculator(model.decoder()), np.array([PHRASE * 3])
    speculator.logits(ids[:, :15])
    speculator.logits(ids[:, :16])
    with pytest.raises(qfuse.QfuseError, match="range"):
        speculator.next_logits(VOCABULARY)
    whole = model(input_ids=ids, attention_mask=np.ones_like(ids)).logits
    np.testing.assert_array_equal(speculator.next_logits(ids[0, 16]), whole[:, 16])


@pytest.mark.parametrize("options", [{}, {"temperature": 0.4, "top_k": 3, "seed": 1}])
def test_the_tokens_are_those_without_guesses(model, guessed, options):
    prompt = token_ids(1, 30).numpy()
    expected = list(model.generate(prompt, 60, speculate=False, **options))
    assert not any(guessed)
    assert list(model.generate(prompt, 60, **options)) == expected
    assert any(guessed)


def test_hugging_faces_generate_guesses_too(guessed):
    q = llama()[1]
    options = {"min_new_tokens": 40, "output_logits": True, "return_dict_in_generate": True}
    q.generate(token_ids(1, 30), max_new_tokens=40, speculate=False)
    assert not any(guessed)
    result = q.generate(token_ids(1, 30), max_new_tokens=40, **options)
    ids = result.sequences[:, :-1]
    whole = q(input_ids=ids, attention_mask=torch.ones_like(ids)).logits
    assert torch.equal(torch.stack(result.logits, 1), whole[:, 29:])
    assert any(guessed)


class Positioned(nn.Module):
    """`place` gives a number for each position, by which its token is scaled."""

    def __init__(self, place):
        super().__init__()
        torch.manual_seed(0)
        self.place, self.table = place, nn.Embedding(VOCABULARY, 16)
        self.layer, self.head = nn.Linear(16, 48), nn.Linear(16, VOCABULARY)
        self.register_buffer("gains", torch.linspace(1, 2, 20))
        self.eval()

    def forward(self, tokens):
        x = self.table(tokens) * self.place(self, torch.arange(tokens.shape[1]))[:, None]
        q, k, v = self.layer(x).unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        y = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.head(x + y.transpose(1, 2).flatten(2))


@pytest.mark.parametrize(
    "place",
    [lambda model, places: model.gains[places], lambda _, places: (19.5 - places).sqrt()],
    ids=["out of range", "NaN"],
)
def test_a_guess_past_what_the_model_takes_does_no_harm(place, guessed):
    model, ids = Model(quantized(Positioned(place)).graph), np.resize(PHRASE, (1, 20))
    np.testing.assert_array_equal(follow(model, ids, 17), model(ids)[0, 16:])
    assert guessed == [MOST_GUESSES] * 3


@pytest.mark.parametrize(
    "place",
    [
        lambda _, places: places / places.max().clamp(min=18),
        lambda _, places: 1.0 + (places - (places.max() - 19).clamp(min=0)).clamp(min=0),
        lambda _, places: 1.0 + (places - torch.sym_max(places.shape[0] - 20, 0)).clamp(min=0),
        lambda _, places: 1 + (places.flip(0) - 15).clamp(min=0) / 10,
        lambda _, places: torch.linspace(0, 8, 40)[-places.shape[0] :].clamp(max=1),
        lambda _, places: 1 + (places[[-1]] - 15).clamp(min=0) / 10,
    ],
    ids=[
        "stretched",
        "shifted",
        "shifted by a size",
        "from the end",
        "a table's end",
        "by the last",
    ],
)
def test_a_model_whose_logits_depend_on_the_length_makes_no_guesses(place, guessed):
    model = Model(quantized(Positioned(place)).graph)
    follow(model, np.resize(PHRASE, (1, 30)), 14)
    assert guessed == [0] * 16
