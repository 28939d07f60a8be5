"""What a user of `export_c` meets: the files, the figures and the errors."""

import itertools
import random
import re
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from support import specimens
from support.toolchains import BOARD, STRICT, Library, call, needs_cortex_m
from torch import nn

import qfuse
from qfuse.cli import feeding
from qfuse.export.c import export_c, memory
from qfuse.ir import Graph, Node, Value, symbol
from qfuse.runtime.planning.views import Buffer

HOSTILE = '*/\n#error injected "'


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        stem = [nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()]
        self.parts = nn.ModuleDict({HOSTILE: nn.Sequential(*stem)})
        self.first, self.second = nn.Conv2d(16, 16, 3, padding=1), nn.Conv2d(16, 16, 3, padding=1)
        self.head = nn.Conv2d(16, 5, 1, stride=4)

    def forward(self, x):
        x = self.parts[HOSTILE](x)
        return self.head((self.second(self.first(x).relu()) + x).relu())


@pytest.fixture(scope="module")
def q():
    torch.manual_seed(0)
    return qfuse.quantize(Net().eval(), [torch.randn(1, 3, 12, 12) for _ in range(4)])


def test_a_saved_model_becomes_c_for_the_example_s_shapes(q, tmp_path, capsys):
    q.save(tmp_path / "model.qf")
    folder, x = tmp_path / "new" / "folder", torch.randn(2, 3, 16, 10)
    footprint = qfuse.load(tmp_path / "model.qf").export_c(folder, name="tiny", example=x * 0)
    header = (folder / "tiny.h").read_text()
    assert "void tiny_run(const float *input, float *output);" in header
    assert "void tiny_run_quantized(const uint8_t *input, float *output);" in header
    assert f"#define TINY_ARENA_BYTES {footprint.arena}\n" in header
    assert re.search(
        f"Flash: {footprint.flash:,}.*\nRAM.*{footprint.arena:,}", capsys.readouterr().out
    )
    assert not any("injected" in path.read_text() for path in folder.rglob("*.[ch]"))
    expected = q(x).numpy()
    np.testing.assert_array_equal(
        Library(folder).run("tiny_run", [x.numpy()], [expected])[0], expected
    )
    # At the residual add, three maps of 16 channels are alive.
    assert footprint.arena - footprint.scratch == 3 * 2 * 16 * 16 * 10


def test_without_an_example_the_shapes_are_those_of_calibration(q, tmp_path):
    q.export_c(tmp_path)
    assert "MODEL_INPUT_SIZE 432 " in (tmp_path / "model.h").read_text()


def export(name, folder, called="model"):
    graph = specimens.build(name)
    return export_c(graph, folder, called, specimens.example(graph))


def test_the_kernels_are_the_runtime_s_own_and_only_those_in_use(tmp_path):
    export("loop_int8", tmp_path)
    shipped = {p.relative_to(tmp_path / "qfuse_kernels"): p for p in tmp_path.glob("*/*/*.h")}
    assert Path("operators/fixed_gemm.h") in shipped
    assert Path("operators/attention.h") not in shipped
    for name, path in shipped.items():
        assert path.read_text() == (BOARD.parents[1] / "csrc" / name).read_text()


def test_two_models_link_into_one_program(tmp_path):
    export("loop_int8", tmp_path, "first")
    export("branch_int8", tmp_path, "second")
    (tmp_path / "main.c").write_text(
        '#include "first.h"\n#include "second.h"\n'
        "int main(void) { return first_self_test() + second_self_test(); }\n"
    )
    call("cc", *STRICT, *tmp_path.glob("*.c"), "-o", tmp_path / "both")
    call(tmp_path / "both")


def test_the_stated_sizes_are_those_of_the_object_file(tmp_path):
    footprint = export("residual_int8", tmp_path)
    call("cc", "-c", tmp_path / "model.c", "-o", tmp_path / "model.o")
    lines = [line.split() for line in call("nm", "-S", tmp_path / "model.o").splitlines()]
    sizes = {line[3]: int(line[1], 16) for line in lines if len(line) == 4}
    assert sizes["arena"] == footprint.arena
    constants, steps = (
        sum(n for s, n in sizes.items() if re.fullmatch(rf"{k}\d+", s))
        for k in ("constant", "step")
    )
    # On this machine a step's fields are up to twice as wide.
    assert constants + steps // 2 <= footprint.flash <= constants + steps * 0.6


def test_bad_input_at_run_time_sets_the_status_and_spoils_the_outputs(tmp_path):
    export("encoder_int8", tmp_path)
    library, graph = Library(tmp_path), specimens.build("encoder_int8")
    statuses = dict(re.findall(r"#define MODEL_(\w+) (\d+)", (tmp_path / "model.h").read_text()))
    ids, mask = specimens.example(graph)
    like = qfuse.runtime.Model(graph)(ids, mask)
    for status, inputs in [
        ("BAD_INDEX", [ids + 8, mask]),
        ("BAD_INDEX", [ids - 2**32, mask]),
        ("NAN_INPUT", [ids, mask * np.nan]),
        ("OK", [ids, mask]),
    ]:
        outputs = library.run("model_run", inputs, like)
        assert library.c.model_status() == int(statuses[status])
        assert all(np.isnan(output).all() == (status != "OK") for output in outputs)


