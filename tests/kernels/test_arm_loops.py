"""The Arm kernels cannot be timed without an Arm CPU, so their loops are held to models of one."""

import shutil

import pytest

from benchmarks import arm_loops


@pytest.mark.slow
@pytest.mark.parametrize("compiler", arm_loops.COMPILERS)
@pytest.mark.parametrize("name", ["sdot", "i8mm"])
def test_the_product_loops_reach_nine_tenths_of_the_peak(name, compiler):
    tools = arm_loops.MCA, arm_loops.COMPILERS[compiler].split()[0]
    if not all(map(shutil.which, tools)):
        pytest.skip(f"needs {' and '.join(tools)}")
    loop = arm_loops.LOOPS[name]
    instructions = arm_loops.inner_loop(compiler, loop)
    products = arm_loops.products_in(instructions, loop)
    assert len(products) * loop.macs == 6 * 16 * 8
    others = {line.split()[0] for line in instructions if line not in products}
    assert not others & {"dup", "ld1r", "eor", "str", "stp"}
    for core in loop.cores:
        rate, peak = arm_loops.rates(instructions, loop, core)
        assert 0.9 * peak <= rate <= peak, core
