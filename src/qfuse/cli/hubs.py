"""Models from timm and Hugging Face, with their preprocessing and class names as metadata."""

import inspect
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import numpy as np

from qfuse.cli.messages import foreign
from qfuse.cli.preprocessing import ImageSettings, SoundSettings, TextSettings
from qfuse.errors import QfuseError, warn

Metadata = dict[str, Any]

_REMEDY = "Check the name and the network."
_TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
_LENGTH_IF_UNSTATED = 512
_GENERATES_FROM = ("input_ids", "input_features")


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
    classes = _timm_classes(model)
    return model, {"image": asdict(settings)} | ({"classes": classes} if classes else {})


def _timm_classes(model: Any) -> list[str]:
    from timm import data

    names = model.pretrained_cfg.get("label_names")
    if names is None:
        subset = data.infer_imagenet_subset(model)
        return list(data.ImageNetInfo(subset).label_descriptions()) if subset else []
    if isinstance(names, dict):
        # JSON has made its keys strings, and it may leave classes out.
        by_index = {int(index): name for index, name in names.items()}
        names = [by_index.get(index, str(index)) for index in range(model.num_classes)]
    descriptions = model.pretrained_cfg.get("label_descriptions") or {}
    return [descriptions.get(name, name) for name in names]


def load_transformer(name: str) -> tuple[Any, Metadata]:
    import transformers

    from qfuse.cli.sentence_embeddings import SentenceFiles, add_pooling

    with foreign(f"transformers cannot load {name!r}", _REMEDY):
        files = SentenceFiles(name)
        folder = files.modules[0][1] if files.modules else ""
        config = transformers.AutoConfig.from_pretrained(
            name, subfolder=folder, trust_remote_code=False
        )
        architecture = (config.architectures or ["AutoModel"])[0]
        is_encoder = architecture.endswith("EncoderModel")
        kind: Any = getattr(transformers, architecture, None)
        writes = getattr(kind, "main_input_name", "") in _GENERATES_FROM and kind.can_generate()
        if config.is_encoder_decoder and not (is_encoder or (writes and not files.modules)):
            raise QfuseError(
                f"{name} has an encoder and a decoder. Name a package.module:factory that "
                "returns the part to quantize, such as model.get_encoder()."
            )
        if files.modules and not is_encoder:
            # Its configuration may still name the head that it was pretrained with.
            architecture = "AutoModel"
        model = getattr(transformers, architecture).from_pretrained(name, subfolder=folder)
    for module in model.modules():  # T5's decoder has a configuration of its own.
        if hasattr(getattr(module, "config", None), "use_cache"):
            module.config.use_cache = False
    if config.is_encoder_decoder and not is_encoder:
        model.register_forward_pre_hook(_require_decoder_tokens, with_kwargs=True)
    metadata: Metadata = {}
    if architecture.endswith("Classification"):
        metadata["classes"] = [config.id2label[index] for index in range(config.num_labels)]
        metadata |= _scores(config)
    if model.main_input_name == "input_ids":
        parameters = list(inspect.signature(model.forward).parameters)
        text = metadata["text"] = load_tokenizer(name, parameters, model, folder)
        if getattr(model.config, "pad_token_id", 0) is None:
            # A decoder that classifies finds each text's end by it.
            model.config.pad_token_id = text["pad_id"]
        if model.can_generate():
            metadata |= _chat_format(name)
        if files.modules:
            with foreign(f"The sentence-transformers files of {name} cannot be read"):
                text |= files.text_settings()
                text["max_length"] = min(text["max_length"], _positions(model) or math.inf)
                add_pooling(model, files, TextSettings(**text).prompt_tokens())
    elif model.main_input_name == "pixel_values":
        with foreign(f"{name} has no image processor that transformers can load"):
            processor = transformers.AutoImageProcessor.from_pretrained(
                name, trust_remote_code=False
            )
            settings = _processor_settings(processor)
        _compare(settings, lambda photo: processor(photo)["pixel_values"][0])
        metadata["image"] = asdict(settings)
    elif model.main_input_name == "input_features":
        metadata |= _sound_format(name)
        if model.can_generate():
            metadata["transcript"] = load_tokenizer(name, ["input_ids"])["tokenizer"]
    return model, metadata


