"""Quantizes one small member of many model families, unmodified, and prints a table of how it went.

    python -m benchmarks.sweep [--only NAME,NAME] [--retry] [--results FILE]

Weights are random, so nothing is downloaded. Results are kept, and a second run does only what
is missing (with `--retry`, also what failed).
"""

import argparse
import json
import time
import traceback
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import skimage.data
import timm
import torch
import torchvision
from torch import nn

import qfuse
import qfuse.runtime

TORCHVISION = """
alexnet convnext_tiny densenet121 efficientnet_b0 efficientnet_v2_s googlenet inception_v3 maxvit_t
mnasnet0_5 mobilenet_v2 mobilenet_v3_small regnet_x_400mf regnet_y_400mf resnet18 resnext50_32x4d
shufflenet_v2_x0_5 squeezenet1_1 swin_t swin_v2_t vgg11 vit_b_32 wide_resnet50_2
deeplabv3_mobilenet_v3_large fcn_resnet50 lraspp_mobilenet_v3_large
"""
TIMM = """
cspresnet50 deit_tiny_patch16_224 dla34 dpn68 edgenext_xx_small ese_vovnet19b_dw fbnetc_100
ghostnet_050 hardcorenas_a lcnet_035 levit_128s mixer_s32_224 mixnet_s mobilenetv4_conv_small
mobilevit_xxs pit_ti_224 poolformer_s12 repvgg_a0 resnest14d rexnet_100 tf_efficientnet_lite0
"""
MODELS = [f"torchvision:{name}" for name in TORCHVISION.split()]
MODELS += [f"timm:{name}" for name in TIMM.split()]
# These take one image size only. The rest are calibrated at SIZE, and also run at OTHER_SIZE.
FIXED_SIZE = ("maxvit", "vit_b", "deit", "levit", "mixer", "pit_")
SIZE, OTHER_SIZE = (96, 96), (128, 160)
# The fused float graph differs from the model by rounding alone.
LEAST_FLOAT_SNR_DB = 60

Row = dict[str, Any]


def photos(count: int, size: tuple[int, int], seed: int) -> torch.Tensor:
    """Random crops of photos that scikit-image ships."""
    rng = np.random.default_rng(seed)
    sources = [skimage.data.astronaut(), skimage.data.coffee(), skimage.data.chelsea()]
    crops = []
    for photo in (sources[index] for index in rng.integers(len(sources), size=count)):
        top, left = (rng.integers(whole - n) for whole, n in zip(photo.shape, size, strict=False))
        crops.append(photo[top : top + size[0], left : left + size[1]])
    return torch.from_numpy(np.stack(crops)).permute(0, 3, 1, 2).contiguous() / 64 - 1.75


def create(name: str, size: tuple[int, int]) -> nn.Module:
    """The model, with weights under which every layer matters to the output."""
    library, family = name.split(":")
    torch.manual_seed(0)
    if library == "timm":
        model = timm.create_model(family)
    elif family in torchvision.models.list_models(torchvision.models.segmentation):
        model = torchvision.models.get_model(family, weights_backbone=None)
    else:
        options = {"init_weights": False} if family in ("googlenet", "inception_v3") else {}
        model = torchvision.models.get_model(family, **options)
    model.eval()
    with torch.no_grad():
        # Fresh models start their heads and their residual branches at or near zero.
        for weight in model.parameters():
            if weight.abs().max() < 1e-4:
                weight.normal_(std=0.05)
        # Without statistics that fit, activations vanish or explode with depth.
        for norm in model.modules():
            if isinstance(norm, nn.modules.batchnorm._BatchNorm):
                norm.train().momentum = None
        model(photos(8, size, seed=0))
    return model.eval()


def snr_db(expected: Any, actual: Any) -> float:
    expected, actual = (
        np.asarray(y["out"] if isinstance(y, Mapping) else y, np.float64)
        for y in (expected, actual)
    )
    noise = np.square(actual - expected).sum()
    return float(10 * np.log10(np.square(expected).sum() / max(noise, 1e-300)))


def measure(name: str) -> Row:
    fixed = name.split(":")[1].startswith(FIXED_SIZE)
    size = (224, 224) if fixed else SIZE
    model = create(name, size)
    start = time.process_time()
    quantized = qfuse.quantize(model, photos(4, size, seed=1).split(1), threads=1, progress=False)
    seconds = time.process_time() - start
    fused = qfuse.runtime.Model(quantized.graphs["fused"], threads=1)
    x = photos(2, size, seed=2)
    with torch.no_grad():
        expected = model(x)
        float_snr = snr_db(expected, fused(x.numpy()))
        quantized(x)
        row: Row = {"free_size": False}
        if not fixed:
            x = photos(1, OTHER_SIZE, seed=3)
            try:
                quantized(x)
                float_snr = min(float_snr, snr_db(model(x), fused(x.numpy())))
                row["free_size"] = True
            except qfuse.QfuseError as error:
                row["refusal"] = str(error)
    if not float_snr >= LEAST_FLOAT_SNR_DB:
        raise AssertionError(
            f"the fused float graph is only within {float_snr:.0f} dB of the model"
        )
    report = quantized.report().to_dict()
    fallbacks = Counter(op for x in report["layers"] if x["engine"] == "torch" for op in x["ops"])
    return row | {
        "int8_mac_share": report["int8_mac_share"],
        "fallbacks": dict(fallbacks),
        "float_snr_db": float_snr,
        "cpu_seconds": seconds,
        "fixed_size": fixed,
    }


def table(rows: Mapping[str, Row]) -> str:
    lines = [
        "| Model | Multiply-adds in int8 | Steps in PyTorch | Other image size | Float graph, dB |",
        "| --- | --: | --- | --- | --: |",
    ]
    for name, row in rows.items():
        if "error" in row:
            lines.append(f"| `{name}` | failed: {row['error']} | | | |")
            continue
        fallbacks = ", ".join(f"{n} × {op}" for op, n in row["fallbacks"].items()) or "none"
        other = (
            "yes" if row["free_size"] else "model takes none" if row["fixed_size"] else "refused"
        )
        lines.append(
            f"| `{name}` | {row['int8_mac_share']:.1%} | {fallbacks} | {other} | "
            f"{row['float_snr_db']:.0f} |"
        )
    failed = sum("error" in row for row in rows.values())
    native = sum(row.get("int8_mac_share", 0) >= 0.95 for row in rows.values())
    summary = (
        f"{len(rows)} models, {failed} failed; {native} have 95% of their multiply-adds in int8."
    )
    return "\n".join([*lines, "", summary])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", help="measure these again, such as timm:dla34,torchvision:vgg11")
    parser.add_argument("--retry", action="store_true", help="measure again those that failed")
    default = Path.home() / ".cache" / "qfuse-bench" / "sweep.json"
    parser.add_argument("--results", type=Path, default=default)
    options = parser.parse_args()
    options.results.parent.mkdir(parents=True, exist_ok=True)

    def load() -> dict[str, Row]:
        return json.loads(options.results.read_text()) if options.results.exists() else {}

    done = {name for name, row in load().items() if not (options.retry and "error" in row)}
    for name in options.only.split(",") if options.only else [n for n in MODELS if n not in done]:
        try:
            row = measure(name)
        except Exception as error:
            traceback.print_exc()
            row = {"error": f"{type(error).__name__}: {str(error)[:200]}"}
        print(name, row, flush=True)
        options.results.write_text(json.dumps(load() | {name: row}, indent=1))
    rows = load()
    print(table({name: rows[name] for name in MODELS if name in rows}))
    raise SystemExit(any("error" in row for row in rows.values()))


if __name__ == "__main__":
    main()
