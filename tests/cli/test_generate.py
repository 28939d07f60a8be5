"""`qfuse generate`, on a tiny model whose words are the numbers of their tokens."""

import io

import pytest
import torch
import transformers
from support.decoders import decoder, word_tokenizer

import qfuse
from qfuse.cli.hubs import _chat_format


def test_a_language_model_generates_from_the_command_line(cli, tmp_path, monkeypatch):
    tokenizer = word_tokenizer()
    tokenizer.chat_template = "<s> 8 {{ messages[0].content }}{{ ' 9' if add_generation_prompt }}"
    tokenizer.save_pretrained("source")
    decoder("gpt2", num_hidden_layers=1).save_pretrained("source")
    (tmp_path / "texts.txt").write_text("5 6 7 8\n9 10 11\n")
    cli("quantize", "hf:source", "-c", "texts.txt", "-o", "model.qf")
    model, command = qfuse.runtime.load("model.qf"), ("generate", "model.qf", "5 6")

    def words(ids, **options):
        return tokenizer.decode(list(model.generate(ids, 6, **options)), True).split()

    printed = cli(*command, "--max-new-tokens", 6)
    assert printed.out.split() == words([1, 8, 5, 6, 9])
    assert "Read 5 token(s)" in printed.err
    assert "tokens a second" in printed.err
    result = cli(*command, "--max-new-tokens", 6, "--no-chat", "--top-k", 9, "--seed", 3, "--json")
    assert result["text"].split() == words([5, 6], top_k=9, seed=3)
    assert (result["prompt_tokens"], result["new_tokens"]) == (2, 6)
    assert "context holds 96" in cli("generate", "model.qf", "5 " * 100, code=1).err
    assert "empty" in cli("generate", "model.qf", "", "--no-chat", code=1).err
    assert "empty" in cli("generate", "model.qf", " ", code=1).err
    for encoding in ("utf-8-sig", "utf-16"):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("5 6\r\n".encode(encoding))))
        assert cli("generate", "model.qf", "-", "--max-new-tokens", 6).out == printed.out


def test_a_chat_template_that_would_lose_the_prompt_is_not_kept(tmp_path):
    tokenizer = word_tokenizer()
    tokenizer.chat_template = "<s>{% for part in messages[0].content %}{{ part.text }}{% endfor %}"
    tokenizer.save_pretrained(tmp_path)
    with pytest.warns(qfuse.QfuseWarning, match="chat template"):
        assert _chat_format(str(tmp_path)) == {}


SEQ2SEQ = {
    "t5": {"num_layers": 1, "d_kv": 8, "d_ff": 16, "num_heads": 2},
    # It runs without decoder_input_ids too.
    "bart": {"forced_eos_token_id": None}
    | {
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 16}.items()
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("family", SEQ2SEQ)
def test_an_encoder_decoder_generates_from_the_command_line(family, cli, tmp_path):
    torch.manual_seed(0)
    shared = {"vocab_size": 96, "d_model": 16, "decoder_start_token_id": 3}
    config = transformers.AutoConfig.for_model(family, **shared, **SEQ2SEQ[family])
    transformers.AutoModelForSeq2SeqLM.from_config(config).save_pretrained("source")
    word_tokenizer().save_pretrained("source")
    (tmp_path / "texts.txt").write_text("5 6 7 8\n9 10 11\n")
    cli("quantize", "hf:source", "-c", "texts.txt", "-o", "model.qf")
    expected = qfuse.load("model.qf").generate(torch.tensor([[5, 6]]), max_new_tokens=4)[0, 1:]
    printed = cli("generate", "model.qf", "5 6", "--max-new-tokens", 4)
    assert printed.out.split() == [str(token) for token in expected.tolist()]
