from pathlib import Path

import pytest

from examples.demo import photo_crops, shipped_photos

pytestmark = pytest.mark.hub


@pytest.mark.parametrize("source", ["timm:resnet18.a1_in1k", "hf:microsoft/resnet-50"])
def test_a_photo_through_a_pretrained_resnet(cli, source):
    pytest.importorskip("timm")
    Path("photos").mkdir()
    for index, crop in enumerate(photo_crops(14)):
        crop.save(f"photos/{index}.jpg")
    shipped_photos()["coffee"].save("photo.jpg")
    summary = cli("quantize", source, "--calibration", "photos", "-o", "m.qf", "--json")
    assert summary["torch_steps"] == 0
    assert "espresso" in cli("run", "m.qf", "photo.jpg", "--top", 1).out


def test_a_sentence_through_distilbert(cli):
    Path("reviews.txt").write_text(
        "a charming and often affecting journey\nbleak and desperate\nit is slow, very slow\n"
        "the actors are superb, and the story never lets go of you\nnot worth the ticket\n"
    )
    source = "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    summary = cli("quantize", source, "--calibration", "reviews.txt", "-o", "m.qf", "--json")
    assert summary["torch_steps"] == 0
    results = cli("run", "m.qf", "I loved every minute.", "What a waste of an evening.", "--json")
    assert [result["classes"][0]["name"] for result in results] == ["POSITIVE", "NEGATIVE"]


def test_sentence_embeddings_are_those_of_the_authors_library(cli):
    library = pytest.importorskip("sentence_transformers")
    name, texts = "sentence-transformers/all-MiniLM-L6-v2", ["A cat sleeps.", "rain " * 300 + "sun"]
    Path("a.txt").write_text(
        "the train is late again\nwho wrote this book?\nprices fell in March\n"
    )
    assert cli("quantize", f"hf:{name}", "-c", "a.txt", "-o", "m.qf", "--json")["torch_steps"] == 0
    results = cli("run", "m.qf", *texts, "--json")
    for result, theirs in zip(
        results, library.SentenceTransformer(name).encode(texts), strict=True
    ):
        assert len(result["outputs"]["last_hidden_state"]) <= 256
        assert theirs @ result["outputs"]["sentence_embedding"] == pytest.approx(1, abs=0.02)
