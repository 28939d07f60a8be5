"""Freestanding C99 for one set of shapes, on the runtime's own portable kernels."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from qfuse.errors import QfuseError
from qfuse.export.c import files, memory, syntax
from qfuse.export.c.codes import input_quant, taking_codes
from qfuse.export.c.program import Program, refuse_unsupported
from qfuse.export.c.source import Source
from qfuse.export.c.state import lay_out_state, refuse_growing_state
from qfuse.format import write_atomically
from qfuse.ir import Array, Graph, QuantParams
from qfuse.ir.sizes import resolve, symbols_in
from qfuse.ops.codes import dequantize, quantize
from qfuse.passes import journal
from qfuse.runtime.executor import Executor
from qfuse.runtime.planning.arena import round_up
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
    """

    flash: int
    arena: int
    scratch: int
    alive: int

    def __str__(self) -> str:
        return (
            f"Flash: {self.flash:,} bytes of weights and steps, plus the kernels' code.\n"
            f"RAM: one arena of {self.arena:,} bytes, {self.scratch:,} of them scratch, "
            "plus your inputs, outputs and stack."
        )


def export_c(
    graph: Graph,
    folder: str | os.PathLike[str],
    name: str = "model",
    example: Sequence[Array] | None = None,
) -> Footprint:
    """Writes C for the example's shapes, or those of calibration, and prints what it needs."""
    _check_name(name)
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
    source, footprint = _lay_out(graph, calls, programs)
    figures = {"flash": footprint.flash, "arena": footprint.arena, "scratch": footprint.scratch}
    own = {
        f"{name}.h": files.header(name, calls, quants, **figures),
        f"{name}.c": files.model(name, source),
        f"{name}_self_test.c": files.self_test(name, calls, _repeats(graph)),
    }
    _write(Path(folder), own, files.kernels(source))
    print(footprint)
    return footprint


def _repeats(graph: Graph) -> int:
    """How often the self-test calls each entry point: with state, enough for that to matter."""
    return 3 if graph.state else 1


def _expected(executor: Executor, inputs: Sequence[Array]) -> list[Array]:
    stream = Stream(executor.graph, executor.run)
    return [stream.run(inputs) for _ in range(_repeats(executor.graph))][-1]


def _lay_out(
    graph: Graph, calls: list[files.EntryPoint], programs: list[Program]
) -> tuple[Source, Footprint]:
    scratch = round_up(max(1, *(program.scratch for program in programs)), memory.ALIGNMENT)
    state, start = lay_out_state(graph, calls[0].inputs, scratch)
    source, arena = Source(state), 0
    for call, program in zip(calls, programs, strict=True):
        offsets, size = memory.pack(program.lifetimes)
        arena = max(arena, start + size)
        source.add_entry_point(call.function, program, {b: start + n for b, n in offsets.items()})
    if arena >= 2**31:
        raise QfuseError(f"The arena would need {arena:,} bytes. Export for a smaller example.")
    alive = max(memory.peak(program.lifetimes) for program in programs)
    return source, Footprint(source.constant_bytes + source.step_bytes, arena, scratch, alive)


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
    rng, floats = np.random.default_rng(0), {}
    for param in params:
        quant = input_quant(param) or QuantParams(1 / 128, 128)
        codes = rng.integers(0, quant.type.max + 1, resolve(param.shape, sizes))
        floats[param] = dequantize(np.asarray(codes), quant)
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


def _write(folder: Path, own: dict[str, str], kernels: dict[str, str]) -> None:
    try:
        for path in (folder / name for name in own):
            if path.exists() and not path.read_bytes().startswith(syntax.BANNER.encode()):
                raise QfuseError(
                    f"{path} exists, and qfuse did not write it. Choose another folder or name."
                )
        for name, text in (kernels | own).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(folder / name, text.encode())
    except OSError as error:
        raise QfuseError(
            f"Cannot write into {folder}: {error.strerror}. Choose a writable folder."
        ) from None
