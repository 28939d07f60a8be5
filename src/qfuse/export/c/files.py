"""The text of each exported file."""

import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from string import Template
from typing import NamedTuple

from qfuse import _native
from qfuse.export.c import syntax
from qfuse.export.c.source import Source
from qfuse.ir import Array, QuantParams
from qfuse.runtime.planning.steps import code

KERNELS = "qfuse_kernels"
_INTEGER_COMMENT = "/* The same again, and it gives the codes of each output that has a SCALE. */"


class EntryPoint(NamedTuple):
    """An entry point, inputs for it, and the outputs that qfuse gives for those."""

    function: str
    inputs: list[Array]
    outputs: list[Array]

    @property
    def prototype(self) -> str:
        dtypes = ([array.dtype.name for array in arrays] for arrays in (self.inputs, self.outputs))
        return syntax.prototype(self.function, *dtypes)


def _render(template: str, name: str, **parts: object) -> str:
    text = (Path(__file__).parent / "templates" / f"{template}.in").read_text("utf-8")
    return Template(text).substitute(
        {"banner": syntax.BANNER} | parts, name=name, NAME=name.upper()
    )


def cmake_library(name: str) -> str:
    return _render("model.cmake", name, banner=syntax.CMAKE_BANNER)


def cmake_lists() -> str:
    return _render("CMakeLists.txt", "", banner=syntax.CMAKE_BANNER)


def header(
    name: str,
    calls: Sequence[EntryPoint],
    input_quants: Sequence[QuantParams | None],
    output_quants: Sequence[QuantParams | None],
    **figures: int,
) -> str:
    def describe(
        stem: str, arrays: list[Array], quants: Sequence[QuantParams | None]
    ) -> Iterator[str]:
        names = syntax.numbered(f"{name}_{stem}".upper(), len(arrays))
        for macro, array, quant in zip(names, arrays, quants, strict=True):
            yield f"#define {macro}_SIZE {array.size} /* {array.dtype.name}{list(array.shape)} */"
            if quant:
                yield f"#define {macro}_SCALE {syntax.real(quant.scale)}"
                yield f"#define {macro}_ZERO_POINT {quant.zero_point}"

    plain, quantized, *integer = calls
    tensors = [
        *describe("input", plain.inputs, input_quants),
        *describe("output", plain.outputs, output_quants),
    ]
    return _render(
        "model.h",
        name,
        tensors="\n".join(tensors),
        run=plain.prototype,
        run_quantized=quantized.prototype,
        run_integer="".join(f"\n{_INTEGER_COMMENT}\n{call.prototype};\n" for call in integer),
        bad_index=code("bad_index"),
        zero_divisor=code("zero_divisor"),
        overflow=code("overflow"),
        nan_input=code("status_count"),
        **figures,
    )


def _headers(source: Source) -> list[str]:
    return [
        "microkernels/isa/portable.h",
        "microkernels/panel.h",
        *(f"operators/{k}.h" for k in sorted(source.kernels)),
    ]


def model(name: str, source: Source) -> str:
    includes = "\n".join(f'#include "{KERNELS}/{path}"' for path in _headers(source))
    return _render("model.c", name, includes=includes, definitions="\n\n".join(source.definitions))


def kernels(source: Source) -> dict[str, str]:
    """The runtime's own sources of the kernels that are used, and of what those include."""
    installed = Path(_native.__file__).parent / "csrc"
    root = installed if installed.is_dir() else Path(__file__).parents[4] / "csrc"
    texts: dict[str, str] = {}

    def add(paths: Iterable[str]) -> None:
        for path in paths:
            if path not in texts:
                texts[path] = (root / path).read_text("utf-8")
                included = re.findall(r'^#include "(.+)"', texts[path], re.MULTILINE)
                add(posixpath.normpath(f"{path}/../{other}") for other in included)

    add(_headers(source))
    return {f"{KERNELS}/{path}": text for path, text in texts.items()}


def self_test(name: str, calls: Sequence[EntryPoint], repeats: int) -> str:
    definitions: list[str] = []
    checks = []

    def stored(array: Array) -> str:
        definitions.append(syntax.table(f"data{len(definitions)}", array))
        return f"data{len(definitions) - 1}"

    places: dict[str, Array] = {}
    for call in calls:
        outputs = [f"output{index}_{a.dtype.name}" for index, a in enumerate(call.outputs)]
        places.update(zip(outputs, call.outputs, strict=True))
        inputs = [f"(const {syntax.TYPES[a.dtype.name]} *){stored(a)}" for a in call.inputs]
        checks.append(f"{name}_reset();")
        checks += [f"{call.function}({', '.join(inputs + outputs)});"] * repeats
        checks.append(f"failures += {name}_status() != {name.upper()}_OK;")
        for output, a in zip(outputs, call.outputs, strict=True):
            floats = int(a.dtype == "float32")
            checks.append(f"failures += differs({output}, {stored(a)}, {a.nbytes}, {floats});")
    for output, array in places.items():
        definitions.append(f"static {syntax.TYPES[array.dtype.name]} {output}[{array.size or 1}];")
    body = "\n".join(f"  {line}" for line in [*checks, f"{name}_reset();"])
    return _render("self_test.c", name, definitions="\n\n".join(definitions), checks=body)
