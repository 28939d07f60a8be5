"""A cache holds float16 wherever that does no harm."""

import functools

import numpy as np
import pytest
import torch
from support.decoders import decoder, llama, quantized, token_ids

import qfuse
from qfuse.runtime import Model
from qfuse.runtime.generation import Cache


def compact(q):
    return [node.attrs["compact"] for node in q.graph.walk() if node.op == "attention"]


def token_bytes(q):
    (cache,) = Model(q.graph).decoder().empty_caches(1, 64)
    return cache.nbytes // 64


def test_it_takes_half_the_memory_unless_a_rule_keeps_attention_in_float(tmp_path):
    model, q = llama()
    recipe = qfuse.Recipe(activation_bits=8, rules=[qfuse.Rule(op="attention", keep_float=True)])
    model.config.use_cache = False
    wide = qfuse.quantize(model, [token_ids(4, 16)], recipe=recipe)
    q.save(tmp_path / "model.qf")
    assert compact(qfuse.load(tmp_path / "model.qf")) == [True, True]
    assert compact(wide) == [False, False]
    assert 2 * token_bytes(q) == token_bytes(wide)


def with_large_values(attention):
    attention.v_proj.weight *= 1e5
    attention.o_proj.weight /= 1e5


def with_tiny_values(attention):
    attention.v_proj.weight /= 1e7
    attention.o_proj.weight *= 1e7


def with_offset_keys(attention):
    """An offset that all keys share changes no weight, but takes up float16's digits."""
    attention.k_proj.bias[3::4] += 900


@pytest.mark.parametrize("change", [with_large_values, with_tiny_values, with_offset_keys])
def test_a_layer_that_float16_would_harm_keeps_float32(change):
    rope = {"rope_type": "default", "rope_theta": 1e12}
    model = decoder("llama", attention_bias=True, rope_parameters=rope)
    with torch.no_grad():
        change(model.model.layers[1].self_attn)
    q = quantized(model)
    assert compact(q) == [True, False]
    first, second = (x.reason for x in q.report().layers if "attention runs" in (x.reason or ""))
    assert "rounded to float16" in first
    assert "holds float32" in second
    runtime, ids = Model(q.graph), token_ids(2, 70).numpy()
    cache, whole = Cache(runtime.decoder()), runtime(ids).logits
    for end in (5, 6, 70):
        np.testing.assert_array_equal(cache.logits(ids[:, :end]), whole[:, end - 1])


@pytest.mark.filterwarnings("ignore:The quantized model is far")
def test_a_rare_token_that_overflows_is_found_in_calibration_or_else_refused():
    model = decoder("llama", num_hidden_layers=1, use_cache=False)
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = torch.arange(96) == 1
        model.model.layers[0].self_attn.v_proj.weight[:, 0] *= 1e6
    rare, recipe = torch.tensor([[5, 1, 6, 7]]), qfuse.Recipe(activation_bits=8)
    assert compact(qfuse.quantize(model, [token_ids(4, 16), rare], recipe=recipe)) == [False]
    q = qfuse.quantize(model, [token_ids(4, 16)], recipe=recipe)
    assert compact(q) == [True]
    for call in (q, functools.partial(q.generate, max_new_tokens=2)):
        with pytest.raises(qfuse.QfuseError, match="overflow its cache"):
            call(rare)


def test_a_causal_model_without_logits_rounds_nothing():
    q = qfuse.quantize(decoder("llama", use_cache=False).model, [token_ids(4, 16)])
    assert compact(q) == [False, False]


def test_an_attention_that_a_rule_has_moved_to_integers_is_left_alone(tmp_path):
    """The held-out sample is one token, which cannot show that the mask is causal."""
    samples = [token_ids(1, 16), token_ids(1, 1)]
    batches = [{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in samples]
    recipe = qfuse.Recipe(per_token=False, rules=[qfuse.Rule(op="attention", activation_bits=8)])
    q = qfuse.quantize(decoder("llama", use_cache=False), batches, recipe=recipe)
    q.save(tmp_path / "model.qf")
    assert compact(q) == [False, False]
    assert torch.equal(
        qfuse.load(tmp_path / "model.qf")(**batches[0]).logits, q(**batches[0]).logits
    )
