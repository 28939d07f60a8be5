"""Programs written for release 0.1.0 keep working: its interface may grow, and may lose nothing.

released_interface.json comes from `interface()` on that release. It is never written again.
"""

import dataclasses
import functools
import inspect
import json
import pkgutil
from pathlib import Path

import typer.main

import qfuse
from qfuse import ops
from qfuse.cli.commands import app
from qfuse.ir import Block, Graph, Op, Rule, Value, rewrite

PUBLIC = [
    *(f"qfuse:{name}" for name in qfuse.__all__),
    *(f"qfuse.runtime:{name}" for name in qfuse.runtime.__all__),
    "qfuse.report:Report",
]
REQUIRED = "required"


def parameters(function):
    """Each as its name, how it is passed, and its default."""
    return [
        [p.name, p.kind.name.lower(), default_of(p)]
        for p in inspect.signature(function).parameters.values()
    ]


def default_of(parameter):
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        return None
    return REQUIRED if parameter.default is parameter.empty else repr(parameter.default)


def options(command):
    """As `parameters`, with an entry for each spelling of a flag."""
    entries = []
    for option in command.params:
        default = (
            REQUIRED if option.required else repr(getattr(option.default, "value", option.default))
        )
        if option.param_type_name == "argument":
            entries.append([f"argument {len(entries)}", "positional_only", default])
        else:
            entries += [
                [flag, "keyword_only", default] for flag in option.opts + option.secondary_opts
            ]
    return entries


def members(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("qfuse")]
    names = {name for base in ours for name in vars(base) if not name.startswith("_")}
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    return sorted(names | {field.name for field in fields})


@functools.cache
def interface():
    group = typer.main.get_command(app)
    found = {f"qfuse {name}": options(command) for name, command in group.commands.items()}
    found["qfuse"] = options(group)
    for path in PUBLIC:
        item = pkgutil.resolve_name(path)
        is_exception = inspect.isclass(item) and issubclass(item, Exception)
        found[path] = [] if is_exception else parameters(item)
        for name in members(item) if inspect.isclass(item) else ():
            member = getattr(item, name, None)
            found[f"{path}.{name}"] = parameters(member) if inspect.isroutine(member) else []
    return found


def losses(released, current):
    """The ways in which a call that was valid is no longer, or means something else."""
    now = {name: (index, kind, default) for index, (name, kind, default) in enumerate(current)}
    for index, (name, kind, default) in enumerate(released):
        place, new_kind, new_default = now.pop(name, (None, None, None))
        if place is None:
            yield f"{name} is gone"
        elif new_kind != kind or (kind.startswith("positional") and place != index):
            yield f"{name} is passed in another way"
        elif default not in (REQUIRED, new_default):
            yield f"the default of {name} was {default}, and is {new_default}"
    yield from (f"{name} is new and required" for name, it in now.items() if it[2] == REQUIRED)


def test_every_released_call_and_flag_is_still_valid():
    released = json.loads(Path(__file__).with_name("released_interface.json").read_text())
    assert released.keys() - interface().keys() == set()
    lost = {path: list(losses(entries, interface()[path])) for path, entries in released.items()}
    assert {path: problems for path, problems in lost.items() if problems} == {}


def test_the_released_names_of_quantization_keep_their_paths():
    for module in ("qfuse.ir", "qfuse.ir.graph"):
        assert pkgutil.resolve_name(f"{module}:Quant")(0.5, 3).zero_point == 3
        assert pkgutil.resolve_name(f"{module}:ChannelQuant") is qfuse.ir.ChannelQuantParams


def test_the_released_example_of_a_fusion_rule_still_runs():
    pattern = Op("mul", "x", Op("sigmoid", "x"))
    silu = Rule("silu", pattern, lambda m: ops.build("silu", m["x"]).output)
    x = Value("float32", (4,))
    gate = ops.build("sigmoid", x)
    product = ops.build("mul", gate.output, x)
    graph = Graph.of(Block([x], [gate, product], [product.output]))
    rewrite(graph.body, [silu])
    ops.verify(graph)
    assert [node.op for node in graph.walk()] == ["silu"]
