"""torchao's converted graphs, whose `quantized_decomposed` operators stand around float ones."""

import inspect
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import fx

from qfuse.errors import QfuseError
from qfuse.frontends.torch.copying import private_tensor, warn_of_training
from qfuse.frontends.torch.mutation import is_operator
from qfuse.frontends.torch.naming import module_names
from qfuse.frontends.torch.quantized.grids import Grid
from qfuse.frontends.torch.quantized.weights import Weights
from qfuse.frontends.torch.replay import Replay, as_in_evaluation, in_module, training_flag
from qfuse.torch_internals import schema

_NAMESPACES = ("quantized_decomposed", "torchao")


def quantizer_name(node: fx.Node) -> str:
    """The operator's name, if it is one of those that quantize or dequantize."""
    operator: Any = getattr(node.target, "overloadpacket", node.target)
    namespace, _, name = getattr(operator, "_qualified_op_name", "").partition("::")
    return name if namespace in _NAMESPACES else ""


def all_nodes(module: fx.GraphModule) -> list[fx.Node]:
    graphs = [child.graph for child in module.modules() if isinstance(child, fx.GraphModule)]
    return [node for graph in graphs for node in graph.nodes]


class DecomposedModel(Replay):
    """Replays the graph in float. Its sizes stay as exported, but for the batch if `any_batch`."""

    def __init__(self, module: fx.GraphModule) -> None:
        self.weights = Weights()
        self.any_batch = False
        folded = {f"%{node.name}": value for node, value in self._fold(module).items()}
        attributes = {node: str(node.target) for node in module.graph.find_nodes(op="get_attr")}
        held = {name: operator.attrgetter(name)(module) for name in attributes.values()}
        tensors = [(name, item) for name, item in (held | folded).items() if torch.is_tensor(item)]
        parameters = inspect.signature(module.forward).parameters.values()
        super().__init__(inspect.Signature(list(parameters)), tensors)
        # In a tuple, it does not become a submodule.
        self.source = (module,)
        self.names = module_names(module, attributes)
        self.numbers = {name: t.item() for name, t in tensors if t.numel() == 1}
        calls = [node for node in all_nodes(module) if is_operator(node.target)]
        if any(training_flag(node.target, node.args) is not None for node in calls):
            warn_of_training()

    def _fold(self, module: fx.GraphModule) -> dict[fx.Node, torch.Tensor]:
        """The floats of each weight that the graph dequantizes."""
        constant = set(module.graph.find_nodes(op="get_attr"))
        for node in module.graph.nodes:
            if node.op == "call_function" and constant.issuperset(node.all_input_nodes):
                constant.add(node)

        def value(node: fx.Node) -> Any:
            if node.op == "get_attr":
                return private_tensor(operator.attrgetter(str(node.target))(module)).detach()
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), value)
            if quantizer_name(node) in ("dequantize_per_tensor", "dequantize_per_channel"):
                return self._weight(**_by_name(node, args, kwargs))
            return node.target(*args, **kwargs)  # type: ignore[operator]

        nodes = [node for node in module.graph.nodes if node in constant]
        return {node: value(node) for node in nodes if quantizer_name(node).startswith("dequant")}

    def _weight(self, input: torch.Tensor, axis: int = 0, **named: Any) -> torch.Tensor:
        scales = named.get("scales", named.get("scale"))
        zero_points = named.get("zero_points", named.get("zero_point"))
        zero_points = 0 if zero_points is None else zero_points
        return self.weights.add(input.numpy(), np.asarray(scales), np.asarray(zero_points), axis)

    def replay(self, arguments: Mapping[str, Any]) -> Any:
        (module,) = self.source
        return _Interpreter(module, self, self.tensors()).run(*_flat(module, arguments))


def _flat(module: fx.GraphModule, arguments: Mapping[str, Any]) -> list[Any]:
    """The arguments for the graph's placeholders."""
    spec = getattr(module, "_in_spec", None)
    values = list(arguments.values())
    if spec is None:
        return values
    positional, named = spec.children()
    call = tuple(values[: positional.num_children]), {key: arguments[key] for key in named.context}
    return list(spec.flatten_up_to(call))


