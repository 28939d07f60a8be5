"""Freestanding C99 for one set of shapes, on the runtime's own portable kernels."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path

import numpy as np

from qfuse.errors import QfuseError
from qfuse.export.c import files, memory, syntax
from qfuse.export.c.codes import giving_codes, input_quant, taking_codes
from qfuse.export.c.layout import lay_out
from qfuse.export.c.patches import macs
from qfuse.export.c.program import Program, refuse_unsupported
from qfuse.export.c.source import Source
from qfuse.export.c.state import lay_out_state, refuse_growing_state
from qfuse.format import write_atomically
from qfuse.ir import Array, Graph, QuantParams
from qfuse.ir.sizes import resolve, symbols_in
from qfuse.ops import quant_of
from qfuse.ops.codes import dequantize, quantize
from qfuse.passes import journal
from qfuse.quantization.steps import readers_of
from qfuse.runtime.executor import Executor
from qfuse.runtime.input_ranges import RangeCheck
from qfuse.runtime.stream import Stream, initial_state

__all__ = ["Footprint", "export_c"]

# A header of one of these names would hide the C library's.
_TAKEN = (
    "qf(_.*)?|assert|ctype|errno|features|float|limits|math|signal|string|time"
    "|std(arg|bool|def|int|io|lib)"
)


@dataclass(frozen=True)
class Footprint:
    """What an exported model needs on a 32-bit target, in bytes.

    `flash` is its weights, tables and steps, without the kernels' code. `arena` includes
    `scratch` and any state. `alive` is the largest set of tensors that the arena holds at once.
    `repeated` is the share of multiply-adds that running patch by patch adds.
    """

    flash: int
    arena: int
    scratch: int
    alive: int
    repeated: float = 0.0

    def __str__(self) -> str:
        patches = f"\nPatches add {self.repeated:.1%} to the multiply-adds." * (self.repeated > 0)
        return (
            f"Flash: {self.flash:,} bytes of weights and steps, plus the kernels' code.\n"
            f"RAM: one arena of {self.arena:,} bytes, {self.scratch:,} of them scratch, "
            f"plus your inputs, outputs and stack.{patches}"
        )


def export_c(
    graph: Graph,
    folder: str | os.PathLike[str],
    name: str = "model",
    example: Sequence[Array] | None = None,
    *,
    max_ram: int | None = None,
    integer_outputs: bool = False,
) -> Footprint:
    """Writes C for the example's shapes, or those of calibration, and prints what it needs."""
    _check_name(name)
    _check_max_ram(max_ram)
    refuse_unsupported(graph)
    refuse_growing_state(graph)
    executor = Executor(graph, threads=1, isa="portable")
    inputs = _made_up(executor) if example is None else list(example)
    quants = [input_quant(param) for param in graph.inputs]
    state, outputs = initial_state(graph, inputs), _expected(executor, inputs)
    _check_dtypes([*inputs, *outputs, *state])
    codes = [quantize(x, q) if q else x for x, q in zip(inputs, quants, strict=True)]
    rounded = [dequantize(x, q) if q else x for x, q in zip(codes, quants, strict=True)]
    calls = [
        files.EntryPoint(f"{name}_run", inputs, outputs),
        files.EntryPoint(f"{name}_run_quantized", codes, _expected(executor, rounded)),
    ]
    programs = [
        Program(graph, [*inputs, *state], executor.target),
        Program(taking_codes(graph), [*codes, *state], executor.target),
    ]
    coded = giving_codes(graph) if integer_outputs else graph
    if integer_outputs:
        results = _expected(Executor(coded, threads=1, isa="portable"), rounded)
        calls.append(files.EntryPoint(f"{name}_run_integer", codes, results))
        programs.append(Program(taking_codes(coded), [*codes, *state], executor.target))
    output_quants = [quant_of(output) if integer_outputs else None for output in coded.outputs]
    source, footprint = _source(graph, calls, programs, max_ram)
    figures = {"flash": footprint.flash, "arena": footprint.arena, "scratch": footprint.scratch}
    own = {
        f"{name}.h": files.header(name, calls, quants, output_quants, **figures),
        f"{name}.c": files.model(name, source),
        f"{name}_self_test.c": files.self_test(name, calls, _repeats(graph)),
        f"qfuse_{name}.cmake": files.cmake_library(name),
    }
    _write(Path(folder), own, files.kernels(source))
    print(footprint)
    for param, quant in zip(graph.inputs, quants, strict=True):
        if not quant and any(user.op == "quantize_rows" for user in readers_of(param)):
            print(
                f"The input {param.name!r} stays float, since each of its rows has its own scale. "
                "To pass integers, quantize with Recipe(per_token=False), and check the accuracy."
            )
    return footprint


