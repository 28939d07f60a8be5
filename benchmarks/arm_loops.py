"""The compiled inner loops of the Arm kernels, on llvm-mca's models of Arm cores.

    python -m benchmarks.arm_loops [--compiler gcc|clang]

A core's peak is its model's rate for the loop's products alone. The models know no caches. Needs
Debian's llvm-19 and gcc-aarch64-linux-gnu, and clang-19 for Clang.
"""

import argparse
import functools
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

MCA = "llvm-mca-19"
COMPILERS = {
    "gcc": "aarch64-linux-gnu-gcc -fno-schedule-insns",
    "clang": "clang-19 --target=aarch64-linux-gnu",
}
ARCHITECTURES = {
    "neon": "armv8-a",
    "neondot": "armv8.2-a+dotprod",
    "neoni8mm": "armv8.2-a+dotprod+i8mm",
}
TURNS = 100


class Loop(NamedTuple):
    """`product` matches the instructions that multiply. Each does so many `macs`.

    A function has a loop for each number of rows. That of the most counts, unless for `one_row`.
    """

    isa: str
    function: str
    product: str
    macs: int
    cores: tuple[str, ...]
    one_row: bool = False


_MATRIX = ("neoverse-v2", "neoverse-v1", "neoverse-n2", "cortex-a710")
_DOT = (*_MATRIX, "neoverse-n1", "cortex-a76", "cortex-a55")
LOOPS = {
    "sdot": Loop("neondot", "gemm_u8s8_lanes", "sdot", 16, _DOT),
    "i8mm": Loop("neoni8mm", "gemm_u8s8_matrix", "usmmla", 32, (*_MATRIX, "cortex-a510")),
    "neon": Loop("neon", "gemm_u8s8_lanes", "sm(ul|la)l2?", 8, ("cortex-a72", "cortex-a53")),
    "int16": Loop("neondot", "gemm_s16", "smlal2?", 4, _DOT),
    "float": Loop("neondot", "gemm_f32", "fmla", 4, _DOT),
    "4-bit": Loop("neondot", "multiply_nibbles", "sdot", 16, _DOT, one_row=True),
}


def _output(command: str, text: str = "") -> str:
    done = subprocess.run(command.split(), input=text, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command} ended with {done.returncode}:\n{done.stderr}")
    return done.stdout


@functools.cache
def assembly(compiler: str, isa: str) -> str:
    flags = f"-O3 -fno-strict-aliasing -ffp-contract=off -march={ARCHITECTURES[isa]}"
    source = f'#include "{Path(__file__).with_suffix(".c").resolve()}"'
    return _output(f"{COMPILERS[compiler]} {flags} -S -o - -x c -", source)


def products_in(instructions: list[str], loop: Loop) -> list[str]:
    return [line for line in instructions if re.fullmatch(loop.product, line.split()[0])]


def inner_loop(compiler: str, loop: Loop) -> list[str]:
    """Of the function's loops without further branches, that with the most or fewest products."""
    body = assembly(compiler, loop.isa).split(f"\n{loop.function}:")[1].split(".cfi_endproc")[0]
    instructions: list[str] = []
    labels, found = {}, []
    for line in body.splitlines():
        if label := re.match(r"(\.L\w+):", line):
            labels[label[1]] = len(instructions)
        elif re.match(r"\s+[a-z]", line):
            instructions.append(line.split("//")[0].strip())
            if target := re.search(r"\s(\.L\w+)$", instructions[-1]):
                if target[1] in labels:
                    found.append(instructions[labels[target[1]] :])
                labels.clear()
    by_products = {len(products_in(body, loop)): body for body in found}
    return by_products[(min if loop.one_row else max)(by_products.keys() - {0})]


def _figure(instructions: list[str], core: str, name: str) -> float:
    command = f"{MCA} -mtriple=aarch64 -mcpu={core} -iterations={TURNS} -all-views=0 -summary-view"
    return float(_output(command, "\n".join(instructions)).split(f"{name}:")[1].split()[0])


def rates(instructions: list[str], loop: Loop, core: str) -> tuple[float, float]:
    """The multiply-adds a cycle of the loop, and of the core at its peak."""
    products = products_in(instructions, loop)
    macs = len(products) * loop.macs
    cycles = _figure(instructions, core, "Total Cycles") / TURNS
    return macs / cycles, macs / _figure(products, core, "Block RThroughput")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--compiler", choices=COMPILERS, default="gcc")
    compiler = parser.parse_args().compiler
    print("| Loop | Core | Multiply-adds a cycle | Peak | Share |\n" + "| --- " * 5 + "|")
    for name, loop in LOOPS.items():
        instructions = inner_loop(compiler, loop)
        for core in loop.cores:
            rate, peak = rates(instructions, loop, core)
            print(f"| {name} | {core} | {rate:.1f} | {peak:.0f} | {rate / peak:.0%} |")


if __name__ == "__main__":
    main()
