"""A model as a function of flat tensors, and its export with chosen sizes free."""

import contextlib
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx, nn

from qfuse.frontends.torch import trees
from qfuse.frontends.torch.borrowing import FrugalInterpreter
from qfuse.frontends.torch.eager import without_dynamo
from qfuse.frontends.torch.errors import NotExportable, summary
from qfuse.frontends.torch.export.packing import traceable_packing
from qfuse.frontends.torch.export.unspecializing import PlainSizes, dynamic_lengths
from qfuse.frontends.torch.isolation import own_random_numbers
from qfuse.frontends.torch.naming import module_names
from qfuse.frontends.torch.replay import replayed_module
from qfuse.frontends.torch.snapshots import Snapshot
from qfuse.frontends.torch.tensors import float_type
from qfuse.frontends.torch.translator import functional, translate
from qfuse.ir import Branch, Fixed, Graph, Signature, Tree
from qfuse.ops import Interpreter
from qfuse.runtime.executor import Executor, run_fallback
from qfuse.spill import Spill
from qfuse.torch_internals import check, export_confined, size_oblivious

# An input's position and one of its axes.
Axis = tuple[int, int]
# Relative errors that rounding explains: in float32, and where the model has 16-bit floats.
_TOLERANCE, COARSE_TOLERANCE = 2e-3, 1e-1


class FlatModel(nn.Module):
    """Calls the model as the example does, on other tensors. Export then meets no user's class."""

    def __init__(
        self,
        model: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        declared: inspect.Signature | None = None,
        borrows: bool = False,
    ) -> None:
        super().__init__()
        self.borrows = borrows
        self.model, self.snapshot = model, Snapshot(model)
        leaves: list[Any] = []
        self.call = trees.describe_call(declared or model.forward, args, kwargs, leaves)
        self.examples = tuple(torch.as_tensor(leaf).detach().cpu() for leaf in leaves)
        given = {parameter.name: parameter.tree for parameter in self.call}
        positional = Branch("tuple", tuple(given.values())[: len(args)])
        named = Branch("dict", tuple(given[name] for name in kwargs), tuple(kwargs))
        self.arguments = Signature((), Branch("tuple", (positional, named)))
        self.names = trees.leaf_names(self.call)
        # Models reshape or index a mask more often than they say that it is as large as its input.
        self.masks = [
            index
            for index, name in enumerate(self.names)
            if index and "attention_mask" in name
            if self.examples[index].shape == self.examples[index - 1].shape
        ]
        self.dtypes: set[torch.dtype] = set()
        self.output_types: list[torch.dtype | None] = []
        # A closure, since export restores whatever `forward` assigns to a module.
        results: list[Tree] = [Fixed(None)]
        self.remember = results.append
        self.result: Callable[[], Tree] = lambda: results[-1]

    def forward(self, *tensors: torch.Tensor) -> tuple[Any, ...]:
        for index in self.masks:
            pairs = zip(tensors[index].shape, tensors[index - 1].shape, strict=True)
            for ours, theirs in pairs:
                check(ours == theirs)
        args, kwargs = self.arguments.unflatten(tensors)
        leaves: list[Any] = []
        with _exporting(self.model) if torch.compiler.is_exporting() else contextlib.nullcontext():
            result = self.model(*args, **kwargs)
        self.remember(trees.describe_result(result, leaves))
        return tuple(leaves)

    def step(self, tensors: Sequence[torch.Tensor]) -> list[Any]:
        """The float model's flat outputs. Whatever the call changes in the model stays changed."""
        # Dynamo remembers sizes across calls. At a second one, 2.13 fails on a conv in `cond`.
        with torch.no_grad(), without_dynamo(), own_random_numbers():
            outputs = self.forward(*(tensor.clone() for tensor in tensors))
        self.output_types = [getattr(output, "dtype", None) for output in outputs]
        # An output may be state that the next call overwrites.
        return [output.clone() if torch.is_tensor(output) else output for output in outputs]

    def run(self, tensors: Sequence[torch.Tensor], calls: int = 1) -> Any:
        """The last result of so many calls, in plain containers. The model does not change."""
        try:
            outputs = [self.step(tensors) for _ in range(calls)][-1]
            return Signature((), self.result()).unflatten(outputs, classes=False)
        finally:
            self.snapshot.restore()

    def executor(self, graph: Graph) -> Interpreter:
        """What runs its graph. Native kernels would pack a copy of borrowed weights."""
        return FrugalInterpreter(graph, run_fallback) if self.borrows else Executor(graph)

    def tolerance(self) -> float:
        """The relative error between the model and its graph that rounding explains."""
        return COARSE_TOLERANCE if self.is_coarse() else _TOLERANCE

    def is_coarse(self) -> bool:
        """Whether the model computes with 16-bit floats, as far as tracing has seen."""
        return bool(self.dtypes & {torch.float16, torch.bfloat16})

    def signature(self, outputs: Sequence[Any]) -> Signature:
        tensors = [x for x in (*self.examples, *outputs) if isinstance(x, torch.Tensor)]
        return Signature(self.call, self.result(), float_type(tensors))


