"""An ExportedProgram as an ordinary module."""

import inspect
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from qfuse.frontends.torch.copying import private_tensor, warn_of_training
from qfuse.frontends.torch.mutation import is_operator
from qfuse.frontends.torch.naming import module_names
from qfuse.frontends.torch.replay import Replay, as_in_evaluation, in_module, training_flag
from qfuse.torch_internals import tree_leaves


class ProgramModule(Replay):
    """Takes the sizes that the program was exported for, and no others."""

    def __init__(self, program: ExportedProgram) -> None:
        module = program.module()
        names = list(inspect.signature(module.forward).parameters)
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        attributes = {node: str(node.target) for node in module.graph.find_nodes(op="get_attr")}
        held = [(name, operator.attrgetter(name)(module)) for name in attributes.values()]
        super().__init__(
            inspect.Signature([inspect.Parameter(name, kind) for name in names]),
            [(name, item) for name, item in held if torch.is_tensor(item)],
        )
        # In a tuple, it does not become a submodule.
        self.source = (module, program.call_spec)
        self.names = module_names(module, attributes)
        graphs = [m.graph for m in module.modules() if isinstance(m, fx.GraphModule)]
        if any(_trains(node) for graph in graphs for node in graph.nodes):
            warn_of_training()

    def replay(self, arguments: Mapping[str, Any]) -> Any:
        module, (input_spec, output_spec) = self.source
        positional, named = input_spec.children()
        values = list(arguments.values())
        call = tuple(values[: positional.num_children]), {k: arguments[k] for k in named.context}
        flat = input_spec.flatten_up_to(call)
        interpreter = _Interpreter(module, self.tensors(), self.names)
        outputs = interpreter.run(*flat, enable_io_processing=False)
        return output_spec.unflatten(tree_leaves(outputs))


def _trains(node: fx.Node) -> bool:
    return is_operator(node.target) and training_flag(node.target, node.args) is not None


class _Interpreter(fx.Interpreter):
    def __init__(
        self,
        module: fx.GraphModule,
        tensors: Mapping[str, torch.Tensor],
        names: Mapping[fx.Node, str],
    ) -> None:
        super().__init__(module)
        self.names = names
        self.tensors = tensors
        self.extra_traceback = False

    def run_node(self, node: fx.Node) -> Any:
        if node.op == "placeholder":
            given = next(self.args_iter)
            _require_as_exported(given, node.meta.get("val"), node.name)
            return given
        if node.op == "get_attr":
            return self.attribute(str(node.target))
        if node.op != "call_function":
            return super().run_node(node)
        target: Any = node.target
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        if getattr(target, "__name__", "").startswith("_assert_tensor_metadata"):
            return None
        if "device" in kwargs:
            kwargs = {**kwargs, "device": torch.device("cpu")}
        with in_module(self.names[node]):
            if getattr(target, "__name__", "") == "wrap_with_set_grad_enabled":
                return args[1](*args[2:])
            return target(*(as_in_evaluation(target, args) if _trains(node) else args), **kwargs)

    def attribute(self, name: str) -> Any:
        item = self.tensors[name] if name in self.tensors else self.fetch_attr(name)
        if isinstance(item, fx.GraphModule):
            return lambda *operands: _Interpreter(item, {}, self.names).run(*operands)
        return private_tensor(item) if torch.is_tensor(item) and name not in self.tensors else item


def _require_as_exported(given: Any, traced: Any, name: str) -> None:
    """Whatever export took as fixed is built into the program."""
    if isinstance(traced, torch.Tensor):
        pairs = zip(given.shape, traced.shape, strict=False)
        fixed = ((size, n) for size, n in pairs if isinstance(n, int) or n.node.expr.is_number)
        fits = given.dim() == traced.dim() and all(size == int(n) for size, n in fixed)
        if not fits:
            raise ValueError(f"it was exported for {name} of shape {list(traced.shape)}")
    elif isinstance(traced, int | float | str) and given != traced:
        raise ValueError(f"it was exported for {name}={traced!r}")