def _require_decoder_tokens(model: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Calibration then generates them. BART would decode its source, and so could not generate."""
    if len(args) < 3 and kwargs.get("decoder_input_ids") is None:
        raise ValueError("The decoder needs tokens of its own.")


def _sound_format(name: str) -> Metadata:
    """Nothing, unless our spectrogram gives what the model's own feature extractor does."""
    import transformers

    with suppress(AttributeError, OSError, ValueError):
        own: Any = transformers.AutoFeatureExtractor.from_pretrained(name, trust_remote_code=False)
        filters = own.mel_filters.T.tolist()
        settings = SoundSettings(own.sampling_rate, own.n_samples, own.hop_length, filters)
        noise = np.random.default_rng(0).normal(0, 0.1, own.n_samples // 2).astype(np.float32)
        theirs = own(noise, sampling_rate=own.sampling_rate)["input_features"][0]
        if np.allclose(settings.apply(noise), theirs, atol=1e-3):
            return {"sound": asdict(settings)}
    return {}


def _chat_format(name: str) -> Metadata:
    """What the chat template puts before and after a user's message. A file holds no template."""
    import transformers

    message = "<the user's message>"
    with foreign(f"The chat template of {name} cannot be applied"):
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if not tokenizer.chat_template:
            return {}
        chat = [{"role": "user", "content": message}]
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    if message not in text:
        warn(f"The chat template of {name} drops or changes a plain message, so it is not kept.")
        return {}
    return {"chat": text.split(message)}


def _scores(config: Any) -> Metadata:
    """How logits become scores, where that is not a softmax."""
    # A cross-encoder names its own function, in one of two places.
    function = getattr(config, "sentence_transformers", {}).get("activation_fn")
    function = function or getattr(config, "sbert_ce_default_activation_function", None) or ""
    if function.endswith("Identity") or (config.problem_type == "regression" and not function):
        return {"scores": "raw"}
    if config.problem_type == "multi_label_classification" or config.num_labels == 1:
        return {"scores": "sigmoid"}
    return {"scores": "sigmoid"} if function.endswith("Sigmoid") else {}


def _positions(model: Any) -> int | None:
    """How many tokens the model has positions for. RoBERTa's start after its padding's."""
    limit = getattr(getattr(model, "config", None), "max_position_embeddings", None)
    embeddings = getattr(getattr(model, "base_model", None), "embeddings", None)
    padding = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
    return limit - (0 if padding is None else padding + 1) if limit and limit > 0 else None


def load_tokenizer(
    name: str, parameters: Sequence[str], model: Any = None, folder: str = ""
) -> Metadata:
    import transformers

    with foreign(f"transformers cannot load a tokenizer from {name!r}", _REMEDY):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            name, subfolder=folder, trust_remote_code=False
        )
        description = tokenizer.backend_tokenizer.to_str()
    inputs = [key for key in _TOKEN_INPUTS if key in tokenizer.model_input_names]
    if "input_ids" not in parameters:
        raise QfuseError(f"A model of text must take input_ids, but this one takes {parameters}.")
    # A tokenizer that states no limit has an enormous one.
    limits = [n for n in (tokenizer.model_max_length, _positions(model)) if n and 0 < n < 10**9]
    own = getattr(getattr(model, "config", None), "pad_token_id", None)
    pads = (tokenizer.pad_token_id, own, tokenizer.eos_token_id, 0)
    settings = TextSettings(
        description,
        max_length=min(limits, default=_LENGTH_IF_UNSTATED),
        pad_id=next(pad for pad in pads if pad is not None and pad >= 0),
        inputs=[key for key in inputs if key in parameters],
        truncation_side=tokenizer.truncation_side,
        padding_side=tokenizer.padding_side,
        pad_type_id=tokenizer.pad_token_type_id,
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
        warn(
            "This model's preprocessing is more than a resize, a crop and a normalisation, so "
            "photos only get an approximation of it. Preprocess them yourself and pass .npy files."
        )