@pytest.mark.parametrize("name", sorted(specimens.SPECIMENS.keys() - {"data_sized_float"}))
def test_the_arena_is_close_to_what_is_alive_at_once(name, tmp_path):
    footprint = export(name, tmp_path)
    assert footprint.alive <= footprint.arena - footprint.scratch <= 1.1 * footprint.alive


def test_packing_random_networks_is_tight_and_never_overlaps():
    for rng in map(random.Random, range(100)):
        lives = {
            Buffer(8 * rng.randint(1, 100)): range(step, step + rng.choice([2, 2, 2, 3, 4, 7]))
            for step in range(rng.randint(2, 40))
        }
        offsets, size = memory.pack(lives, {})
        alive = max(sum(b.size for b in lives if step in lives[b]) for step in range(50))
        assert max(offsets[b] + b.size for b in lives) == size <= 1.1 * alive
        for a, b in itertools.combinations(sorted(lives, key=offsets.get), 2):
            assert offsets[a] + a.size <= offsets[b] or not {*lives[a]} & {*lives[b]}


@pytest.mark.parametrize("name", ["", "1st", "my-model", "a\n", "../up", "é", "qf", "stdint", None])
def test_a_name_that_c_cannot_take_is_refused(name, tmp_path):
    with pytest.raises(qfuse.QfuseError, match="name="):
        export("loop_int8", tmp_path, name)
    assert not list(tmp_path.iterdir())


def test_only_files_that_qfuse_wrote_are_overwritten(tmp_path):
    export("loop_int8", tmp_path)
    export("branch_int8", tmp_path)
    (tmp_path / "mine.c").write_text("int x;")
    with pytest.raises(qfuse.QfuseError, match=r"mine\.c exists"):
        export("loop_int8", tmp_path, "mine")
    assert [path.read_text() for path in tmp_path.glob("mine*")] == ["int x;"]
    with pytest.raises(qfuse.QfuseError, match="Cannot write into"):
        export("loop_int8", tmp_path / "mine.c")


class Digamma(nn.Module):
    def forward(self, x):
        return (x.abs() + 1).digamma()


def test_what_needs_pytorch_or_a_size_from_data_is_named(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), Digamma()).eval()
    with pytest.raises(qfuse.QfuseError, match=r"runs aten\.digamma"):
        qfuse.quantize(model, torch.randn(3, 2, 4)).export_c(tmp_path)
    with pytest.raises(qfuse.QfuseError, match="size from a tensor"):
        export("data_sized_float", tmp_path)
    assert not list(tmp_path.iterdir())


def test_branches_of_different_shapes_are_named(tmp_path):
    s = specimens.Sketch(None, codes=False)
    test, x = s.input(dtype="bool"), s.input(4)
    ways = [lambda b, x, n=n: [b("slice", x, axis=0, start=0, length=n)] for n in (2, 3)]
    blocks, output = (
        [specimens.nested(s, [x], way) for way in ways],
        Value("float32", (symbol("u"),)),
    )
    graph = Graph.of(s.block([s.add(Node("if", [test, x], [output], {}, blocks))]))
    with pytest.raises(qfuse.QfuseError, match=r"\[2\] or \[3\]"):
        export_c(graph, tmp_path)


@pytest.mark.slow
@needs_cortex_m
def test_the_keyword_spotter_hears_the_same_on_the_board(tmp_path):
    said = call(sys.executable, BOARD / "run.py", tmp_path)
    assert "The self-test passed" in said
    assert re.search("Heard: (.*)", said)[1] == re.search("qfuse hears: (.*)", said)[1]
    assert float(re.search(r"Accuracy in int8: (.*)%", said)[1]) > 90


@pytest.mark.parametrize("per_token", [False, True])
def test_the_made_up_example_is_in_range_and_a_float_input_is_explained(
    per_token, tmp_path, capsys
):
    torch.manual_seed(0)
    # A narrow channel has limits of its own. Without a scale for each row, it would get its own.
    readings = torch.rand(256, 8) * torch.tensor([50.0] * 7 + [0.1 if per_token else 50])
    recipe = qfuse.Recipe(per_token=per_token, activation_bits=8)
    q = qfuse.quantize(torch.nn.Linear(8, 4).eval(), readings.split(32), recipe=recipe)
    q.save(tmp_path / "model.qf")
    with warnings.catch_warnings():
        warnings.simplefilter("error", qfuse.QfuseWarning)
        q.export_c(tmp_path / "c")
        loaded = qfuse.runtime.load(tmp_path / "model.qf")
        loaded(**feeding.made_up(loaded, ["64x8"]))
    assert ("stays float" in capsys.readouterr().out) == per_token
    assert ("MODEL_INPUT_SCALE" in (tmp_path / "c" / "model.h").read_text()) != per_token


def test_a_made_up_mask_hides_nothing(tmp_path):
    class Masked(torch.nn.Linear):
        def forward(self, x, mask):
            return (super().forward(x) + mask).softmax(-1)

    torch.manual_seed(0)
    mask = torch.zeros(64, 4).masked_fill(torch.eye(4).repeat(16, 1) > 0, -torch.inf)
    q = qfuse.quantize(Masked(8, 4).eval(), [{"x": torch.randn(64, 8), "mask": mask}])
    q.save(tmp_path / "model.qf")
    inputs = feeding.made_up(qfuse.runtime.load(tmp_path / "model.qf"), ["64x8", "64x4"])
    assert inputs["x"].any()
    assert not inputs["mask"].any()
