"""A keyword spotter, from PyTorch to an emulated Cortex-M4.

    python examples/keyword_spotting/run.py [FOLDER]

Needs Debian's gcc-arm-none-eabi and qemu-system-arm. The network is a depthwise one of the size
used for spoken keywords. So that nothing is downloaded, its keywords are synthetic whistles.
"""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from torch import nn

import qfuse

HERE = Path(__file__).parent
RATE, FRAMES, BANDS = 4000, 49, 10
# How each whistle's pitch moves, from -1 to 1, as its time goes from 0 to 1.
KEYWORDS = {
    "up": lambda t: 2 * t - 1,
    "down": lambda t: 1 - 2 * t,
    "hill": lambda t: 2 * torch.sin(torch.pi * t) - 1,
    "valley": lambda t: 1 - 2 * torch.sin(torch.pi * t),
    "trill": lambda t: torch.sin(8 * torch.pi * t),
    "steady": lambda t: 0 * t,
}
COMPILE = (
    "arm-none-eabi-gcc -mcpu=cortex-m4 -mthumb -mfloat-abi=hard -mfpu=fpv4-sp-d16 -O2 "
    "-std=c99 -Wall -Wextra -Werror -pedantic -ffreestanding -nostdlib"
)
EMULATE = "qemu-system-arm -M mps2-an386 -display none -semihosting -icount shift=0 -kernel"


def clips(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Log spectrograms of one noisy second each, and which keyword is in them."""
    labels = torch.arange(count) % len(KEYWORDS)
    start, length, pitch, loudness = torch.rand(4, count, 1)
    time = (torch.arange(RATE) / RATE - 0.3 * start) / (0.4 + 0.3 * length)
    contours = list(KEYWORDS.values())
    contour = torch.stack([contours[label](t) for label, t in zip(labels, time, strict=True)])
    phase = (2 * torch.pi / RATE * (800 + 400 * pitch + 500 * contour)).cumsum(1)
    sound = (0.3 + loudness) * phase.sin() * ((time > 0) & (time < 1)) + torch.randn(
        count, RATE
    ) / 2
    power = torch.fft.rfft(sound.unfold(1, 160, 80) * torch.hann_window(160))[..., 1:].abs() ** 2
    return power.reshape(count, 1, FRAMES, BANDS, -1).mean(-1).log() - 3, labels


def network(width: int = 64) -> nn.Module:
    def layer(inputs: int, *window: object, **options: int) -> list[nn.Module]:
        conv = nn.Conv2d(inputs, width, *window, bias=False, **options)
        return [conv, nn.BatchNorm2d(width), nn.ReLU()]

    layers = layer(1, (10, 4), 2, (5, 1))
    for _ in range(4):
        layers += layer(width, 3, padding=1, groups=width) + layer(width, 1)
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, len(KEYWORDS))]
    return nn.Sequential(*layers, *head)


def trained(steps: int = 150) -> nn.Module:
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps)
    for _ in range(steps):
        spectrograms, labels = clips(24)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(spectrograms), labels).backward()
        optimizer.step()
        schedule.step()
    return model.eval()


def write_clips(folder: Path, spectrograms: torch.Tensor) -> None:
    """Stands in for a microphone: spectrograms as the codes that `kws_run_quantized` takes."""
    macros = dict(re.findall(r"#define KWS_INPUT_(\w+) ([^\sf]+)", (folder / "kws.h").read_text()))
    codes = (spectrograms / float(macros["SCALE"])).round() + int(macros["ZERO_POINT"])
    rows = ",\n".join(f"{{{str(c.flatten().tolist())[1:-1]}}}" for c in codes.clamp(0, 255).int())
    names = ", ".join(f'"{name}"' for name in KEYWORDS)
    (folder / "clips.h").write_text(
        f"static const char *const keywords[] = {{{names}}};\n"
        f"static const unsigned char clips[][{FRAMES * BANDS}] = {{\n{rows}}};\n"
    )


def main(folder: Path) -> None:
    if not all(shutil.which(command.split()[0]) for command in (COMPILE, EMULATE)):
        sys.exit("First install the tools: apt-get install gcc-arm-none-eabi qemu-system-arm")
    torch.manual_seed(0)
    model = trained()
    q = qfuse.quantize(model, [clips(24)[0] for _ in range(8)])
    spectrograms, labels = clips(600)
    with torch.no_grad():
        for name, module in (("float", model), ("int8", q)):
            right = module(spectrograms).argmax(1) == labels
            print(f"Accuracy in {name}: {right.float().mean():.1%}")

    q.export_c(folder, name="kws", example=spectrograms[:1])
    write_clips(folder, spectrograms[:12])
    firmware = folder / "firmware.elf"
    sources = [HERE / "main.c", HERE / "board.c", folder / "kws.c", folder / "kws_self_test.c"]
    options = ["-I", folder, "-T", HERE / "board.ld", "-o", firmware]
    subprocess.run([*COMPILE.split(), *options, *sources, "-lgcc"], check=True)
    print("qfuse hears:", *[list(KEYWORDS)[i] for i in q(spectrograms[:12]).argmax(1)], flush=True)
    subprocess.run(["arm-none-eabi-size", firmware], check=True)
    subprocess.run([*EMULATE.split(), firmware], check=True, stderr=subprocess.STDOUT)


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "build/keyword_spotting"))
