"""Runs plans on instruction sets that this CPU may lack, through the program in `replay.c`."""

import fcntl
import json
import struct
import subprocess
from pathlib import Path

from qfuse.runtime.machine import Isa, Microkernel

BUILDS = {
    "arm": [
        "-DCMAKE_SYSTEM_NAME=Linux",
        "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
        "-DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc",
        "-DCMAKE_EXE_LINKER_FLAGS=-static",
    ],
    "simde": ["-DON_SIMDE=ON", "-DQFUSE_SKIP_ISAS=avx2"],
}
# For each instruction set, its build and what runs that: the oldest CPU that should do.
EMULATED = {
    "avxvnni": ("simde", []),
    "avx512vnni": ("simde", []),
    "amx": ("simde", []),
    "neon": ("arm", ["qemu-aarch64", "-cpu", "cortex-a53"]),
    "neondot": ("arm", ["qemu-aarch64", "-cpu", "neoverse-n1"]),
    "neoni8mm": ("arm", ["qemu-aarch64", "-cpu", "max,sve=off"]),
}


def build_replay(name, parent):
    """Builds in `parent`, once however many processes ask."""
    folder = parent / f"replay-{name}"
    options = ["-DCMAKE_BUILD_TYPE=Release", "-DQFUSE_WERROR=ON", *BUILDS[name]]
    with open(parent / f"replay-{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "replay").exists():
            source = Path(__file__).parent
            subprocess.run(["cmake", "-S", source, "-B", folder, *options], check=True)
            subprocess.run(["cmake", "--build", folder, "--parallel", "2"], check=True)
    return folder / "replay"


class Replay:
    """A running replay program. `isas` are those that its dispatch offers."""

    def __init__(self, command):
        self.command = command
        self._start()

    def _start(self):
        self.process = subprocess.Popen(self.command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.isas = {}
        for *fields, kernels, gemm in map(
            json.loads, self.process.stdout.readline().split(b";")[:-1]
        ):
            microkernels = {name: Microkernel(*entry) for name, entry in gemm[1:]}
            self.isas[fields[0]] = Isa(*fields, kernels[1:], microkernels)

    def close(self):
        self.process.communicate()

    def execute(self, isa, steps, slots, threads, task_cycles):
        """Takes what `native_execute` does."""
        index = list(self.isas).index(isa)
        request = [struct.pack("5q", index, len(steps), len(slots), threads, task_cycles)]
        for kernel, arguments, relocations in steps:
            request.append(struct.pack("3q", kernel, len(arguments), len(relocations)))
            request += [*(struct.pack("2i", *pair) for pair in relocations), arguments]
        for slot in slots:
            request += [struct.pack("q", len(slot)), slot.tobytes()]
        self.process.stdin.write(b"".join(request))
        self.process.stdin.flush()
        status = self.process.stdout.read(8)
        if not status:
            code = self.process.wait()
            self._start()
            raise AssertionError(f"The {isa} kernels crashed with status {code}.")
        for slot in slots:
            self.process.stdout.readinto(slot)
        return struct.unpack("q", status)[0]
