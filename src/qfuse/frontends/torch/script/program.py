"""Reads TorchScript's graphs into plain data. All use of its private interface is here."""

from __future__ import annotations

import collections
import contextlib
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from qfuse.errors import QfuseError
from qfuse.torch_internals import (
    Script,
    children_of,
    hooks_of,
    inline_calls,
    outside_tracing,
    parse_schema,
    schema,
)

METHOD_CALL = "qfuse::method"


@dataclass(frozen=True)
class Variable:
    """`type` is TorchScript's spelling: "Tensor", "int", "List[int]"..."""

    id: int
    type: str


@dataclass(frozen=True)
class Statement:
    """`op` is the ATen operator if there is one; `attrs` has whatever else the kind needs."""

    kind: str
    inputs: tuple[Variable, ...]
    outputs: tuple[Variable, ...]
    attrs: dict[str, Any]
    bodies: tuple[Body, ...]
    op: Any


@dataclass(frozen=True)
class Body:
    params: tuple[Variable, ...]
    statements: tuple[Statement, ...]
    results: tuple[Variable, ...]

    def walk(self) -> Iterator[Statement]:
        for statement in self.statements:
            yield statement
            for body in statement.bodies:
                yield from body.walk()

    def reads(self) -> set[int]:
        """The ids of all the variables that it reads, however deep."""
        nested = [body.results for statement in self.walk() for body in statement.bodies]
        groups = [self.results, *nested, *(statement.inputs for statement in self.walk())]
        return {variable.id for group in groups for variable in group}


class Submodule:
    """A scripted module, with its qualified name."""

    def __init__(self, module: Any, path: str = "") -> None:
        self.path = path
        self.script = module
        self._methods: dict[str, Body] = {}
        self.children = {
            name: Submodule(child, self.qualified(name))
            for name, child in children_of(module).items()
        }

    def qualified(self, name: str) -> str:
        return f"{self.path}.{name}" if self.path else name

    def attribute(self, name: str) -> Any:
        return self.children[name] if name in self.children else Script(self.script).attribute(name)

    def attributes(self) -> Iterator[tuple[str, Any]]:
        """Those of this module and all below it that Python can hold, by qualified name."""
        declared = Script(self.script).declared_type()
        for name in sorted(declared.get_attributes().keys() - vars(torch.nn.Module()).keys()):
            # An object of a class that Python does not know cannot be read.
            with contextlib.suppress(RuntimeError):
                if not isinstance(value := self.attribute(name), torch.ScriptObject):
                    yield self.qualified(name), value
        for child in self.children.values():
            yield from child.attributes()

    def method_names(self) -> list[str]:
        return Script(self.script).method_names()

    def method(self, name: str) -> Body:
        if name not in self._methods:
            self._methods[name] = _read(Script(self.script).method(name).graph)
        return self._methods[name]

    def hooks(self) -> tuple[list[Any], list[Any]]:
        """Those before and after `forward`: bodies if they were scripted, else functions."""
        before, after = (
            [_read(hook.graph) if hasattr(hook, "graph") else hook for hook in hooks.values()]
            for hooks in hooks_of(self.script)
        )
        return before, after

    def signature(self, method: str = "forward") -> inspect.Signature:
        if method not in Script(self.script).method_names():
            raise QfuseError("The ScriptModule has no forward. Script a module that has one.")
        arguments = Script(self.script).method(method).schema.arguments[1:]
        return inspect.Signature([_parameter(argument) for argument in arguments])


def _parameter(argument: Any) -> inspect.Parameter:
    default = argument.default_value if argument.has_default_value() else inspect.Parameter.empty
    kinds = inspect.Parameter
    kind = kinds.KEYWORD_ONLY if argument.kwarg_only else kinds.POSITIONAL_OR_KEYWORD
    return inspect.Parameter(argument.name, kind, default=default)


def declared_arguments(op: Any) -> list[tuple[str, str, bool]]:
    """Each argument's name and type, and whether it must be passed by name."""
    return [(a.name, str(a.real_type), a.kwarg_only) for a in schema(op).arguments]


def _read(graph: Any) -> Body:
    """Inlines functions, but not submodules' methods, whose calls tell the modules' names."""
    graph = graph.copy()
    modules = {next(graph.inputs()).unique()}
    for node in list(_nodes(graph)):
        if node.kind() in ("prim::GetAttr", "prim::ModuleContainerIndex"):
            if node.inputsAt(0).unique() in modules:
                modules.add(node.output().unique())
        elif node.kind() == "prim::CallMethod" and node.inputsAt(0).unique() in modules:
            call = graph.create(METHOD_CALL, list(node.inputs()), 1).s_("name", node.s("name"))
            call.insertBefore(node)
            node.output().replaceAllUsesWith(call.output().setType(node.output().type()))
            node.destroy()
    inline_calls(graph)
    return _body(graph)


def _nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes(inner)


def _body(block: Any) -> Body:
    statements = tuple(map(_statement, block.nodes()))
    return Body(_variables(block.inputs()), statements, _variables(block.outputs()))


def _variables(values: Any) -> tuple[Variable, ...]:
    return tuple(Variable(value.unique(), _type_name(value.type())) for value in values)


def _type_name(type_: Any) -> str:
    return "function" if type_.kind() == "FunctionType" else str(type_.annotation_str)


def _statement(node: Any) -> Statement:
    bodies = tuple(map(_body, node.blocks()))
    variables = _variables(node.inputs()), _variables(node.outputs())
    return Statement(node.kind(), *variables, _attributes(node), bodies, _operator(node))


def _attributes(node: Any) -> dict[str, Any]:
    kind = node.kind()
    if kind == "prim::Constant":
        is_function = node.output().type().kind() == "FunctionType"
        return {"value": None if is_function else _plain(node.output().toIValue())}
    if kind == "prim::PythonOp":
        return {"function": node.pyobj()}
    if kind == "prim::isinstance":
        return {"types": str(node).partition("types=")[2].rpartition("](")[0]}
    if kind == "prim::TupleConstruct":
        type_ = node.output().type()
        fields = _field_names(type_)
        name = type_.annotation_str.rpartition(".")[2]
        return {"make": collections.namedtuple(name, fields)._make if fields else tuple}  # type: ignore[attr-defined]
    readers = {"i": node.i, "s": node.s}
    names = [name for name in node.attributeNames() if node.kindOf(name) in readers]
    return {name: readers[node.kindOf(name)](name) for name in names}


def _plain(item: Any) -> Any:
    """A trace records the numbers in its arithmetic as tensors."""
    if isinstance(item, torch.Tensor) and item.dim() == 0 and item.element_size() == 8:
        with outside_tracing():
            return item.item()
    return item


def _field_names(tuple_type: Any) -> list[str]:
    """A named tuple's type prints as `NamedTuple(a : Tensor, b : int)`."""
    text, names, depth = str(tuple_type.str()), [], 0
    for index, character in enumerate(text):
        depth += (character in "([") - (character in ")]")
        if depth == 1 and text.startswith(" : ", index):
            names.append(text[:index].replace("(", " ").split()[-1])
    return names


def _operator(node: Any) -> Any:
    if not node.schema().startswith(node.kind()):
        return None
    namespace, name = node.kind().split("::")
    overload = parse_schema(node.schema()).overload_name or "default"
    return getattr(getattr(getattr(torch.ops, namespace), name, None), overload, None)