def export(flat: FlatModel, tensors: Sequence[torch.Tensor], free: Collection[Axis]) -> Graph:
    """The model's graph. Of the `free` axes, those stay free that the model does not fix."""
    inputs = tuple(tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors)
    shapes = tuple(
        {axis: torch.export.Dim.AUTO for axis in range(tensor.dim()) if (index, axis) in free}
        for index, tensor in enumerate(inputs)
    )
    with tracing():
        try:
            program = torch.export.export(
                flat, inputs, dynamic_shapes=(shapes,) if free else None, strict=False
            )
        except NotExportable:
            raise
        except Exception as error:
            raise _not_exportable(error) from error
        finally:
            flat.snapshot.restore()
        program = functional(program)
        graph = translate(
            program,
            module_name=_module_namer(program),
            input_names=flat.names,
            copy=False,
            spill=Spill() if flat.borrows else None,
        )
    flat.dtypes |= traced_dtypes(program)
    returned = program.graph.output_node().args[0]
    graph.signature = flat.signature([n.meta["val"] for n in returned if isinstance(n, fx.Node)])
    return graph


@contextlib.contextmanager
def _exporting(model: nn.Module) -> Iterator[None]:
    try:
        with PlainSizes(), traceable_packing(model):
            yield
    except RuntimeError as error:
        # If this kind of error reached export, it would print its partial graph.
        raise _not_exportable(error) from error


def _not_exportable(error: Exception) -> NotExportable:
    return NotExportable(f"torch.export cannot capture it ({summary(error)}).")


def traced_dtypes(program: torch.export.ExportedProgram) -> set[torch.dtype]:
    graphs = [m.graph for m in program.graph_module.modules() if isinstance(m, fx.GraphModule)]
    traced = [node.meta.get("val") for graph in graphs for node in graph.nodes]
    return {item.dtype for item in traced if isinstance(item, torch.Tensor)}


def _module_namer(program: torch.export.ExportedProgram) -> Callable[[fx.Node], str]:
    targets = {spec.arg.name: spec.target for spec in program.graph_signature.input_specs}
    inputs = program.graph.find_nodes(op="placeholder")
    weights = {node: target for node in inputs if (target := targets[node.name])}
    names = module_names(program.graph_module, weights)

    def name(node: fx.Node) -> str:
        replayed = replayed_module(node)
        # Every path starts with the attribute of `FlatModel` that holds the model.
        return names.get(node, "").partition(".")[2] if replayed is None else replayed

    return name


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    """The settings under which PyTorch traces plain operators, with few guards."""
    with torch.no_grad(), dynamic_lengths(), size_oblivious(), export_confined():
        yield
