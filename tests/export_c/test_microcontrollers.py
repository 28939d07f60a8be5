"""The kernels for fixed shapes, `max_ram`, integer outputs and the CMake library."""

import re
import shutil

import numpy as np
import pytest
import torch
from support import specimens
from support.toolchains import FPU, STRICT, Library, call, needs_cortex_m, self_test_on_cortex_m
from torch import nn

import qfuse
from qfuse import ops
from qfuse.export.c import export_c
from qfuse.ir import ChannelQuantParams, Graph, QuantParams, constant

SANITIZED = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


def draw_conv(s, x, depthwise=False, **attrs):
    """Any window, with padding that may be uneven or wider than the kernel."""
    rng, inputs = s.rng, x.shape[1]
    kernel, stride, dilation = (tuple(map(int, rng.integers(1, n, 2))) for n in (5, 3, 3))
    dilation = (dilation[0], 1) if depthwise else dilation
    reach = [(k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True)]
    padding = tuple((int(rng.integers(r + 1)), r // 2 + r % 2) for r in reach)
    groups = inputs if depthwise else int(rng.choice([g for g in (1, 1, 2, 3) if inputs % g == 0]))
    outputs = inputs if depthwise else groups * int(rng.integers(2, 10))
    weight, bias = s.weight(outputs, inputs // groups, *kernel), s.floats(outputs)
    window = {"stride": stride, "dilation": dilation, "padding": padding, "groups": groups}
    return s("conv", x, weight, bias, **({"quant": s.q()} | window | attrs))


def odd_layers(seed):
    """Ragged panels, tiles and words, under every kind of epilogue."""
    s = specimens.Sketch(np.random.default_rng(seed), codes=True)
    x = s.activation(1 + seed % 2, int(s.rng.integers(2, 10)), 9, 11)
    y = s.conv(x, x.shape[1], 3, groups=x.shape[1], residual=x, clamp=(-0.5, 1.5))
    y = s.conv(y, x.shape[1], 1, residual=x, clamp=specimens.RELU)
    narrow = QuantParams(0.004, int(s.rng.choice([0, 255])))  # It saturates at both ends.
    return Graph.of(
        s.block(
            [
                draw_conv(s, y, quant=narrow),
                draw_conv(s, y, depthwise=True),
                draw_conv(s, x, quant=None, clamp=specimens.RELU),
                draw_conv(s, x, activation="hardswish"),
            ]
        )
    )


def assert_runs_as(graph, folder, *flags):
    library, inputs = Library(folder, *flags), specimens.example(graph, 1)
    assert library.c.model_self_test() == 0
    expected = ops.Interpreter(graph).run(inputs)
    np.testing.assert_equal(library.run("model_run", inputs, expected), expected)


def assert_stays_in_bounds(folder):
    sources = ["-DMODEL_SELF_TEST_MAIN", *folder.glob("*.c")]
    call("cc", *STRICT, *SANITIZED, *sources, "-o", folder / "test")
    call("env", "ASAN_OPTIONS=detect_leaks=0", folder / "test")


@pytest.mark.parametrize("seed", range(6))
def test_odd_layers_give_the_reference_s_bits(seed, tmp_path):
    graph = odd_layers(seed)
    export_c(graph, tmp_path, example=specimens.example(graph))
    source = (tmp_path / "model.c").read_text()
    assert set(re.findall(r"qf_run_\w*(?:gemm|depthwise)", source)) == {
        "qf_run_fixed_gemm",
        "qf_run_fixed_depthwise",
    }
    assert_runs_as(graph, tmp_path)


@pytest.mark.slow
@needs_cortex_m
@pytest.mark.parametrize(
    ("seed", "core", "flags"),
    [
        (0, "m4", f"-O2 {FPU}"),
        (1, "m4", f"-O0 {FPU}"),
        (2, "m7", "-Os -mfloat-abi=soft"),
        (3, "m55", "-O2 -mfloat-abi=hard"),
        (4, "m55", "-Os -mfloat-abi=hard"),
    ],
)
def test_odd_layers_on_a_cortex_m(seed, core, flags, tmp_path):
    graph = odd_layers(seed)
    export_c(graph, tmp_path, example=specimens.example(graph))
    self_test_on_cortex_m(tmp_path, core, *flags.split())
    if core == "m55":
        code = call("arm-none-eabi-objdump", "-marmv8.1-m.main", "-d", tmp_path / "firmware.elf")
        assert re.search(r"vmlava?\.s8", code)


def depthwise_stack(seed, images=1):
    """Depthwise layers, each on the one before, whose maps are too tall for one band."""
    s = specimens.Sketch(np.random.default_rng(seed), codes=True)
    x = s.conv(s.activation(images, 1, 70, 37), 10, 1)
    x = s.conv(x, 10, 3, groups=10)
    tall = {"dilation": (2, 1), "padding": ((2, 2), (1, 1)), "stride": (1, 1), "groups": 10}
    x = s("conv", x, s.weight(10, 1, 3, 3), s.floats(10), quant=s.q(), **tall)
    x = draw_conv(s, draw_conv(s, s.conv(x, 10, 5, 2, groups=10), True), True)
    return Graph.of(s.block([s.conv(x, 2, 1)]))


@pytest.mark.parametrize(("seed", "images"), [(0, 1), (1, 2), (2, 1)])
def test_depthwise_layers_write_over_their_inputs(seed, images, tmp_path):
    graph = depthwise_stack(seed, images)
    footprint = export_c(graph, tmp_path, example=specimens.example(graph))
    assert footprint.arena - footprint.scratch < 1.2 * images * 10 * 70 * 37
    assert_runs_as(graph, tmp_path)


@pytest.mark.slow
@needs_cortex_m
def test_depthwise_in_place_on_helium(tmp_path):
    graph = depthwise_stack(1, images=2)
    export_c(graph, tmp_path, example=specimens.example(graph))
    self_test_on_cortex_m(tmp_path, "m55", "-O2", "-mfloat-abi=hard")


@pytest.mark.slow
@needs_cortex_m
def test_helium_does_not_lose_subnormal_results(tmp_path):
    s = specimens.Sketch(np.random.default_rng(0), codes=True)
    codes = s.rng.integers(-127, 128, (8, 16)).astype(np.int8)
    weight = constant(codes, ChannelQuantParams(np.full(8, 1e-39, np.float32)))
    graph = Graph.of(
        s.block([s("linear", s.activation(4, 16), weight, quant=QuantParams(2e-38, 128))])
    )
    example = specimens.example(graph)
    assert len(np.unique(ops.Interpreter(graph).run(example)[0])) > 8
    export_c(graph, tmp_path, example=example)
    self_test_on_cortex_m(tmp_path, "m55", "-O2", "-mfloat-abi=hard")


def wide_start(kind):
    """Its early maps are far larger than its input, and one residual stays within them."""
    s = specimens.Sketch(np.random.default_rng(0), codes=kind != "float", bits=(kind,))
    x = s.conv(s.activation(1, 2, 45, 14), 24, 3)
    x = s.conv(s.conv(x, 24, 3, groups=24, dilation=2), 24, 1, residual=x)
    x = s.conv(s.conv(x, 24, 3, 2, groups=24), 3, 1)
    return Graph.of(s.block([s.conv(x, 5, 3)]))


def least_ram(graph, folder, max_ram=0):
    with pytest.raises(qfuse.QfuseError, match="least that works") as error:
        export_c(graph, folder, example=specimens.example(graph), max_ram=max_ram)
    return int(re.search(r"works is max_ram=(\d+)", str(error.value))[1])


@pytest.mark.parametrize("kind", [8, 16, "float"])
def test_patches_halve_the_arena_and_keep_the_bits(kind, tmp_path, capsys):
    graph = wide_start(kind)
    example = specimens.example(graph)
    whole = export_c(graph, tmp_path, example=example)
    assert export_c(graph, tmp_path, example=example, max_ram=whole.arena) == whole
    assert "Patches" not in capsys.readouterr().out
    halved = export_c(graph, tmp_path, example=example, max_ram=whole.arena // 2)
    assert halved.arena <= whole.arena // 2
    assert 0 < halved.repeated < 0.5
    assert f"Patches add {halved.repeated:.1%}" in capsys.readouterr().out
    assert f"ARENA_BYTES {halved.arena}\n" in (tmp_path / "model.h").read_text()
    assert Library(tmp_path).c.model_self_test() == 0


@pytest.mark.parametrize("name", ["wide_start", "residual_int8", "loop_int8"])
def test_the_least_ram_that_is_named_works_and_a_byte_less_does_not(name, tmp_path):
    graph = wide_start(8) if name == "wide_start" else specimens.build(name)
    least = least_ram(graph, tmp_path)
    assert least_ram(graph, tmp_path, least - 1) == least
    assert not list(tmp_path.iterdir())
    assert export_c(graph, tmp_path, example=specimens.example(graph), max_ram=least).arena == least
    assert Library(tmp_path).c.model_self_test() == 0


@pytest.mark.slow
def test_no_access_strays_in_odd_layers_or_in_patches(tmp_path):
    graph = odd_layers(7)
    export_c(graph, tmp_path / "odd", example=specimens.example(graph))
    assert_stays_in_bounds(tmp_path / "odd")
    graph = wide_start(8)
    least = least_ram(graph, tmp_path)
    export_c(graph, tmp_path / "patched", example=specimens.example(graph), max_ram=least)
    assert_stays_in_bounds(tmp_path / "patched")


@pytest.mark.parametrize("max_ram", ["64K", 1e5, True])
def test_max_ram_must_be_a_number_of_bytes(max_ram, tmp_path):
    with pytest.raises(qfuse.QfuseError, match="no whole number"):
        export_c(wide_start(8), tmp_path, max_ram=max_ram)


def quants_in_header(folder):
    macros = dict(re.findall(r"MODEL_(\w+) ([^\sf]+)", (folder / "model.h").read_text()))
    return [
        (np.float32(macros[f"{side}_SCALE"]), np.float32(macros[f"{side}_ZERO_POINT"]))
        for side in ("INPUT", "OUTPUT")
    ]


def test_integer_outputs_are_the_float_ones_within_half_a_step(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(2, 8, 3), nn.ReLU(), nn.Conv1d(8, 4, 3)).eval()
    recipe = qfuse.Recipe(activation_bits=8)
    q = qfuse.quantize(model, [torch.randn(1, 2, 20) for _ in range(4)], recipe=recipe)
    q.save(tmp_path / "model.qf")
    qfuse.load(tmp_path / "model.qf").export_c(tmp_path, integer_outputs=True, max_ram=4096)
    (input_scale, input_zero), (scale, zero) = quants_in_header(tmp_path)
    # These spread wider than calibration's did, and so do the outputs.
    codes = np.random.default_rng(0).integers(0, 256, (1, 2, 20), np.uint8)
    expected = q(torch.from_numpy((codes - input_zero) * input_scale)).numpy()
    library = Library(tmp_path)
    (given,) = library.run("model_run_integer", [codes], [expected.astype(np.uint16)])
    assert np.abs((given - zero) * scale - expected).max() <= 0.51 * scale
    assert scale < np.ptp(expected) / 10_000
    assert library.c.model_self_test() == 0


def test_a_model_that_ends_in_codes_gives_those(tmp_path):
    graph = wide_start(8)
    example = specimens.example(graph)
    export_c(graph, tmp_path, example=example, integer_outputs=True)
    (input_scale, input_zero), (scale, zero) = quants_in_header(tmp_path)
    codes = np.random.default_rng(0).integers(0, 256, example[0].shape, np.uint8)
    (expected,) = ops.Interpreter(graph).run([(codes - input_zero) * input_scale])
    like = np.empty(expected.shape, np.uint8)
    (given,) = Library(tmp_path).run("model_run_integer", [codes], [like])
    np.testing.assert_array_equal((given - zero) * scale, expected)


def test_integer_outputs_need_a_range(tmp_path):
    graph = wide_start("float")
    with pytest.raises(qfuse.QfuseError, match="Output 0 has no calibrated range"):
        export_c(graph, tmp_path, example=specimens.example(graph), integer_outputs=True)


def test_a_project_s_own_cmakelists_is_left_alone(tmp_path):
    (tmp_path / "CMakeLists.txt").write_text("project(mine)")
    graph = wide_start(8)
    export_c(graph, tmp_path, example=specimens.example(graph))
    assert (tmp_path / "CMakeLists.txt").read_text() == "project(mine)"
    assert (tmp_path / "qfuse_model.cmake").exists()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("cmake"), reason="needs cmake")
def test_a_cmake_project_links_two_models_of_one_folder(tmp_path):
    tmp_path /= "firmware [v2]"
    for name in ("loop_int8", "branch_int8"):
        graph = specimens.build(name)
        export_c(graph, tmp_path / "models", name, specimens.example(graph))
    (tmp_path / "main.c").write_text(
        '#include "loop_int8.h"\n#include "branch_int8.h"\n'
        "int main(void) { return loop_int8_self_test() + branch_int8_self_test(); }\n"
    )
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.13)\nproject(firmware C)\n"
        "add_compile_options(-ffast-math)\nadd_subdirectory(models)\nadd_executable(main main.c)\n"
        "target_link_libraries(main qfuse::loop_int8_self_test qfuse::branch_int8_self_test)\n"
    )
    call("cmake", "-S", tmp_path, "-B", tmp_path / "build")
    call("cmake", "--build", tmp_path / "build")
    call(tmp_path / "build" / "main")
