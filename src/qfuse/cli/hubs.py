"""Models from timm and Hugging Face, with their preprocessing and class names as metadata."""

import inspect
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from qfuse.cli.messages import foreign
from qfuse.cli.preprocessing import ImageSettings, TextSettings
from qfuse.errors import QfuseError, QfuseWarning

Metadata = dict[str, Any]

_REMEDY = "Check the name and the network."
_TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
_LENGTH_IF_UNSTATED = 512


def load_timm(name: str) -> tuple[Any, Metadata]:
    import timm
    from timm import data

    if "/" in name and ":" not in name:
        name = f"hf-hub:{name}"
    with foreign(f"timm cannot load {name!r}", _REMEDY):
        model = timm.create_model(name, pretrained=True)
    config = data.resolve_model_data_config(model)
    size = config["input_size"][1:]
    settings = ImageSettings(
        size=size,
        resize=[math.floor(side / config["crop_pct"]) for side in size],
        fit={"squash": "stretch", "border": "inside"}.get(config["crop_mode"], "cover"),
        interpolation=config["interpolation"],
        mean=config["mean"],
        std=config["std"],
    )
    _compare(settings, data.create_transform(**config))
    classes = model.pretrained_cfg.get("label_names")
    if classes is None and (subset := data.infer_imagenet_subset(model)):
        classes = data.ImageNetInfo(subset).label_descriptions()
    return model, {"image": asdict(settings)} | ({"classes": list(classes)} if classes else {})


def load_transformer(name: str) -> tuple[Any, Metadata]:
    import transformers

    with foreign(f"transformers cannot load {name!r}", _REMEDY):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if config.is_encoder_decoder:
            raise QfuseError(
                f"{name} has an encoder and a decoder. Name a package.module:factory that "
                "returns the part to quantize, such as model.get_encoder()."
            )
        architecture = (config.architectures or ["AutoModel"])[0]
        model = getattr(transformers, architecture).from_pretrained(name)
    if hasattr(model.config, "use_cache"):
        model.config.use_cache = False
    metadata: Metadata = {}
    if architecture.endswith("Classification"):
        metadata["classes"] = [config.id2label[index] for index in range(config.num_labels)]
        if config.problem_type == "multi_label_classification":
            metadata["scores"] = "sigmoid"
        elif config.problem_type == "regression" or config.num_labels == 1:
            metadata["scores"] = "raw"
    if model.main_input_name == "input_ids":
        parameters = list(inspect.signature(model.forward).parameters)
        limit = getattr(config, "max_position_embeddings", None)
        metadata["text"] = load_tokenizer(name, parameters, limit)
    elif model.main_input_name == "pixel_values":
        with foreign(f"{name} has no image processor that transformers can load"):
            processor = transformers.AutoImageProcessor.from_pretrained(
                name, trust_remote_code=False
            )
            settings = _processor_settings(processor)
        _compare(settings, lambda photo: processor(photo)["pixel_values"][0])
        metadata["image"] = asdict(settings)
    return model, metadata


def load_tokenizer(name: str, parameters: Sequence[str], limit: int | None = None) -> Metadata:
    import transformers

    with foreign(f"transformers cannot load a tokenizer from {name!r}", _REMEDY):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        description = tokenizer.backend_tokenizer.to_str()
    inputs = [key for key in _TOKEN_INPUTS if key in tokenizer.model_input_names]
    if "input_ids" not in parameters:
        raise QfuseError(f"A model of text must take input_ids, but this one takes {parameters}.")
    # A tokenizer that states no limit has an enormous one.
    limits = [n for n in (tokenizer.model_max_length, limit) if n and 0 < n < 10**9]
    settings = TextSettings(
        description,
        max_length=min(limits, default=_LENGTH_IF_UNSTATED),
        pad_id=tokenizer.pad_token_id or 0,
        inputs=[key for key in inputs if key in parameters],
    )
    return asdict(settings)


def _processor_settings(processor: Any) -> ImageSettings:
    from PIL.Image import Resampling

    def sides(size: Any) -> list[int]:
        return [size.get(key) or size["shortest_edge"] for key in ("height", "width")]

    size = resize = sides(processor.size)
    fit = "stretch" if processor.size.get("height") else "cover"
    if crop_share := getattr(processor, "crop_pct", None):  # ConvNeXt's, which ResNet shares.
        if size[0] < 384:
            resize = [int(side / crop_share) for side in size]
        else:
            fit = "stretch"
    elif getattr(processor, "do_center_crop", False):
        size = sides(processor.crop_size)
    mean, std = [0.0] * 3, [1.0] * 3
    if processor.do_normalize:
        mean, std = list(processor.image_mean), list(processor.image_std)
    interpolation = Resampling(processor.resample).name.lower()
    return ImageSettings(size, resize, fit, interpolation, mean, std, crop_offset="floor")


def _compare(settings: ImageSettings, original: Callable[[Any], Any]) -> None:
    """The saved settings cover the usual recipes only, so try them against the library's own."""
    from PIL import Image

    colours = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
    photo = Image.fromarray(colours).resize((640, 480), Image.Resampling.BILINEAR)
    photo = photo.convert("L" if len(settings.mean) == 1 else "RGB")
    ours, theirs = settings.apply(photo), np.asarray(original(photo))
    if ours.shape != theirs.shape or np.abs(ours - theirs).mean() > 0.02 * theirs.std():
        warnings.warn(
            "This model's preprocessing is more than a resize, a crop and a normalisation, so "
            "photos only get an approximation of it. Preprocess them yourself and pass .npy files.",
            QfuseWarning,
            stacklevel=2,
        )
