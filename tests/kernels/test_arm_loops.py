"""The Arm kernels cannot be timed without an Arm CPU, so their loops are held to models of one."""

import shutil

import pytest

from benchmarks import arm_loops

# The least share of the peak, where that is not nine tenths. docs/processors.md says why.
LOWER = {
    ("i8mm", "cortex-a510"): 0.74,
    ("neon", "cortex-a53"): 0.5,
    ("int16", "cortex-a55"): 0.6,
    ("float", "cortex-a55"): 0.4,
}
TILES = {
    "sdot": 6 * 16 * 8,
    "i8mm": 6 * 16 * 8,
    "neon": 4 * 16 * 8,
    "int16": 5 * 16 * 2,
    "float": 5 * 16,
}


@pytest.mark.slow
@pytest.mark.parametrize("compiler", arm_loops.COMPILERS)
@pytest.mark.parametrize("name", TILES)
def test_the_product_loops_reach_their_share_of_the_peak(name, compiler):
    tools = arm_loops.MCA, arm_loops.COMPILERS[compiler].split()[0]
    if not all(map(shutil.which, tools)):
        pytest.skip(f"needs {' and '.join(tools)}")
    loop = arm_loops.LOOPS[name]
    instructions = arm_loops.inner_loop(compiler, loop)
    assert len(arm_loops.products_in(instructions, loop)) * loop.macs == TILES[name]
    used = {line.split()[0] for line in instructions}
    assert not used & {"ld1r", "eor", "str", "stp"}
    assert "dup" not in used or name == "neon"
    for core in loop.cores:
        rate, peak = arm_loops.rates(instructions, loop, core)
        assert LOWER.get((name, core), 0.9) * peak <= rate <= peak, core
