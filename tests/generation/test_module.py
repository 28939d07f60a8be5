"""Hugging Face's `generate` on a quantized module."""

import copy
import pickle

import pytest
import torch
import transformers
from support.decoders import CONTEXT, decoder, llama, token_ids, word_tokenizer

import qfuse

MODES = {
    "greedy": {},
    "sampling": {"do_sample": True, "top_k": 20, "temperature": 0.8, "num_return_sequences": 2},
    "beams": {"num_beams": 3, "num_return_sequences": 2},
    "penalties": {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "guidance_scale": 1.5},
}


def without_a_cache(model, q):
    """The float model's own `generate`, on whole passes of the quantized model."""

    def whole_pass(module, args, kwargs, output):
        ids = args[0] if args else kwargs["input_ids"]
        output.logits = q(input_ids=ids, attention_mask=torch.ones_like(ids)).logits
        return output

    twin = copy.deepcopy(model)
    twin.generation_config.use_cache = False
    twin.register_forward_hook(whole_pass, with_kwargs=True)
    return twin


@pytest.mark.parametrize("mode", MODES)
def test_each_mode_gives_the_tokens_of_whole_passes(mode):
    model, q = llama()
    results = []
    for generator in (q, without_a_cache(model, q)):
        torch.manual_seed(0)
        # The cache has to grow on the way.
        prompt = token_ids(1 if mode == "penalties" else 2, 58)
        results.append(
            generator.generate(prompt, min_new_tokens=10, max_new_tokens=10, **MODES[mode])
        )
    assert results[0].shape[1] == 68
    assert torch.equal(*results)


def test_capture_fills_no_cache_unless_the_result_would_change(recwarn):
    model, ids = decoder("gpt2", num_hidden_layers=1), token_ids(2, 8)
    q = qfuse.quantize(model, [ids])
    assert model.config.use_cache
    assert q(ids, use_cache=True).past_key_values is None
    assert not [warning for warning in recwarn if "Cache" in str(warning.message)]
    batch = {"input_ids": ids, "return_dict": False}
    with pytest.warns(UserWarning, match="returns a DynamicCache"):
        assert qfuse.quantize(model, [batch])(**batch)[1] is None


def test_padded_rows_follow_the_float_model_and_equal_those_alone():
    model, q = llama()
    ids = token_ids(3, 7)
    mask = (torch.arange(7) >= torch.tensor([[3], [0], [3]])).long()
    options = {"max_new_tokens": 6, "min_new_tokens": 6}
    recorded = {"output_logits": True, "return_dict_in_generate": True}
    ours, theirs = (
        m.generate(input_ids=ids * mask, attention_mask=mask, **options, **recorded)
        for m in (q, model)
    )
    assert (ours.logits[0] - theirs.logits[0]).norm() < 0.08 * theirs.logits[0].norm()
    for row, start in enumerate((3, 0, 3)):
        alone = q.generate(ids[row : row + 1, start:], **options)
        assert torch.equal(ours.sequences[row, start:], alone[0])


def test_copies_generate_alike_with_the_saved_settings(tmp_path):
    _, q = llama()
    expected = q.generate(token_ids(1, 4), max_new_tokens=8)
    q.save(tmp_path / "model.qf")
    for twin in (
        qfuse.load(tmp_path / "model.qf"),
        copy.deepcopy(q),
        pickle.loads(pickle.dumps(q)),
    ):
        assert twin.generation_config.eos_token_id == 2
        assert torch.equal(twin.generate(token_ids(1, 4), max_new_tokens=8), expected)
        twin.generation_config.eos_token_id = int(expected[0, 4])
        assert torch.equal(twin.generate(token_ids(1, 4), max_new_tokens=8), expected[:, :5])
        # Generating has packed the weights, and let the graph's own go.
        twin.save(tmp_path / "again.qf")
        assert (tmp_path / "again.qf").read_bytes() == (tmp_path / "model.qf").read_bytes()


def test_the_pipeline_and_a_streamer_give_the_same_text(tmp_path, capsys):
    (_, q), tokenizer = llama(), word_tokenizer()
    q.save(tmp_path / "model.qf")
    streamer = transformers.TextStreamer(tokenizer, skip_prompt=True)
    ids = q.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=5, streamer=streamer)
    words = tokenizer.decode(ids[0]).split()
    assert capsys.readouterr().out.split() == words[3:]
    for module in (q, qfuse.load(tmp_path / "model.qf")):
        pipeline = transformers.pipeline("text-generation", model=module, tokenizer=tokenizer)
        options = {"max_new_tokens": 5, "do_sample": False, "return_full_text": False}
        results = pipeline(["5 6 7", "8 9 10 11"], batch_size=2, **options)
        assert results[0][0]["generated_text"].split() == words[3:]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_new_tokens": 9, "max_new_tokens": 9}, f"context holds {CONTEXT}"),
        ({"output_hidden_states": True}, "output_hidden_states"),
        ({"past_key_values": transformers.DynamicCache()}, "past_key_values"),
        ({"attention_mask": torch.zeros(1, CONTEXT - 2), "max_new_tokens": 1}, "one token"),
    ],
)
def test_what_cannot_be_done_is_refused(options, message):
    with pytest.raises(qfuse.QfuseError, match=message):
        llama()[1].generate(token_ids(1, CONTEXT - 2), **options)


def test_another_kind_of_model_has_no_generate():
    q = qfuse.quantize(torch.nn.Linear(8, 8).eval(), [torch.randn(8, 8)])
    assert not hasattr(q, "generate")


@pytest.mark.parametrize(
    "ids", [[[5, 6]], torch.tensor([5, 6]), torch.tensor([[5.5]]), torch.zeros(1, 0).long()]
)
def test_a_prompt_that_is_no_batch_of_ids_is_refused(ids):
    _, q = llama()
    for args, kwargs in (((ids,), {}), ((), {"input_ids": ids})):
        with pytest.raises(qfuse.QfuseError, match="tensor of token ids"):
            q.generate(*args, **kwargs, max_new_tokens=2)
