"""Our PyTorch-free preprocessing against the libraries' own."""

import json

import numpy as np
import pytest
import transformers
from PIL import Image

from qfuse import QfuseWarning
from qfuse.cli.preprocessing import image_settings, text_settings
from qfuse.cli.sources import load_source

pytestmark = pytest.mark.filterwarnings("error::qfuse.errors.QfuseWarning")


def photos():
    colours = Image.fromarray(np.random.default_rng(1).integers(0, 256, (5, 5, 3), np.uint8))
    return [colours.resize(size) for size in [(200, 150), (97, 211), (40, 40)]]


def saved_metadata(source):
    return json.loads(json.dumps(load_source(source).metadata))


@pytest.mark.parametrize(
    ("crop_mode", "tolerance"), [("center", 1e-5), ("squash", 1e-5), ("border", 0.02)]
)
def test_timm(tmp_path, crop_mode, tolerance):
    timm = pytest.importorskip("timm")
    model = timm.create_model("test_resnet", num_classes=2)
    model.pretrained_cfg.update(crop_mode=crop_mode, input_size=(3, 64, 64))
    options = {"model_config": {"label_names": ["cat", "dog"]}, "safe_serialization": True}
    timm.models.save_for_hf(model, tmp_path, **options)
    metadata = saved_metadata(f"timm:local-dir:{tmp_path}")
    assert metadata["classes"] == ["cat", "dog"]
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    for photo in photos():
        assert (
            np.abs(image_settings(metadata).apply(photo) - transform(photo).numpy()).max()
            < tolerance
        )


def save_image_model(folder, processor):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])
    transformers.ResNetForImageClassification(config).save_pretrained(folder)
    processor.save_pretrained(folder)
    return f"hf:{folder}"


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ViTImageProcessor", {"size": {"height": 48, "width": 64}}),
        ("ConvNextImageProcessor", {"size": {"shortest_edge": 56}}),
        ("BitImageProcessor", {"size": {"shortest_edge": 64}, "crop_size": 56}),
    ],
)
def test_hugging_face_images(tmp_path, name, options):
    pytest.importorskip("torchvision")
    processor = getattr(transformers, name)(**options)
    settings = image_settings(saved_metadata(save_image_model(tmp_path, processor)))
    for photo in photos():
        theirs = np.asarray(processor(photo)["pixel_values"][0])
        levels = np.abs(settings.apply(photo) - theirs) * np.reshape(settings.std, (3, 1, 1)) * 255
        assert levels.max() < 2.01  # Two libraries' resampling rounds differently.


def test_preprocessing_that_we_cannot_copy_is_a_warning(tmp_path):
    pytest.importorskip("torchvision")
    source = save_image_model(tmp_path, transformers.ViTImageProcessor(do_rescale=False))
    with pytest.warns(QfuseWarning, match="only get an approximation"):
        load_source(source)


@pytest.mark.parametrize("columns", [1, 2])
def test_tokens(tiny_bert, columns, capsys):
    texts = [text[:columns] for text in [("a GOOD film", "not bad"), ("very " * 30, "odd")]]
    ours = text_settings(saved_metadata(f"hf:{tiny_bert}")).apply(texts)
    theirs = transformers.AutoTokenizer.from_pretrained(tiny_bert)(
        *map(list, zip(*texts, strict=True)), padding=True, truncation=True, max_length=16
    )
    assert {name: array.tolist() for name, array in ours.items()} == dict(theirs)
    assert "to 16 tokens" in capsys.readouterr().err
