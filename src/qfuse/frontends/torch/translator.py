"""Walks a graph of ATen operators and builds ours."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from qfuse.errors import QfuseError, warn
from qfuse.frontends.torch import aten, calls
from qfuse.frontends.torch.builder import TRANSLATIONS, Builder, Translation
from qfuse.frontends.torch.complex_numbers import complex_translation, involves_complex
from qfuse.frontends.torch.decomposition import decompose
from qfuse.frontends.torch.errors import NotExportable, Unsupported, summary
from qfuse.frontends.torch.mutation import is_operator, mutates_visibly, pure_twin
from qfuse.frontends.torch.naming import innermost_module
from qfuse.frontends.torch.narrow_floats import NarrowFloats, note_autocast
from qfuse.frontends.torch.simplify import simplify
from qfuse.frontends.torch.symbols import Symbols, Unbound
from qfuse.frontends.torch.tensors import dtype_name, to_array
from qfuse.ir import Block, Graph, Node, Size, Source, Value, constant
from qfuse.spill import Spill, forget_spilled
from qfuse.torch_internals import HigherOrderOperator, tree_leaves, tree_map, tree_map_only

# Python's arithmetic on floats that come from sizes or from `item()`.
_FLOAT_ARITHMETIC: dict[str, Translation] = {
    "add": aten.arithmetic.add,
    "sub": aten.arithmetic.sub,
    "mul": aten.arithmetic.mul,
    "neg": aten.arithmetic.neg,
    "truediv": aten.arithmetic.div,
    "pow": aten.arithmetic.power,
    "sym_float": lambda b, x: b.cast(x, "float32"),
    "sym_sqrt": lambda b, x: b.op("sqrt", b.cast(x, "float32")),
    "sym_max": lambda b, x, y: b.op("maximum", b.cast(x, "float32"), b.cast(y, "float32")),
    "sym_min": lambda b, x, y: b.op("minimum", b.cast(x, "float32"), b.cast(y, "float32")),
}
_DEEPEST_DECOMPOSITION = 4


def translate(
    program: ExportedProgram | fx.GraphModule,
    *,
    constants: Mapping[str, torch.Tensor] | None = None,
    translations: Mapping[str, Translation] | None = None,
    module_name: Callable[[fx.Node], str] = innermost_module,
    input_names: Sequence[str] = (),
    copy: bool = True,
    spill: Spill | None = None,
) -> Graph:
    """The graph of a program, or of a functional ATen graph whose nodes have `meta["val"]`.

    It takes the tensor placeholders that are not among `constants`, and gives one output for
    each tensor or symbolic number returned. `translations`, keyed like "aten.add", come before
    ours and before constant folding. Without `copy`, constants share the weights' memory.
    Those that must be converted to float32 or transposed go to the `spill`.
    """
    outputs = None
    if isinstance(program, ExportedProgram):
        program = functional(program)
        constants = {**_state(program, copy), **(constants or {})}
        outputs = [s.kind is OutputKind.USER_OUTPUT for s in program.graph_signature.output_specs]
    module = program.graph_module if isinstance(program, ExportedProgram) else program
    translator = _Translator(translations or {}, module_name, copy, spill)
    with torch.no_grad():
        try:
            return translator.graph(module, constants or {}, input_names, outputs)
        except (Unbound, Unsupported) as error:
            raise NotExportable(f"The model is not one graph: {summary(error)}.") from error


def functional(program: ExportedProgram) -> ExportedProgram:
    if mutates_visibly(program.graph_module):
        try:
            before, program = program, program.run_decompositions({})
        except RuntimeError as error:
            raise NotExportable(f"It changes tensors in place ({summary(error)}).") from error
        note_autocast(before.graph_module, program.graph_module)
    kinds = {spec.kind for spec in program.graph_signature.output_specs}
    if OutputKind.USER_INPUT_MUTATION in kinds:
        warn("The model changes its arguments in place. The quantized model does not.")
    return program


def _state(program: ExportedProgram, copied_later: bool) -> dict[str, Any]:
    # These may come from a closure or a global, which even a copy of the model shares.
    loose = (
        program.constants
        if copied_later
        else tree_map_only(torch.Tensor, torch.clone, program.constants)
    )
    tensors = {**loose, **program.state_dict}
    specs = program.graph_signature.input_specs
    held = [spec for spec in specs if spec.kind not in (InputKind.USER_INPUT, InputKind.TOKEN)]
    return {spec.arg.name: tensors[str(spec.target)] for spec in held}


class _Translator:
    def __init__(
        self,
        translations: Mapping[str, Translation],
        module_name: Callable[[fx.Node], str],
        copy: bool,
        spill: Spill | None,
    ) -> None:
        self.translations = translations
        self.module_name = module_name
        self.copy, self.spill = copy, spill
        self.symbols = Symbols()
        self.nodes: list[Node] = []
        self.depth = 0
        self.narrow_floats = NarrowFloats((), (), {})
        # By identity, so that tied weights stay one value. The tensor is held to keep its id.
        self.constants: dict[int, tuple[torch.Tensor, Value]] = {}

    def graph(
        self,
        module: fx.GraphModule,
        constants: Mapping[str, Any],
        names: Sequence[str],
        outputs: Sequence[bool] | None,
    ) -> Graph:
        placeholders = [node for node in module.graph.nodes if node.op == "placeholder"]
        inputs = [
            n for n in placeholders if n.name not in constants and torch.is_tensor(_traced(n))
        ]
        named = list(zip(names or [n.name for n in inputs], map(_traced, inputs), strict=True))
        params = [
            Value(dtype_name(tensor.dtype), shape, name=name)
            for (name, tensor), shape in zip(named, self.symbols.declare(named), strict=True)
        ]
        self.narrow_floats = NarrowFloats(map(_traced, inputs), constants.values(), module.meta)
        known: dict[fx.Node, Any] = dict(zip(inputs, params, strict=True))
        for node in placeholders:
            if node.name in constants:
                known[node] = self.constant(constants[node.name], node.name)
            elif node not in known:
                known[node] = self.scalar_input(node, params)
        returned = self.inline(module, [known[node] for node in placeholders])
        traced = tree_leaves(module.graph.output_node().args[0])
        results = [
            self.tensor(result, _traced(node))
            for index, (result, node) in enumerate(zip(tree_leaves(returned), traced, strict=True))
            if isinstance(node, fx.Node) and (outputs is None or outputs[index])
        ]
        graph = Graph.of(Block(params, self.nodes, results))
        simplify(graph.body)
        graph.guards = self.symbols.guards()
        return graph

    def scalar_input(self, node: fx.Node, params: list[Value]) -> Any:
        """A number that no tensor's shape tells becomes an input of its own."""
        traced = _traced(node)
        if not isinstance(traced, torch.SymInt | torch.SymBool | torch.SymFloat):
            return traced
        if not isinstance(traced, torch.SymFloat):
            with contextlib.suppress(Unbound):
                return self.symbols.dim(traced)
        params.append(calls.traced_value(traced, self.symbols))
        params[-1].name = node.name
        return self.number(params[-1], traced)

    def constant(self, item: Any, name: str) -> Any:
        if not isinstance(item, torch.Tensor):
            return item
        if id(item) not in self.constants:
            array = to_array(item, copy=self.copy)
            if self.spill and array.itemsize != item.itemsize:
                array = self.spill.keep(array)
            self.constants[id(item)] = item, constant(array, name=name)
        return self.constants[id(item)][1]

    def tensor(self, item: Any, traced: Any) -> Value:
        """A value, also for a size or a number."""
        if isinstance(item, Value):
            return item
        builder = Builder("", traced, self.symbols)
        value = builder.cast(item, calls.traced_value(traced, self.symbols).dtype)
        self.nodes += builder.nodes
        return value

    def number(self, value: Value, traced: Any) -> Any:
        """What stands for a Python number that is only known at run time."""
        if not isinstance(traced, torch.SymInt | torch.SymBool):
            return value
        with contextlib.suppress(Unbound):
            return self.symbols.dim(traced)
        size = self.symbols.bind(traced)
        assert isinstance(size, Size)
        self.nodes.append(Node("bind", [value], (), {"symbol": size.symbol}))
        return size

    def inline(self, module: fx.GraphModule, arguments: Sequence[Any]) -> Any:
        """Adds a graph's nodes to the current block, and gives what it returns."""
        known: dict[fx.Node, Any] = {}
        remaining, skipped = iter(arguments), aten.strided.checks_of_offsets(module.graph)
        for node in (node for node in module.graph.nodes if node not in skipped):
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), known.__getitem__)
            if node.op == "output":
                return args[0]
            if node.op == "placeholder":
                known[node] = next(remaining)
            elif node.op == "get_attr":
                known[node] = self.constant(operator.attrgetter(node.target)(module), node.name)
            elif node.op == "call_module" and not node.users:
                continue  # An exported module checks its inputs with one.
            else:
                known[node] = self.result(node, args, kwargs, known)
        raise AssertionError("an fx graph ends in its output")

    def result(self, node: fx.Node, args: Any, kwargs: Any, known: Mapping[fx.Node, Any]) -> Any:
        """A call's result, also where it depends on how PyTorch stores tensors."""
        name = getattr(node.target, "__name__", "").partition(".")[0]
        builder = Builder(name, _traced(node), self.symbols)
        builder.nodes = self.nodes
        if aten.strided.addresses_memory(name):
            args, kwargs = aten.strided.restated(builder, node, known), {}
        result = self.call(node, args, kwargs)
        return result if self.depth else self.narrow_floats.rounded(builder, node, result)

    def call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        target, traced = node.target, _traced(node)
        name = getattr(target, "__name__", str(target)).partition(".")[0]
        if target is operator.getitem:
            return args[0][args[1]] if node.users else None
        if name == "_assert_scalar" and isinstance(node.args[0], fx.Node):
            condition = _traced(node.args[0])
            if isinstance(condition, torch.SymBool):
                self.symbols.conditions.append(condition.node.expr)
        if isinstance(target, HigherOrderOperator):
            return self.higher_order(node, name, args)
        if traced is None and not node.users:
            return None
        if isinstance(traced, int | float):
            return traced
        if isinstance(traced, torch.SymInt | torch.SymBool):
            with contextlib.suppress(Unbound):
                return self.symbols.dim(traced)
        if name in ("item", "_local_scalar_dense", "is_nonzero"):
            builder = Builder(name, traced, self.symbols)
            dtype = calls.traced_value(traced, self.symbols).dtype
            value = builder.cast(builder.reshape(args[0], ()), dtype)
            self.nodes += builder.nodes
            return self.number(value, traced)
        if is_operator(target):
            return self.operator(node, args, kwargs)
        if isinstance(traced, torch.SymFloat):
            return self.float_arithmetic(name.lstrip("_"), traced, args)
        if not node.users:
            return None
        raise Unsupported(f"it calls {name} on a number that depends on the data")

    def float_arithmetic(self, name: str, traced: torch.SymFloat, args: Any) -> Any:
        expression = traced.node.expr
        if expression.is_number:
            return float(expression)
        if name in _FLOAT_ARITHMETIC:
            builder = Builder(name, traced, self.symbols)
            try:
                return _FLOAT_ARITHMETIC[name](builder, *args)
            except Unsupported:
                pass
            finally:
                self.nodes += builder.nodes
        return float(self.symbols.pin(expression))

    def operator(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        op = pure_twin(node.target)
        if op is None:
            raise Unsupported(f"{node.target} changes a tensor in place")
        picks = [user for user in node.users if user.target is operator.getitem]
        used = frozenset(int(user.args[1]) for user in picks if user.users)  # type: ignore[arg-type]
        call = calls.OpCall(op, args, kwargs, _traced(node), used, self.module_name(node))
        if call.key not in self.translations and call.is_constant:
            return calls.fold(call, self.symbols)
        translation = self.translations.get(call.key, TRANSLATIONS.get(call.key))
        if involves_complex(args, kwargs, call.expected):
            translation = complex_translation(call.name)
        try:
            if translation is None:
                return self.decomposed(node, call)
            result, nodes = calls.native(call, translation, self.symbols)
        except Unsupported as reason:
            if self.depth:
                raise
            result, fallback = calls.through_pytorch(call, str(reason), self.symbols)
            self.nodes.append(fallback)
            return self.numbers(result, call.expected)
        self.nodes += nodes
        if self.spill:
            for weight in (made["weight"] for made in nodes if made.operator.has_weight):
                if weight.data is not None and weight.data.flags.owndata:
                    weight.data = self.spill.keep(weight.data)
                    forget_spilled()
        return result

    def numbers(self, result: Any, traced: Any) -> Any:
        if isinstance(result, tuple | list):
            return [self.numbers(*pair) for pair in zip(result, traced, strict=True)]
        return self.number(result, traced)

    def decomposed(self, node: fx.Node, call: calls.OpCall) -> Any:
        """The call as simpler operators, but only if every one of them is native."""
        unknown = Unsupported("there is no native operator for it")
        found = self.depth < _DEEPEST_DECOMPOSITION and decompose(call.op, node.args, node.kwargs)
        if not found:
            raise unknown
        module, inputs = found
        if not _gives_alike(module, call):
            raise unknown
        pairs = zip(
            tree_leaves((node.args, node.kwargs)),
            tree_leaves((call.args, call.kwargs)),
            strict=True,
        )
        given = {leaf: item for leaf, item in pairs if isinstance(leaf, fx.Node)}
        self.depth += 1
        try:
            with self.collecting() as nodes:
                result = self.inline(module, [given[leaf] for leaf in inputs])
        except (Unsupported, Unbound, QfuseError):
            for made in nodes:
                made.detach()
            raise unknown from None
        finally:
            self.depth -= 1
        calls.attribute(nodes, call.source(call.name))
        self.nodes += nodes
        return result

    @contextlib.contextmanager
    def collecting(self) -> Iterator[list[Node]]:
        outer, self.nodes = self.nodes, []
        try:
            yield self.nodes
        finally:
            self.nodes = outer

    def higher_order(self, node: fx.Node, name: str, args: Any) -> Any:
        if name in ("wrap_with_set_grad_enabled", "wrap_with_autocast"):
            start = next(i for i, arg in enumerate(args) if isinstance(arg, fx.GraphModule))
            return self.inline(args[start], args[start + 1 :])
        if name == "cond":
            return self.branch(node, *args)
        if name == "while_loop":
            return self.loop(node, *args)
        raise Unsupported(f"{name} has no counterpart in a graph")

    def branch(self, node: fx.Node, condition: Any, *rest: Any) -> Any:
        *modules, arguments = rest
        if isinstance(condition, Value) and condition.data is not None:
            condition = bool(condition.data.item())
        if isinstance(condition, int):
            return self.inline(modules[0 if condition else 1], arguments)
        test = self.tensor(condition, True)
        operands = _variables(arguments)
        blocks = [self.block(module, [], operands, arguments) for module in modules]
        return self.control(node, "if", [test, *operands], blocks, {})

    def loop(self, node: fx.Node, *rest: Any) -> Any:
        *modules, initial, arguments = rest
        carried = [self.tensor(item, 0) for item in initial]
        operands = _variables(arguments)
        blocks = [self.block(module, carried, operands, arguments) for module in modules]
        return self.control(node, "while", [*carried, *operands], blocks, {"carried": len(carried)})

    def block(
        self, module: fx.GraphModule, carried: list[Value], operands: list[Value], arguments: Any
    ) -> Block:
        """A nested block. Constants and sizes need no parameter to be seen inside it."""
        state = [Value(value.dtype, value.shape) for value in carried]
        params = {value: value.like() for value in operands}
        placeholders = [node for node in module.graph.nodes if node.op == "placeholder"]
        with self.collecting() as nodes, self.symbols.scope():
            given = [self.number(v, _traced(n)) for v, n in zip(state, placeholders, strict=False)]
            given += [params.get(a, a) if isinstance(a, Value) else a for a in arguments]
            returned = tree_leaves(self.inline(module, given))
            traced = tree_leaves(module.graph.output_node().args[0])
            traced = [_traced(item) if isinstance(item, fx.Node) else item for item in traced]
            pairs = zip(returned, traced, strict=True)
            results = [self.tensor(*pair) for pair in pairs if pair[0] is not None]
        return Block([*state, *params.values()], nodes, results)

    def control(
        self, node: fx.Node, op: str, operands: list[Value], blocks: list[Block], attrs: Any
    ) -> Any:
        traced = _traced(node)
        result = tree_map(lambda x: x if x is None else calls.traced_value(x, self.symbols), traced)
        outputs = [value for value in tree_leaves(result) if value is not None]
        source = Source("cond" if op == "if" else "while_loop", self.module_name(node))
        self.nodes.append(Node(op, operands, outputs, attrs, blocks, [source]))
        return self.numbers(result, traced)


def _traced(node: fx.Node) -> Any:
    return node.meta.get("val")


def _gives_alike(module: fx.GraphModule, call: calls.OpCall) -> bool:
    """Some of PyTorch's decompositions give something else for an operator's later results."""
    given, wanted = tree_leaves(module.graph.output_node().args[0]), tree_leaves(call.expected)
    pairs = [(_traced(given[i]), wanted[i]) for i in call.used if isinstance(given[i], fx.Node)]
    return all(a.dim() == b.dim() for a, b in pairs if torch.is_tensor(a) and torch.is_tensor(b))


def _variables(arguments: Sequence[Any]) -> list[Value]:
    return list({a: None for a in arguments if isinstance(a, Value) and a.data is None})
