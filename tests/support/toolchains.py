"""Builds and runs exported C, on this machine and on emulated Cortex-M cores."""

import ctypes
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

BOARD = Path(__file__).parents[2] / "examples" / "keyword_spotting"
STRICT = ["-std=c99", "-Wall", "-Wextra", "-Werror", "-pedantic"]
BOARDS = {"m4": "mps2-an386", "m7": "mps2-an500", "m55": "mps3-an547"}
FPU = "-mfloat-abi=hard -mfpu=fpv4-sp-d16"

needs_cortex_m = pytest.mark.skipif(
    not (shutil.which("arm-none-eabi-gcc") and shutil.which("qemu-system-arm")),
    reason="needs gcc-arm-none-eabi and qemu-system-arm",
)


def call(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, f"status {done.returncode}\n{done.stdout}{done.stderr}"
    return done.stdout + done.stderr


class Library:
    """A folder's C, loaded into this process. It is linked against no library at all."""

    def __init__(self, folder, *flags):
        alone = ["-ffreestanding", "-nostdlib", "-fno-stack-protector", "-Wl,--no-undefined"]
        built = folder / f"built{len(list(folder.glob('*.so')))}.so"
        call("cc", *STRICT, *flags, *alone, "-shared", "-fPIC", *folder.glob("*.c"), "-o", built)
        self.c = ctypes.CDLL(str(built))

    def run(self, function, inputs, like):
        """Calls an entry point. `like` are arrays of the outputs' types."""
        inputs = [np.array(array, order="C") for array in inputs]
        outputs = [np.full(array.shape, 77, array.dtype) for array in like]
        getattr(self.c, function)(*[ctypes.c_void_p(a.ctypes.data) for a in inputs + outputs])
        return outputs


def self_test_on_cortex_m(folder, core, *flags):
    """The firmware has no C library: only the compiler's own arithmetic helpers."""
    firmware, bare = folder / "firmware.elf", ["-ffreestanding", "-nostdlib", "-lgcc"]
    sources = ["-DMODEL_SELF_TEST_MAIN", *folder.glob("*.c"), BOARD / "board.c"]
    link = ["-Wl,--defsym=constants=0x60000000"] * (core == "m55") + ["-T", BOARD / "board.ld"]
    target = [f"-mcpu=cortex-{core}", "-mthumb"]
    call("arm-none-eabi-gcc", *STRICT, *target, *flags, *sources, *bare, *link, "-o", firmware)
    emulator = ["qemu-system-arm", "-M", BOARDS[core], "-display", "none", "-semihosting"]
    call(*emulator, "-kernel", firmware)
