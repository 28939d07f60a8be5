"""Writes `<name>.c`: the constants, the steps as constant structs, and the entry points."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from qfuse import _native
from qfuse.errors import QfuseError
from qfuse.export.c import syntax
from qfuse.export.c.fixed import shape_of
from qfuse.export.c.program import Instruction, Jump, Program, unsupported
from qfuse.export.c.state import StateSlot
from qfuse.export.c.steps import PreparedStep
from qfuse.ir import Array
from qfuse.runtime.planning.views import ITEM_SIZES, Buffer, View

_JUMPS = {
    "if": "if (!status && {}) {{",
    "else": "}} else {{",
    "loop": "for (;;) {{",
    "until": "if (status || !{}) break;",
    "end": "}}",
}


def _struct_bytes(name: str) -> int:
    """On a 32-bit target every field takes four bytes."""
    fields = _native.STRUCTS[name][1]
    return sum(
        _struct_bytes(kind) if kind in _native.STRUCTS else 4 * n for _, kind, _, n in fields
    )


def _split(views: list[View], slots: int) -> tuple[list[View], list[View]]:
    """The caller's tensors, and the state's."""
    return views[: len(views) - slots], views[len(views) - slots :]


class Source:
    """Entry points share equal constants and equal steps."""

    def __init__(self, state: Sequence[StateSlot] = ()) -> None:
        self._state = state
        self.definitions: list[str] = []
        self.kernels: set[str] = set()
        self.constant_bytes = self.step_bytes = 0
        self._constants: dict[tuple[int, bytes], str] = {}
        self._steps: dict[tuple[str, str], str] = {}
        self._layers: dict[tuple[str, str], str] = {}
        # Of the entry point being written.
        self._offsets: dict[Buffer, int] = {}
        self._pointers: dict[Buffer, str] = {}

    def add_entry_point(self, name: str, program: Program, offsets: Mapping[Buffer, int]) -> None:
        inputs, old = _split(program.inputs, len(self._state))
        outputs, new = _split(program.outputs, len(self._state))
        self._offsets, self._pointers = dict(offsets), {}
        for slot, before, after in zip(self._state, old, new, strict=True):
            if before.shape != after.shape:
                raise QfuseError(
                    "Cannot export to C: the state changes its size with such an input. Pass an "
                    "`example` of the size that the calls of a stream have."
                )
            self._offsets |= {before.buffer: slot.offset, after.buffer: slot.next_offset}
        for stem, views in (("input", inputs), ("output", outputs)):
            names = syntax.numbered(stem, len(views))
            self._pointers.update(zip((view.buffer for view in views), names, strict=True))
        lines, depth = [], 1
        for line in self._body(program.code, inputs, outputs):
            depth -= line.startswith("}")
            lines.append("  " * depth + line)
            depth += line.endswith("{")
        dtypes = ([view.dtype for view in views] for views in (inputs, outputs))
        self.definitions.append("\n".join([syntax.prototype(name, *dtypes) + " {", *lines, "}"]))

    def _body(
        self, code: list[Instruction], inputs: list[View], outputs: list[View]
    ) -> Iterator[str]:
        yield "status = QF_OK;"
        for view in inputs:
            pointer, floats = self._pointers[view.buffer], view.dtype == "float32"
            yield f"refuse_nan({pointer}, {view.elements});" if floats else f"(void){pointer};"
        for slot in self._state:
            place, size = f"AT(arena,{slot.offset})", slot.initial.nbytes
            if any(slot.initial.tobytes()):
                yield f"if (!started) copy_bytes({place}, {self._constant(slot.initial)}, {size});"
            else:
                yield f"if (!started) fill_bytes({place}, 0, {size});"
        yield "started = 1;"
        for instruction in code:
            yield (
                self._jump(instruction)
                if isinstance(instruction, Jump)
                else self._call(instruction)
            )
        for slot in self._state:
            places = f"AT(arena,{slot.offset}), AT(arena,{slot.next_offset})"
            yield f"if (!status) copy_bytes({places}, {slot.initial.nbytes});"
        for view in outputs:
            yield f"if (status) fill_bytes({self._pointers[view.buffer]}, 255, {view.buffer.size});"

    def _jump(self, jump: Jump) -> str:
        view = jump.condition
        test = view and f"holds({self._address(view)}, QF_{view.dtype.upper()})"
        return _JUMPS[jump.kind].format(test)

    def _call(self, step: PreparedStep) -> str:
        patches: list[str] = []
        key = step.kernel, self._initializer(step, step.kernel, step.fields, "step", patches)
        if key not in self._steps:
            self._steps[key] = f"step{len(self._steps)}"
            definition = f"static const qf_{step.kernel} {self._steps[key]} = {key[1]};"
            self.definitions.append(syntax.wrapped(definition))
            self.step_bytes += _struct_bytes(step.kernel)
        arguments = "step" if patches else self._steps[key]
        call = f"run({self._function(step)}, &{arguments}, {step.tasks}, {step.rounds});"
        if patches:
            return " ".join(
                [f"{{ qf_{step.kernel} step = {self._steps[key]};", *patches, call, "}"]
            )
        return call

    def _function(self, step: PreparedStep) -> str:
        """The name of a step's kernel. A fixed one gets a function for each shape."""
        kernel = f"fixed_{step.kernel}" if step.fixed else step.kernel
        self.kernels.add(kernel)
        if not step.fixed:
            return f"qf_run_{kernel}"
        key = kernel, self._initializer(step, step.kernel, shape_of(step.fields), "", [])
        if key not in self._layers:
            name = self._layers[key] = f"layer{len(self._layers)}"
            shape = syntax.wrapped(f"static const qf_{step.kernel} {name}_shape = {key[1]};")
            self.definitions.append(
                f"{shape}\nstatic int {name}(const void *step, qf_task task) {{\n"
                f"  return qf_run_{kernel}(&{name}_shape, step, task.scratch);\n}}"
            )
        return self._layers[key]

    def _initializer(
        self, step: PreparedStep, struct: str, fields: Any, path: str, patches: list[str]
    ) -> str:
        """Only the call knows where its arguments are, so `patches` sets those fields then."""
        parts = []
        for name, kind, _, _ in _native.STRUCTS[struct][1]:
            value, text = fields[name], ""
            if _is_zero(value):
                continue
            if isinstance(value, View) and value.buffer in self._pointers:
                patches.append(f"{path}.{name} = {self._address(value)};")
            elif isinstance(value, View):
                text = self._address(value)
            elif isinstance(value, dict):
                text = self._initializer(step, kind, value, f"{path}.{name}", patches)
            elif kind == "float":
                text = syntax.real(value)
            elif isinstance(value, list):
                text = (
                    "{"
                    + ", ".join(_integer(step, item) for item in np.trim_zeros(value, "b"))
                    + "}"
                )
            else:
                text = _integer(step, value)
            if text not in ("", "{}"):
                parts.append(f".{name}={text}")
        return "{" + ", ".join(parts) + "}"

    def _address(self, view: View) -> str:
        buffer, offset = view.buffer, view.offset * ITEM_SIZES[view.dtype]
        if buffer.data is not None:
            base = self._constant(buffer.data)
        elif buffer in self._pointers:
            base = self._pointers[buffer]
        else:
            base, offset = "arena", self._offsets[buffer] + offset
        return f"AT({base},{offset})"

    def _constant(self, array: Array) -> str:
        key = max(array.itemsize, 4), array.tobytes()
        if key not in self._constants:
            self._constants[key] = f"constant{len(self._constants)}"
            self.definitions.append(syntax.table(self._constants[key], array))
            self.constant_bytes += syntax.words(array).nbytes
        return self._constants[key]


def _is_zero(value: Any) -> bool:
    """What an initializer may leave out."""
    return not any(value) if isinstance(value, list) else value == 0 and repr(value) != "-0.0"


def _integer(step: PreparedStep, number: int) -> str:
    if abs(number) >= 2**31:
        raise unsupported(step.node, f"{number} does not fit 32 bits", "Use smaller sizes.")
    return str(int(number))
