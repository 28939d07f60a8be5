"""Interprets a ScriptModule. Under export, control flow on data stays control flow."""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from qfuse.errors import warn
from qfuse.frontends.torch.copying import TensorCopier, warn_of_training
from qfuse.frontends.torch.replay import Replay, in_module
from qfuse.frontends.torch.script import operators
from qfuse.frontends.torch.script.operators import NUMBERS, ScriptError, as_number, as_tensor
from qfuse.frontends.torch.script.program import METHOD_CALL, Body, Statement, Submodule, Variable
from qfuse.frontends.torch.snapshots import Namespace, is_same
from qfuse.torch_internals import buffers_of, tree_flatten, tree_map, tree_unflatten

# Stands for a result that its branch never sets, because the path returns or breaks first.
_UNSET = object()
_GROWS_CONTAINER = ("aten::append", "aten::extend", "aten::insert", "aten::_set_item")


class ScriptedModule(Replay):
    """`frame` may be a subclass that gives some statements another meaning.

    `path` is the script's qualified name, if it is part of a larger model.
    """

    def __init__(
        self, script: torch.jit.ScriptModule, frame: type[Frame] | None = None, path: str = ""
    ) -> None:
        root = Submodule(script, path)
        listings = script.named_parameters, script.named_buffers
        tensors = [pair for named in listings for pair in named(path, remove_duplicate=False)]
        copier = TensorCopier()
        super().__init__(root.signature(), tensors, path, copier)
        self.root, self.frame = root, frame or Frame
        self.recorded_training = any(getattr(m, "training", False) for m in script.modules())
        if self.recorded_training:
            warn_of_training()
        self.attributes = Namespace(
            (self._relative(name), _private_copy(value, copier))
            for name, value in root.attributes()
            if name not in self.slots
        )

    def _relative(self, name: str) -> str:
        return name.removeprefix(self.root.qualified(""))

    def __getattr__(self, name: str) -> Any:
        """A model that holds the script may read its attributes, and call its methods."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if "attributes" not in vars(self):
                raise
        if name in self.attributes:
            return self.attributes[name]
        if name in self.root.method_names():
            return functools.partial(self._call_method, name)
        qualified = self.root.qualified(name)
        return (
            self.tensors()[qualified]
            if qualified in self.slots
            else getattr(self.root.script, name)
        )

    def __setattr__(self, name: str, value: Any) -> None:
        """It may assign to them too, as it does to clear the script's state."""
        if "attributes" not in vars(self):
            super().__setattr__(name, value)
        elif name in self.attributes:
            self.attributes[name] = value
        else:
            super().__setattr__(self.slots.get(self.root.qualified(name), name), value)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.root.method_names()]  # type: ignore[no-untyped-call]

    def _call_method(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        bound = self.root.signature(name).bind(*args, **kwargs)
        bound.apply_defaults()
        return self._run(self.root.method(name), *bound.arguments.values())

    def _run(self, code: Any, *operands: Any) -> Any:
        """Runs a method or a hook, and keeps what it assigns to the script's attributes."""
        if not isinstance(code, Body):
            return code(self, *operands)
        held = {self.root.qualified(name): value for name, value in self.attributes.items()}
        before = held | self.tensors()
        frame = self.frame(self.root, {}, dict(before), self.recorded_training)
        (result,) = frame.run(code, [self.root, *operands])
        for name, value in frame.state.items():
            if name not in self.slots:
                self.attributes[self._relative(name)] = value
            elif value is not before[name]:
                buffers_of(self)[self.slots[name]] = as_tensor(value)
        return _as_declared(result, code.results[0].type)

    def replay(self, arguments: Mapping[str, Any]) -> Any:
        run, args = self._run, tuple(arguments.values())
        before, after = self.root.hooks()
        for hook in before:
            if (changed := run(hook, args)) is not None:
                args = changed if isinstance(changed, tuple) else (changed,)
        result = run(self.root.method("forward"), *args)
        for hook in after:
            changed = run(hook, args, result)
            result = result if changed is None else changed
        return result


def _as_declared(result: Any, type_name: str) -> Any:
    """Inside, numbers and tensors stand for each other. The caller must get the declared one."""
    if type_name.startswith("Tuple["):
        return tuple(map(_as_declared, result, _members(type_name)))
    if type_name in ("int", "float", "bool"):
        return as_number(result)
    return as_tensor(result) if type_name == "Tensor" else result


def _members(type_name: str) -> list[str]:
    members, depth = [""], 0
    for character in type_name[type_name.index("[") + 1 : -1].replace(" ", ""):
        depth += (character == "[") - (character == "]")
        if character == "," and depth == 0:
            members.append("")
        else:
            members[-1] += character
    return members


def _is_traced(item: Any) -> bool:
    is_symbolic = isinstance(item, torch.Tensor | torch.SymInt)
    return is_symbolic and torch.compiler.is_exporting()


def _depends_on_data(item: Any) -> bool:
    if isinstance(item, torch.SymBool):
        return bool(has_free_unbacked_symbols(item))
    return _is_traced(item)


def _fresh(item: Any) -> Any:
    """Blocks must take and give dense tensors that alias nothing."""
    return as_tensor(item).clone(memory_format=torch.contiguous_format)


class Frame:
    """One call of a method. `state` has the modules' attributes, by qualified name."""

    def __init__(
        self,
        module: Submodule,
        variables: dict[int, Any],
        state: dict[str, Any],
        training: bool,
    ) -> None:
        self.module = module
        self.variables = variables
        self.state = state
        self.training = training

    def run(self, body: Body, arguments: Sequence[Any] = ()) -> list[Any]:
        self.assign(body.params, arguments)
        with in_module(self.module.path):
            for statement in body.statements:
                self.assign(statement.outputs, self.execute(statement, self.read(statement.inputs)))
        return self.read(body.results)

    def assign(self, variables: Sequence[Variable], items: Sequence[Any]) -> None:
        self.variables.update(zip((v.id for v in variables), items, strict=False))

    def read(self, variables: Sequence[Variable]) -> list[Any]:
        return [self.variables[variable.id] for variable in variables]

    def execute(self, statement: Statement, args: list[Any]) -> Sequence[Any]:
        match statement.kind:
            case "prim::Constant":
                return [tree_map(_private, statement.attrs["value"])]
            case "prim::Uninitialized":
                return [_UNSET]
            case "prim::GetAttr":
                return [self.attribute(args[0], statement.attrs["name"])]
            case "prim::SetAttr" if isinstance(args[0], Submodule):
                self.state[args[0].qualified(statement.attrs["name"])] = args[1]
            case "prim::SetAttr":
                setattr(args[0], statement.attrs["name"], args[1])
            case "prim::TupleConstruct":
                return [statement.attrs["make"](args)]
            case "prim::TupleSlice":
                return [args[0][statement.attrs["beg"] : statement.attrs["end"]]]
            case "prim::TupleUnpack" | "prim::ListUnpack":
                return list(args[0])
            case "prim::ConstantChunk":
                return list(args[0].chunk(statement.attrs["chunks"], statement.attrs["dim"]))
            case "prim::PythonOp":
                return [statement.attrs["function"](*args)]
            case "prim::If":
                return self.branch(statement, args[0])
            case "prim::Loop":
                return self.loop(statement, *args)
            case kind if kind in (METHOD_CALL, "prim::CallMethod"):
                callee = type(self)(args[0], {}, self.state, self.training)
                return callee.run(args[0].method(statement.attrs["name"]), args)
            case _:
                result = operators.apply(statement, args, self.training)
                return result if len(statement.outputs) > 1 else [result]
        return []

    def attribute(self, owner: Any, name: str) -> Any:
        if not isinstance(owner, Submodule):
            return getattr(owner, name)
        if name == "training":
            return False
        if owner.qualified(name) in self.state:
            return self.state[owner.qualified(name)]
        return tree_map(_private, owner.attribute(name))

    def enclosed(self, bodies: Sequence[Body]) -> tuple[list[Any], Callable[..., Frame]]:
        """The traced things that nested blocks may read, and a way to a frame with new ones."""
        read = set().union(*(body.reads() for body in bodies)) & self.variables.keys()
        leaves, structure = tree_flatten(({i: self.variables[i] for i in sorted(read)}, self.state))
        operands = {id(leaf): leaf for leaf in leaves if _is_traced(leaf)}

        def frame(*given: Any) -> Frame:
            inner = dict(zip(operands, given, strict=True))
            variables, state = tree_unflatten(
                [inner.get(id(leaf), leaf) for leaf in leaves], structure
            )
            return type(self)(self.module, variables, state, self.training)

        return list(operands.values()), frame

    def branch(self, statement: Statement, condition: Any) -> Sequence[Any]:
        if not _depends_on_data(condition):
            return self.run(statement.bodies[0 if condition else 1])
        for failing, other in (statement.bodies, statement.bodies[::-1]):
            if any(inner.kind == "prim::RaiseException" for inner in failing.statements):
                message = "The model asserts something of its data. The quantized model does not."
                warn(message)
                return self.run(other)
        if _grows_container(statement.bodies):
            raise ScriptError("a branch that depends on the data changes a list or a dict")
        operands, enter = self.enclosed(statement.bodies)
        # A first run of each branch, whose operators nothing reads, shows what it gives.
        trials = [_Trial(body, operands, enter) for body in statement.bodies]
        changed = sorted(set().union(*(trial.changed for trial in trials)))
        # The attributes that either branch assigns to leave it as further results.
        assigned = sorted(set().union(*(trial.assigned for trial in trials)))
        outcomes = [[*t.results, *(t.state[name] for name in assigned)] for t in trials]
        templates = [b if a is _UNSET else a for a, b in zip(*outcomes, strict=True)]
        leaves, structure = tree_flatten(templates)
        varying = [isinstance(leaf, (torch.Tensor, *NUMBERS)) for leaf in leaves]

        def block(body: Body) -> Callable[..., Any]:
            def run(*given: Any) -> Any:
                own = [_fresh(x) if i in changed else x for i, x in enumerate(given)]
                frame = enter(*own)
                outcome = [*frame.run(body), *(frame.state[name] for name in assigned)]
                results = [
                    tree_map(_placeholder, template) if result is _UNSET else result
                    for result, template in zip(outcome, templates, strict=True)
                ]
                found, form = tree_flatten(results)
                rest = zip(found, leaves, varying, strict=False)
                if form != structure or any(a is not b and a != b for a, b, v in rest if not v):
                    raise ScriptError("two branches that depend on the data give unlike results")
                kept = [leaf for leaf, varies in zip(found, varying, strict=True) if varies]
                return tuple(map(_fresh, [*kept, *(own[i] for i in changed)]))

            return run

        outputs = iter(
            torch.ops.higher_order.cond(condition, *map(block, statement.bodies), tuple(operands))
        )
        results = [next(outputs) if v else leaf for leaf, v in zip(leaves, varying, strict=True)]
        for index in changed:
            operands[index].copy_(next(outputs))
        results, count = list(tree_unflatten(results, structure)), len(trials[0].results)
        self.state.update(zip(assigned, results[count:], strict=True))
        return results[:count]

    def loop(self, statement: Statement, limit: Any, go_on: Any, *carried: Any) -> Sequence[Any]:
        """Unrolls the loop for as long as neither the data nor a dynamic size says when it ends."""
        (body,), turn = statement.bodies, 0
        while True:
            plain = all(isinstance(item, (torch.Tensor, *NUMBERS)) for item in carried)
            if (
                plain
                and not _grows_container([body])
                and (_depends_on_data(go_on) or _is_traced(limit))
            ):
                return self.traced_loop(body, limit, [turn, go_on, *carried])
            if not (go_on and turn < limit):
                return carried
            go_on, *results = self.run(body, [turn, *carried])
            carried, turn = tuple(results), turn + 1

    def traced_loop(self, body: Body, limit: Any, start: list[Any]) -> Sequence[Any]:
        operands, enter = self.enclosed([body])
        trial = _Trial(body, operands, enter, [start[0], *start[2:]])
        if trial.assigned:
            raise ScriptError(f"a loop whose length varies assigns to {min(trial.assigned)}")
        changed = sorted(trial.changed)
        count, bounded = len(start), not (isinstance(limit, int) and limit == sys.maxsize)

        traced_limit = (limit,) if _is_traced(limit) else ()

        def test(turn: Any, go_on: Any, *rest: Any) -> Any:
            return (
                go_on & (turn < (rest[-1] if traced_limit else limit)) if bounded else go_on.clone()
            )

        def advance(turn: Any, _: Any, *rest: Any) -> Any:
            carried, rest = list(map(_fresh, rest[: count - 2])), rest[count - 2 :]
            own = list(rest[len(changed) :][: len(operands)])
            for index, tensor in zip(changed, rest, strict=False):
                own[index] = _fresh(tensor)
            results = enter(*own).run(body, [turn, *carried])
            kept = [
                old if new is _UNSET else new for old, new in zip(carried, results[1:], strict=True)
            ]
            return tuple(map(_fresh, [turn + 1, results[0], *kept, *(own[i] for i in changed)]))

        initial = tuple(map(_fresh, [*start, *(operands[index] for index in changed)]))
        outputs = torch.ops.higher_order.while_loop(
            test, advance, initial, (*operands, *traced_limit)
        )
        for index, tensor in zip(changed, outputs[count:], strict=True):
            operands[index].copy_(tensor)
        return list(outputs[2:count])


class _Trial:
    """A block's results, from a run on copies.

    `changed` has the operands that it writes to in place, and `assigned` the attributes it sets.
    """

    def __init__(
        self, body: Body, operands: list[Any], enter: Callable[..., Frame], params: Any = ()
    ) -> None:
        copies = [item.clone() if torch.is_tensor(item) else item for item in operands]
        params = [item.clone() if torch.is_tensor(item) else item for item in params]
        frame = enter(*copies)
        before = {name: tree_flatten(value) for name, value in frame.state.items()}
        self.results, self.state = frame.run(body, params), frame.state
        self.assigned = {n for n, value in self.state.items() if not _holds(value, before.get(n))}
        self.changed = {i for i, item in enumerate(copies) if getattr(item, "_version", 0)}


def _holds(value: Any, flattened: Any) -> bool:
    leaves, structure = tree_flatten(value)
    same_form = flattened is not None and structure == flattened[1]
    return same_form and all(map(is_same, leaves, flattened[0]))


def _grows_container(bodies: Sequence[Body]) -> bool:
    """Whether the blocks change a list or a dict that was made outside them."""
    statements = [statement for body in bodies for statement in body.walk()]
    own = {output.id for statement in statements for output in statement.outputs}
    return any(s.kind in _GROWS_CONTAINER and s.inputs[0].id not in own for s in statements)


def _placeholder(template: Any) -> Any:
    if not torch.is_tensor(template):
        return template if isinstance(template, int | float | str | None) else 0
    return torch.zeros(template.shape, dtype=template.dtype)


def _private(item: Any) -> Any:
    return item.detach().to("cpu", copy=True) if torch.is_tensor(item) else item


def _private_copy(value: Any, copier: TensorCopier) -> Any:
    """An instance of a scripted class holds tensors too."""
    return tree_map(lambda x: copier(x.detach()) if torch.is_tensor(x) else copy.deepcopy(x), value)
