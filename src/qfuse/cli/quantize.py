"""`qfuse quantize`."""

import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

import typer

import qfuse
from qfuse.cli import hubs
from qfuse.cli.data import BATCH_SIZE, SAMPLES, Data
from qfuse.cli.image_options import ChannelOrder, Fit, ImageOptions, describe
from qfuse.cli.messages import note, print_json
from qfuse.cli.options import Columns, Encoding, Json, Threads, check_output
from qfuse.cli.texts import read_texts
from qfuse.errors import QfuseError

_OWN = "Preprocessing, for a model that does not bring its own"


def _recipe(path: Path | None, weight_bits: Any, group_size: int | None) -> "qfuse.Recipe | None":
    """The options override the file's own settings, but not its rules."""
    recipe = qfuse.Recipe.load(path) if path else None
    if weight_bits is not None:
        recipe = replace(recipe or qfuse.Recipe(), weight_bits=weight_bits)
    if group_size is None:
        return recipe
    ruled = recipe and any(("weight_bits", 4) in rule.settings for rule in recipe.rules)
    if recipe is None or not (ruled or recipe.weight_bits == 4):
        raise QfuseError("--group-size is for 4-bit weights. Add --weight-bits 4, or drop it.")
    return replace(recipe, group_size=group_size)


def quantize(
    model: Annotated[
        str,
        typer.Argument(
            help="timm:NAME, hf:NAME, package.module:factory, an .onnx, .pt2 or TorchScript file."
        ),
    ],
    calibration: Annotated[
        Path,
        typer.Option(
            "--calibration",
            "-c",
            help="Typical inputs: photos, recordings, .npy, .npz, .txt, .csv, .tsv or .jsonl.",
        ),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The .qf file to write.")],
    recipe: Annotated[Path | None, typer.Option(help="Settings, as a TOML file.")] = None,
    weight_bits: Annotated[
        int | None,
        typer.Option(help="8, or 4 for linear layers and tables.", show_default="the recipe's, 8"),
    ] = None,
    group_size: Annotated[
        int | None,
        typer.Option(
            help="Weights in each group at 4 bits: a multiple of 32.",
            show_default="the recipe's, 32",
        ),
    ] = None,
    samples: Annotated[int, typer.Option(min=1, help="Use at most this many samples.")] = SAMPLES,
    batch_size: Annotated[int, typer.Option(min=1, help="Samples in a batch.")] = BATCH_SIZE,
    threads: Threads = None,
    as_json: Json = False,
    columns: Columns = None,
    encoding: Encoding = None,
    image_size: Annotated[
        str | None,
        typer.Option(metavar="HxW", help="The model's input size.", rich_help_panel=_OWN),
    ] = None,
    mean: Annotated[
        str | None,
        typer.Option(
            metavar="R,G,B", help="Of pixels from 0 to 1; one value for grey.", rich_help_panel=_OWN
        ),
    ] = None,
    std: Annotated[
        str | None, typer.Option(metavar="R,G,B", help="Likewise.", rich_help_panel=_OWN)
    ] = None,
    channel_order: Annotated[
        ChannelOrder | None,
        typer.Option(help="The order of colours that the model takes.", rich_help_panel=_OWN),
    ] = None,
    fit: Annotated[
        Fit | None,
        typer.Option(
            help="Whether a photo covers that size, fits inside it or is stretched to it.",
            show_default="cover it with a margin, as for ImageNet",
            rich_help_panel=_OWN,
        ),
    ] = None,
    tokenizer: Annotated[
        str | None, typer.Option(help="A Hugging Face name or folder.", rich_help_panel=_OWN)
    ] = None,
    classes: Annotated[
        Path | None, typer.Option(help="A file of class names, one a line.", rich_help_panel=_OWN)
    ] = None,
) -> None:
    """Quantize a float model to int8, and save it with its preprocessing and class names."""
    check_output(output, model, calibration, *filter(None, [recipe, classes]))
    data = Data.find(calibration, columns or (), encoding)
    settings = _recipe(recipe, weight_bits, group_size)
    metadata: dict[str, Any] = {}
    if classes:
        metadata["classes"] = [name for (name,) in read_texts(classes, encoding=encoding)]

    from qfuse.cli.sources import load_source

    source = load_source(model)
    metadata = source.metadata | metadata
    if tokenizer:
        metadata["text"] = hubs.load_tokenizer(tokenizer.removeprefix("hf:"), source.parameters)
    options = ImageOptions(image_size, mean, std, channel_order, fit)
    if any(options) or (data.kind == "photos" and not source.metadata):
        image = options.settings(metadata.get("image"), source.shape, source.dtype)
        note(describe(image))
        metadata["image"] = asdict(image)
    batches = source.batches(data, metadata, samples, batch_size)
    count = batches.count
    start = time.perf_counter()
    if source.is_quantized:
        if settings:
            option = "--recipe" if recipe else "--weight-bits"
            raise QfuseError(f"{model} is quantized already and keeps its scales. Drop {option}.")
        note(f"{model} is quantized already, and keeps its scales.")
        quantized = qfuse.from_quantized(source.model, next(iter(batches)), threads=threads)
    else:
        note(
            f"Calibrating on {count} of the {len(batches.samples.names)} samples in {calibration}."
        )
        quantized = qfuse.quantize(source.model, batches, recipe=settings, threads=threads)
    quantized.metadata.update(metadata)
    quantized.save(output)

    report = quantized.report().to_dict()
    result = {
        "output": str(output),
        "bytes": output.stat().st_size,
        "samples": count,
        "seconds": time.perf_counter() - start,
        "steps": len(report["layers"]),
        "torch_steps": sum(layer["engine"] == "torch" for layer in report["layers"]),
        "int8_mac_share": report["int8_mac_share"],
    }
    if as_json:
        print_json(result)
    else:
        print(
            f"Wrote {output}: {result['bytes'] / 1e6:.2f} MB, {result['steps']} steps, of which "
            f"{result['torch_steps']} need PyTorch; {result['int8_mac_share']:.1%} of the "
            "multiply-adds are int8."
        )