def _repeats(graph: Graph) -> int:
    """How often the self-test calls each entry point: with state, enough for that to matter."""
    return 3 if graph.state else 1


def _expected(executor: Executor, inputs: Sequence[Array]) -> list[Array]:
    stream = Stream(executor.graph, executor.run)
    return [stream.run(inputs) for _ in range(_repeats(executor.graph))][-1]


def _source(
    graph: Graph, calls: list[files.EntryPoint], programs: list[Program], max_ram: int | None
) -> tuple[Source, Footprint]:
    _, state_bytes = lay_out_state(graph, calls[0].inputs, 0)
    batch = max((len(x) for x in calls[0].inputs if x.ndim == 4), default=1)
    layout = lay_out(programs, state_bytes, max_ram, batch)
    if layout.arena >= 2**31:
        raise QfuseError(
            f"The arena would need {layout.arena:,} bytes. Export for a smaller example."
        )
    state, start = lay_out_state(graph, calls[0].inputs, layout.scratch)
    source = Source(state)
    for call, program, offsets in zip(calls, layout.programs, layout.offsets, strict=True):
        source.add_entry_point(call.function, program, {b: start + n for b, n in offsets.items()})
    before, after = (sum(map(macs, each[0].code)) for each in (programs, layout.programs))
    return source, Footprint(
        flash=source.constant_bytes + source.step_bytes,
        arena=layout.arena,
        scratch=layout.scratch,
        alive=max(memory.peak(program.lifetimes) for program in layout.programs),
        repeated=max(after - before, 0) / max(before, 1),
    )


def _check_max_ram(max_ram: object) -> None:
    if max_ram is not None and (isinstance(max_ram, bool) or not isinstance(max_ram, Integral)):
        raise QfuseError(f"max_ram={max_ram!r} is no whole number. Give bytes, such as 64 * 1024.")


def _check_name(name: str) -> None:
    if not (isinstance(name, str) and re.fullmatch("[A-Za-z][A-Za-z0-9_]{0,39}", name)):
        raise QfuseError(
            f"name={name!r} cannot start a C identifier. "
            "Use up to 40 ASCII letters, digits and underscores, a letter first."
        )
    if re.fullmatch(_TAKEN, name.lower()):
        raise QfuseError(f"name={name!r} is taken by C's or qfuse's own headers. Choose another.")


def _check_dtypes(arrays: Sequence[Array]) -> None:
    if other := {array.dtype.name for array in arrays} - syntax.TYPES.keys():
        raise QfuseError(
            f"Cannot export to C: an input or output is {min(other)}. "
            f"Use one of {', '.join(syntax.TYPES)}."
        )


def _made_up(executor: Executor) -> list[Array]:
    """Inputs of calibration's shapes: floats over their range, and integers that work."""
    params, sizes = executor.graph.inputs, dict(journal.read(executor.graph, "sizes"))
    if not symbols_in(tuple(param.shape for param in params)) <= sizes.keys():
        raise QfuseError("C is written for fixed shapes. Pass one batch as `example`.")
    rng, floats, limits = np.random.default_rng(0), {}, RangeCheck(executor.graph.metadata).limits
    for param in params:
        shape = resolve(param.shape, sizes)
        if param.name in limits:
            floats[param] = limits[param.name].noise(shape, rng)
        else:
            quant = input_quant(param) or QuantParams(1 / 128, 128)
            floats[param] = dequantize(
                np.asarray(rng.integers(0, quant.type.max + 1, shape)), quant
            )
    for integer in (1, 0):
        inputs = [
            x if p.is_float else np.full(x.shape, integer, p.dtype) for p, x in floats.items()
        ]
        try:
            _expected(executor, inputs)
            return inputs
        except QfuseError as error:
            problem = error
    raise QfuseError(f"Made-up inputs did not do ({problem}) Pass one batch as `example`.")


def _is_foreign(path: Path) -> bool:
    banners = (syntax.BANNER.encode(), syntax.CMAKE_BANNER.encode())
    return path.exists() and not path.read_bytes().startswith(banners)


def _write(folder: Path, own: dict[str, str], kernels: dict[str, str]) -> None:
    try:
        for path in (folder / name for name in own):
            if _is_foreign(path):
                raise QfuseError(
                    f"{path} exists, and qfuse did not write it. Choose another folder or name."
                )
        # The folder may be a project's own, which can include the model's .cmake file.
        if not _is_foreign(folder / "CMakeLists.txt"):
            own = own | {"CMakeLists.txt": files.cmake_lists()}
        for name, text in (kernels | own).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(folder / name, text.encode())
    except OSError as error:
        raise QfuseError(
            f"Cannot write into {folder}: {error.strerror}. Choose a writable folder."
        ) from None
