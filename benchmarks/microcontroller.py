"""Instructions, flash and RAM of exported C on an emulated Cortex-M.

    python -m benchmarks.microcontroller [NETWORK ...] [--cores CORE ...] [--max-ram BYTES]

The first four networks have the shapes of MLPerf Tiny's, and random weights. QEMU counts the
instructions of one call on codes, not its cycles. Needs gcc-arm-none-eabi and qemu-system-arm.
"""

import argparse
import contextlib
import io
import itertools
import subprocess
import tempfile
import warnings
from pathlib import Path

import torch
from torch import nn

import qfuse

BOARD = Path(__file__).parents[1] / "examples" / "keyword_spotting"
# Each core's board in QEMU, and the compiler's flags for both.
CORES = {
    "m4": ("mps2-an386", "-mcpu=cortex-m4 -mfpu=fpv4-sp-d16"),
    "m7": ("mps2-an500", "-mcpu=cortex-m7 -mfpu=fpv5-sp-d16"),
    "m55": ("mps3-an547", "-mcpu=cortex-m55 -DTIMER_MHZ=32 -Wl,--defsym=constants=0x60000000"),
}
COMPILE = "arm-none-eabi-gcc {} -mthumb -mfloat-abi=hard -O2 -std=c99 -ffreestanding -nostdlib"
EMULATE = "qemu-system-arm -M {} -display none -semihosting -icount shift=0 -kernel"
MAIN = """
#include "board.h"
#include "model.h"

static uint8_t input[MODEL_INPUT_SIZE];
static float output[MODEL_OUTPUT_SIZE];

int main(void) {
  for (uint32_t i = 0; i < MODEL_INPUT_SIZE; i++) input[i] = (uint8_t)(i * 2654435761u >> 24);
  const unsigned long start = instructions();
  model_run_quantized(input, output);
  print_number(instructions() - start);
  return model_self_test();
}
"""


def conv(inputs, outputs, kernel, stride=1, groups=1, activation=nn.ReLU, padding=None):
    padding = kernel // 2 if padding is None else padding
    layer = nn.Conv2d(inputs, outputs, kernel, stride, padding, groups=groups)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), activation())


def separable(inputs, outputs, stride=1):
    return nn.Sequential(conv(inputs, inputs, 3, stride, inputs), conv(inputs, outputs, 1))


def classifier(layers, features, classes):
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(features, classes), nn.Softmax(1)]
    return nn.Sequential(*layers, *head)


class Residual(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.first = conv(inputs, outputs, 3, stride)
        self.second = conv(outputs, outputs, 3, activation=nn.Identity)
        self.shortcut = nn.Conv2d(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return (self.second(self.first(x)) + self.shortcut(x)).relu()


def keyword_spotter():
    layers = [conv(1, 64, (10, 4), 2, padding=(5, 1)), *(separable(64, 64) for _ in range(4))]
    return classifier(layers, 64, 12)


def resnet8():
    blocks = [Residual(16, 16, 1), Residual(16, 32, 2), Residual(32, 64, 2)]
    return classifier([conv(3, 16, 3), *blocks], 64, 10)


def wake_words():
    widths = [8, 16, 32, 32, 64, 64, 128, 128, 128, 128, 128, 128, 256, 256]
    strides = [1, 2, 1, 2, 1, 2, 1, 1, 1, 1, 1, 2, 1]
    return classifier([conv(3, 8, 3, 2), *map(separable, widths, widths[1:], strides)], 256, 2)


def autoencoder():
    widths, layers = [640, 128, 128, 128, 128, 8, 128, 128, 128, 128], []
    for inputs, outputs in itertools.pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(128, 640))


def mobilenet_v2():
    from torchvision.models import MobileNetV2

    return MobileNetV2(num_classes=10, width_mult=0.35)


NETWORKS = {
    "keyword": (keyword_spotter, (1, 49, 10)),
    "resnet8": (resnet8, (3, 32, 32)),
    "wake_words": (wake_words, (3, 96, 96)),
    "autoencoder": (autoencoder, (640,)),
    "mobilenet_v2": (mobilenet_v2, (3, 144, 144)),
}


def quantized(name):
    """With 8-bit activations of fixed scales throughout, as in MLPerf Tiny."""
    torch.manual_seed(0)
    build, shape = NETWORKS[name]
    model = build()
    torch.optim.swa_utils.update_bn([torch.randn(8, *shape)], model)
    batches = [torch.randn(1, *shape) for _ in range(4)]
    recipe = qfuse.Recipe(activation_bits=8, per_token=False)
    with warnings.catch_warnings(action="ignore"):  # Random weights quantize badly.
        return qfuse.quantize(model.eval(), batches, recipe=recipe)


def output_of(command, *arguments):
    done = subprocess.run([*command.split(), *arguments], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command} ended with {done.returncode}:\n{done.stderr}")
    return done.stdout + done.stderr


def measure(q, folder, core="m4", **options):
    """Fails unless the firmware gives qfuse's bits."""
    with contextlib.redirect_stdout(io.StringIO()):
        footprint = q.export_c(folder, **options)
    board, flags = CORES[core]
    compiler = COMPILE.format(flags)
    (folder / "main.c").write_text(MAIN)
    model, firmware = folder / "model.o", folder / "firmware.elf"
    output_of(compiler, "-c", folder / "model.c", "-o", model)
    sources = [folder / "main.c", folder / "model_self_test.c", BOARD / "board.c", model]
    output_of(compiler, "-I", BOARD, "-T", BOARD / "board.ld", *sources, "-lgcc", "-o", firmware)
    return {
        "instructions": int(output_of(EMULATE.format(board), firmware)),
        "flash": int(output_of("arm-none-eabi-size", model).splitlines()[1].split()[0]),
        "arena": footprint.arena,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("networks", nargs="*", help=f"any of {', '.join(NETWORKS)}")
    parser.add_argument("--cores", nargs="+", choices=CORES, default=["m4"])
    parser.add_argument("--max-ram", type=int)
    arguments = parser.parse_args()
    if unknown := set(arguments.networks) - NETWORKS.keys():
        parser.error(f"{min(unknown)} is none of {', '.join(NETWORKS)}")
    print("| Network | Core | Instructions | Flash, with code | Arena |\n" + "| --- " * 5 + "|")
    for name in arguments.networks or NETWORKS:
        q = quantized(name)
        for core in arguments.cores:
            with tempfile.TemporaryDirectory() as folder:
                figures = measure(q, Path(folder), core, max_ram=arguments.max_ram)
            print(f"| {name} | {core} |", *(f"{n:,} |" for n in figures.values()), flush=True)


if __name__ == "__main__":
    main()
