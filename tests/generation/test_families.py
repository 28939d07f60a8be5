"""Decoders of many kinds get a cache, with no code for any of them."""

import numpy as np
import pytest
import torch
import transformers
from support.decoders import decoder, quantized, token_ids
from torch import nn

import qfuse
from qfuse.runtime import Model
from qfuse.runtime.generation import Cache

WINDOW = {"sliding_window": 6, "head_dim": 8}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
FAMILIES = {
    "gpt2": {},
    "mistral": WINDOW,
    "gemma2": WINDOW,
    "qwen3": {"head_dim": 8},
    "phi3": {},
    "gpt_neox": {},
    "bloom": {},
    "falcon": {},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32},
    "mpt": {},
    "xglm": {"ffn_dim": 48, "init_std": 0.2},
    "lfm2": {"layer_types": ["full_attention", "conv"], "block_auto_adjust_ff_dim": False},
    "mixtral": EXPERTS,
    "gpt_oss": WINDOW | EXPERTS,
}


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_generates_as_its_whole_pass_and_close_to_float(family):
    model = decoder(family, **FAMILIES[family])
    q = quantized(model)
    result = q.generate(
        token_ids(2, 5),
        min_new_tokens=12,
        max_new_tokens=12,
        output_logits=True,
        return_dict_in_generate=True,
    )
    steps, ids = torch.stack(result.logits, 1), result.sequences[:, :-1]
    # MPT's position bias and a sink's place in softmax's sum depend on the length.
    tolerance = 1e-5 if family in ("mpt", "gpt_oss") else 0
    torch.testing.assert_close(steps, q(ids).logits[:, 4:], rtol=0, atol=tolerance)
    cached = Model(q.graph).decoder()
    assert cached.is_exact == cached.step.steady == (family not in ("mpt", "mixtral", "gpt_oss"))
    cache = Cache(cached)
    cache.logits(ids[:1, :8].numpy())
    several = torch.from_numpy(cache.logits_along(ids[0, 8:13].tolist()))
    torch.testing.assert_close(several[:, 0], steps[0, 4:9], rtol=0, atol=tolerance)
    assert "torch" not in [node.op for node in q.graph.walk()]
    with torch.no_grad():
        expected = model(ids).logits[:, 4:]
    # Rounding may send a token to another expert.
    errors = (steps - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.median() < 0.06


class Plain(nn.Module):
    """A language model that owes nothing to Hugging Face. `mix` may let its tokens meet."""

    def __init__(self, mix=lambda x: x, causal=True):
        super().__init__()
        torch.manual_seed(0)
        self.mix, self.causal = mix, causal
        self.table, self.head = nn.Embedding(96, 16), nn.Linear(16, 96)
        self.layers = nn.ModuleList(nn.Linear(16, 48) for _ in range(2))
        self.eval()

    def forward(self, tokens):
        x = self.mix(self.table(tokens))
        for layer in self.layers:
            q, k, v = layer(x).unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4)
            y = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=self.causal)
            x = x + y.transpose(1, 2).flatten(2)
        return self.head(x)


def over_halves(x):
    """Each token attends to its own two halves."""
    halves = x.unflatten(2, (2, 8))
    return nn.functional.scaled_dot_product_attention(halves, halves, halves).flatten(2)


@pytest.mark.parametrize(
    "mix",
    [lambda x: x, over_halves, lambda x: x.gather(2, x.argsort(2))],
    ids=["plain", "attention within a token", "gather"],
)
def test_a_model_of_ones_own_generates(mix):
    model = Model(quantized(Plain(mix)).graph)
    ids, cache = token_ids(2, 9).numpy(), Cache(model.decoder())
    whole = model(ids)
    for end in (1, 4, 5, 9):
        np.testing.assert_array_equal(cache.logits(ids[:, :end]), whole[:, end - 1])


@pytest.mark.slow
def test_padding_on_the_left_gives_a_single_token_no_branch_of_its_own():
    """LFM2 leaves its mask out for one token."""
    model, ids = decoder("lfm2", **FAMILIES["lfm2"]), token_ids(4, 16)
    mask = (torch.arange(16) >= torch.arange(4, 0, -1)[:, None]).long()
    q = qfuse.quantize(model, [{"input_ids": ids, "attention_mask": mask}])
    first = q(input_ids=ids[:, :1], attention_mask=mask[:, -1:]).logits[:, 0].argmax(1)
    assert torch.equal(q.generate(ids[:, :1], max_new_tokens=1)[:, 1], first)


def test_logits_may_be_padded_beyond_the_table():
    padded = Plain()
    padded.head = nn.Linear(16, 160)
    model, ids = Model(quantized(padded.eval()).graph), token_ids(1, 5).numpy()
    np.testing.assert_array_equal(Cache(model.decoder()).logits(ids), model(ids)[:, -1])