def _by_name(node: fx.Node, args: Any, kwargs: Any) -> dict[str, Any]:
    target: Any = node.target
    declared = schema(target if is_operator(target) else target.default)
    return {
        **dict(zip((argument.name for argument in declared.arguments), args, strict=False)),
        **kwargs,
    }


class _Snapped:
    """Codes, held as the floats that they stand for."""

    def __init__(self, values: torch.Tensor, grid: Grid) -> None:
        self.values, self.grid = values, grid


class _Interpreter(fx.Interpreter):
    def __init__(
        self, module: fx.GraphModule, model: DecomposedModel, tensors: Mapping[str, torch.Tensor]
    ) -> None:
        super().__init__(module)
        self.model, self.tensors = model, tensors
        self.extra_traceback = False

    def run(self, *args: Any, **options: Any) -> Any:
        return self.graph.process_outputs(super().run(*args, enable_io_processing=False))

    def run_node(self, node: fx.Node) -> Any:
        if f"%{node.name}" in self.tensors:
            return self.tensors[f"%{node.name}"]
        if node.op == "placeholder":
            return self.checked(next(self.args_iter), node)
        if node.op == "get_attr":
            return self.attribute(str(node.target))
        if node.op == "call_module" and not node.users:
            return None  # It checks the inputs, as `checked` does.
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        if quantizer_name(node):
            return self.quantizer(node, _by_name(node, args, kwargs))
        args, kwargs = fx.node.map_aggregate((args, kwargs), _as_codes)
        target: Any = node.target
        if getattr(target, "__name__", "").startswith("_assert_tensor_metadata"):
            return None
        if is_operator(target):
            args = tuple(as_in_evaluation(target, args))
        with in_module(self.model.names.get(node, "")):
            return getattr(self, node.op)(target, args, kwargs)

    def attribute(self, name: str) -> Any:
        item = self.tensors[name] if name in self.tensors else self.fetch_attr(name)
        if isinstance(item, fx.GraphModule):
            return lambda *operands: _Interpreter(item, self.model, {}).run(*operands)
        return private_tensor(item) if torch.is_tensor(item) and name not in self.tensors else item

    def checked(self, given: Any, node: fx.Node) -> Any:
        """Whatever export took as fixed may be built into the graph."""
        traced = node.meta.get("val")
        if isinstance(traced, torch.Tensor) and self.module is self.model.source[0]:
            sizes = list(zip(given.shape, traced.shape, strict=False))[self.model.any_batch :]
            fixed = [(ours, n) for ours, n in sizes if isinstance(n, int) or n.node.expr.is_number]
            if given.dim() != traced.dim() or not all(ours == int(n) for ours, n in fixed):
                raise ValueError(f"it was exported for {node.name} of shape {list(traced.shape)}")
        return given

    def quantizer(self, node: fx.Node, named: dict[str, Any]) -> Any:
        name = quantizer_name(node)
        if all(f"%{user.name}" in self.tensors for user in node.users):
            return None
        if name not in ("quantize_per_tensor", "dequantize_per_tensor"):
            raise QfuseError(
                f"The model applies {name} to an activation. Only a fixed scale for each tensor "
                "can be imported: quantize the float model with qfuse.quantize instead."
            )
        sources = _by_name(node, node.args, node.kwargs)
        scale, zero_point = (
            self.model.numbers.get(str(getattr(sources[key], "target", "")), named[key])
            for key in ("scale", "zero_point")
        )
        grid = Grid.of(scale, zero_point, named["dtype"], named["quant_min"], named["quant_max"])
        x = named["input"]
        if name == "quantize_per_tensor":
            return _Snapped(grid.snap(x), grid)
        if isinstance(x, _Snapped) and x.grid[:3] == grid[:3]:
            # A copy, since each reader may change its own in place.
            return x.values.clone()
        return grid.values(_as_codes(x))


def _as_codes(item: Any) -> Any:
    return item.grid.codes(item.values) if isinstance(item, _Snapped) else item
