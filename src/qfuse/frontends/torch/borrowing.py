"""Captures a large model of tokens without copying its weights, and on only a few tokens."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from qfuse import spill
from qfuse.frontends.torch.copying import evaluation_copy, is_weight
from qfuse.frontends.torch.eager import without_dynamo
from qfuse.frontends.torch.isolation import own_random_numbers
from qfuse.ir import Array, Block, Graph, Kind, Node, Value
from qfuse.ops import build
from qfuse.ops.interpreter import Interpreter, Symbols, array_of, resolved
from qfuse.runtime.executor import Executor
from qfuse.torch_internals import TorchDispatchMode, schema, tree_leaves, tree_map_only

# Primes, so that no other size of the model is taken for a length.
ROWS, TOKENS, DECODED = 2, 23, 19
_HEAVY = 2**19


def is_large(model: nn.Module) -> bool:
    return sum(weight.nbytes for weight in _weights(model)) >= spill.LARGE_BYTES


def few_tokens(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any | None:
    """A corner of the arguments, if they are a batch of tokens, or a decoder's with its source."""
    decoded = {name: item for name, item in kwargs.items() if name.startswith("decoder_")}
    rest = args, {name: item for name, item in kwargs.items() if name not in decoded}
    corner = _corner(rest, TOKENS)
    if "decoder_input_ids" not in decoded:
        return corner
    args, kwargs = corner or tree_map_only(torch.Tensor, lambda t: t[:ROWS] if t.dim() else t, rest)
    own = _corner(decoded, DECODED)
    return own and (args, kwargs | own)


def _corner(arguments: Any, tokens: int) -> Any | None:
    tensors = [leaf for leaf in tree_leaves(arguments) if torch.is_tensor(leaf)]
    if len({tensor.shape for tensor in tensors}) != 1 or any(
        tensor.is_floating_point() or tensor.dim() != 2 for tensor in tensors
    ):
        return None
    # Padding is zeros in a mask, and may be at either end.
    ends = slice(tokens), slice(-tokens, None)
    end = max(ends, key=lambda end: sum(int(t[:ROWS, end].count_nonzero()) for t in tensors))
    return tree_map_only(torch.Tensor, lambda tensor: tensor[:ROWS, end].clone(), arguments)


def borrowing_copy(model: nn.Module, use: Callable[[nn.Module], Any]) -> nn.Module | None:
    """A copy in evaluation mode with the model's own large weights, unless `use` changes one."""
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        return None
    weights = _weights(model)

    def copy() -> nn.Module:
        shared = {id(w): nn.Parameter(w.detach(), requires_grad=False) for w in weights}
        return evaluation_copy(model, shared)

    with _ReadOnly(weights) as guard, torch.no_grad(), without_dynamo(), own_random_numbers():
        try:
            trial = copy()
            for _ in range(2):
                use(trial)
        except Exception:
            # Models fail with every kind of exception, which an ordinary capture then explains.
            return None
    return None if guard.refused else copy()


class FrugalInterpreter(Interpreter):
    """Keeps neither a value that has been read for the last time, nor a spilled weight's pages."""

    def run_nodes(
        self, nodes: tuple[Node, ...], known: dict[Value, Array], symbols: Symbols
    ) -> None:
        done = set()
        for node in nodes:
            if _is_heavy(node, known):
                known[node.output] = _computed_natively(node, known, symbols)
            else:
                super().run_nodes((node,), known, symbols)
            done.add(node)
            for value in node.operands:
                if done.issuperset(value.users):
                    known.pop(value, None)
            if node.operator.has_weight:
                spill.forget_spilled()


def _is_heavy(node: Node, known: Mapping[Value, Array]) -> bool:
    """Whether NumPy would need large temporaries for it, as over the whole window of a sound."""
    fits = node.op in ("attention", "layer_norm") or node.operator.kind is Kind.ELEMENTWISE
    return fits and any(known[v].size >= _HEAVY for v in node.operands if v.data is None)


def _computed_natively(node: Node, known: dict[Value, Array], symbols: Symbols) -> Array:
    arrays = {value: array_of(value, known) for value in node.operands}
    params = {value: Value(value.dtype, array.shape) for value, array in arrays.items()}
    alone = build(node.op, *(v and params[v] for v in node.inputs), **resolved(node, symbols))
    graph = Graph.of(Block([*params.values()], [alone], [alone.output]))
    return Executor(graph).run([*arrays.values()])[0]


def _weights(model: nn.Module) -> list[torch.Tensor]:
    return [
        weight
        for weight in model.parameters()
        if type(weight) is nn.Parameter and weight.is_cpu and weight.layout is torch.strided
        if is_weight(weight)
    ]


class _ReadOnly(TorchDispatchMode):
    """Refuses an operator that would write to one of the weights."""

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.addresses = {weight.untyped_storage().data_ptr() for weight in weights}
        self.refused = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for index, declared in enumerate(schema(func).arguments):
            if declared.alias_info and declared.alias_info.is_write:
                given = args[index] if index < len(args) else kwargs.get(declared.name)
                written = filter(torch.is_tensor, tree_leaves(given))
                self.refused |= any(
                    t.untyped_storage().data_ptr() in self.addresses for t in written
                )
        if self.refused:
            raise RuntimeError("The model writes to a weight.")
        return func(*args, **kwargs)