class Filter(nn.Conv1d):
    """Each token sees earlier ones, and with `ahead` a later one too."""

    def __init__(self, taps, dilation=1, groups=16, ahead=0):
        super().__init__(16, 16, taps, 1, (taps - 1) * dilation, dilation, groups)
        self.ahead = ahead

    def forward(self, x):
        y = super().forward(x.transpose(1, 2)).tanh()
        return x + y[..., self.ahead : self.ahead + x.shape[1]].transpose(1, 2)


@pytest.mark.parametrize("settings", [(4, 1, 16), (3, 9, 1), (1, 1, 1)], ids=str)
def test_causal_convolutions_read_earlier_tokens_from_the_cache(settings, monkeypatch):
    monkeypatch.setattr("qfuse.runtime.generation.cache._CHUNK", 8)
    model = Model(quantized(Plain(Filter(*settings))).graph)
    ids, cache = token_ids(2, 40).numpy(), Cache(model.decoder())
    whole = model(ids)
    assert model.decoder().is_exact
    for end in (1, 2, 3, 6, 7, 30, 31, 20, 40):
        np.testing.assert_array_equal(cache.logits(ids[:, :end]), whole[:, end - 1])
    np.testing.assert_array_equal(cache.logits(ids[::-1, :35]), whole[::-1, 34])


@pytest.mark.parametrize(
    "settings",
    [{"activation_bits": 16}, {"rules": [qfuse.Rule(op="linear", activation_bits=16)]}],
    ids=["all", "linear"],
)
def test_a_model_with_16_bit_activations_generates(settings):
    model = decoder("llama", num_hidden_layers=1, use_cache=False)
    q = qfuse.quantize(model, [token_ids(4, 16, 5)], recipe=qfuse.Recipe(**settings))
    ids, cache = token_ids(2, 9), Cache(Model(q.graph).decoder())
    whole = q(ids).logits
    for end in (4, 5, 9):
        np.testing.assert_array_equal(cache.logits(ids[:, :end].numpy()), whole[:, end - 1])


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (lambda: Plain(causal=False), "not causal"),
        # A short trial would not show that it looks so far ahead.
        (lambda: Plain(Filter(2, 30, ahead=30)), "convolution mix.* other padding"),
        (lambda: Plain(lambda x: x[:, torch.arange(x.shape[1]) // 2]), "mixes tokens"),
        (lambda: Plain(lambda x: x.cumsum(1)), "meet outside attention"),
        (lambda: Plain(lambda x: x + nn.functional.pad(x, (0, 0, 20, 0))[:, :-20]), "outside"),
    ],
)
def test_a_model_whose_tokens_meet_otherwise_is_refused(model, reason):
    runtime_model = Model(quantized(model()).graph)
    assert runtime_model(token_ids(1, 4).numpy()).shape == (1, 4, 96)
    with pytest.raises(qfuse.QfuseError, match=f"cannot generate.*{reason}"):
        runtime_model.generate([5, 6])


@pytest.mark.skipif(
    transformers.__version__.startswith("5.0."), reason="its LongRoPE is captured define-by-run"
)
def test_the_cache_is_computed_again_when_a_long_sequence_gets_other_positions(monkeypatch):
    monkeypatch.setattr("qfuse.runtime.generation.cache._CHUNK", 8)
    limit = {"original_max_position_embeddings": 20}
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, **limit}
    q = quantized(decoder("phi3", num_hidden_layers=1, rope_parameters=rope, **limit))
    model, ids = Model(q.graph), token_ids(2, 30).numpy()
    cache = Cache(model.decoder())
    for end in (19, 20, 21, 22, 30, 18):
        whole = q(torch.from_numpy(ids[:, :end])).logits
        np.testing.assert_array_equal(cache.logits(ids[:, :end]), whole[:, -1])


def test_a_branch_on_the_length_is_settled_only_if_the_context_decides_it():
    graph = quantized(Plain(lambda x: x.tanh() if x.shape[1] > 24 else x)).graph
    model, ids = Model(graph), token_ids(1, 24).numpy()
    graph.metadata["qfuse.config"] = {"max_position_embeddings": 25}
    with pytest.raises(qfuse.QfuseError, match="branch"):
        model.decoder()
    graph.metadata["qfuse.config"] = {"max_position_embeddings": 24}
    np.testing.assert_array_equal(Cache(model.decoder()).logits(ids), model(ids)[:, -1])


def test_a_model_whose_python_runs_does_not_generate_in_float():
    model = decoder("gpt2", num_hidden_layers=1)
    model.register_forward_pre_hook(lambda _, args: args if args[0].sum().item() else None)
    with pytest.raises(qfuse.QfuseError, match=r"cannot generate.*Python"):
        quantized(model).generate(token_ids(1, 3))


@pytest.mark.slow
def test_sizes_that_the_data_decides_hold_across_attention():
    """JetMoE counts each expert's tokens before attention, and splits by those counts after it."""
    model = decoder("jetmoe", kv_channels=8, use_cache=False, **EXPERTS)
    q, ids = quantized(model), token_ids(16, 6)
    with torch.no_grad():
        expected = model(ids).logits
    errors = (q(ids).logits - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.median() < 0.06
