"""TorchScript with `quantized::` operators, run on floats that remember their grid."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from qfuse.errors import held_warnings
from qfuse.frontends.torch.quantized import legacy_operators
from qfuse.frontends.torch.quantized.grids import Grid
from qfuse.frontends.torch.quantized.legacy_operators import grid_of, on_grid, snapped
from qfuse.frontends.torch.quantized.weights import Weights
from qfuse.frontends.torch.script.interpreter import Frame, ScriptedModule
from qfuse.frontends.torch.script.program import Statement, Submodule
from qfuse.torch_internals import outside_tracing, schema, tree_leaves, tree_map

# TorchScript numbers its dtypes.
_DTYPES = {12: torch.qint8, 13: torch.quint8, 14: torch.qint32}
_READ_NUMBERS = frozenset({"Float", "FloatImplicit", "Int", "IntImplicit", "quantize_per_tensor"})
# These round to a grid of their own, whatever their input's.
_FIXED = {"sigmoid": (1 / 256, 0), "hardsigmoid": (1 / 256, 0), "tanh": (2 / 256, 128)}


class LegacyModel(ScriptedModule):
    """`input_grids` has, for each tensor of a call, its grid if the script takes it quantized."""

    def __init__(self, script: torch.jit.ScriptModule) -> None:
        weights = Weights()
        # Conversion leaves each quantized layer in training mode, which means nothing to it.
        with contextlib.nullcontext() if getattr(script, "training", False) else held_warnings():
            super().__init__(script, type("Frame", (_Frame,), {"weights": weights}))
        self.weights = weights
        self.input_grids: list[Grid | None] = []
        for name, buffer in list(self.named_buffers()):
            setattr(self, name, buffer.dequantize() if buffer.is_quantized else buffer)

    def replay(self, arguments: Mapping[str, Any]) -> Any:
        grids = iter(self.input_grids)

        def enter(item: Any) -> Any:
            grid = next(grids, None) if isinstance(item, torch.Tensor) else None
            return item if grid is None else snapped(item, grid)

        return super().replay(tree_map(enter, dict(arguments)))


class _Frame(Frame):
    weights: Weights

    def attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, Submodule) and name != "training":
            held = owner.attribute(name)
            if isinstance(held, torch.Tensor) and held.is_quantized:
                key = f"%{owner.qualified(name)}"
                if key not in self.state:
                    self.state[key] = _constant(held)
                return self.state[key]
            is_parameter = "scale" in name or "zero_point" in name
            if is_parameter and isinstance(held, torch.Tensor) and held.numel() == 1:
                with outside_tracing():
                    return held.item()
        return super().attribute(owner, name)

    def execute(self, statement: Statement, args: list[Any]) -> Sequence[Any]:
        namespace, _, name = statement.kind.partition("::")
        if statement.kind == "prim::Constant" and torch.is_tensor(statement.attrs["value"]):
            return [_constant(statement.attrs["value"])]
        if namespace == "quantized":
            return [legacy_operators.apply(name, args, self.weights)]
        if name in _READ_NUMBERS:
            args = [getattr(item, "_qfuse_number", item) for item in args]
        grid = _first_grid(name, args)
        match name:
            case "quantize_per_tensor":
                return [snapped(args[0], Grid.of(args[1], args[2], _DTYPES[args[3]]))]
            case "dequantize":
                return [tree_map(torch.clone, args[0])]
            case "_empty_affine_quantized":
                size, dtype, *_, scale, zero_point, _ = args
                return [on_grid(torch.zeros(size), Grid.of(scale, zero_point, _DTYPES[dtype]))]
            case "is_quantized":
                return [grid is not None]
            case "q_scale" if grid:
                return [grid.scale]
            case "q_zero_point" if grid:
                return [grid.zero_point - grid.offset]
            case "int_repr" if grid:
                return [grid.codes(args[0])]
            case "dtype" if grid:
                return [12 if grid.offset else 13]
        if name.startswith(("quantize_", "quantized_", "_make_per_")):
            raise legacy_operators.unsupported(statement.kind)
        results = super().execute(statement, args)
        if grid is None or namespace != "aten":
            return results
        if name == "copy_":
            grid = grid_of(args[1]) or grid
        return list(tree_map(lambda item: _result(item, name, statement, grid), list(results)))


def _first_grid(name: str, args: list[Any]) -> Grid | None:
    """The grid that an ATen operator's result takes."""
    first = args[0] if args else None
    return grid_of(tree_leaves(first)[0] if name in ("cat", "concat", "stack") else first)


def _result(item: Any, name: str, statement: Statement, grid: Grid) -> Any:
    if not (isinstance(item, torch.Tensor) and item.is_floating_point()):
        return item
    if fixed := _FIXED.get(name.removesuffix("_")):
        grid = grid._replace(scale=fixed[0], zero_point=fixed[1])
    returns = schema(statement.op).returns if statement.op else []
    aliasing = [result.alias_info for result in returns if result.alias_info]
    if "dropout" in name or name == "relu_" or (aliasing and not aliasing[0].is_write):
        return on_grid(item, grid)
    return legacy_operators.stored(item, item, grid) if aliasing else snapped(item, grid)


def _constant(tensor: torch.Tensor) -> torch.Tensor:
    """A float copy. Tracing hides its elements, so it is told its grid, or its one number."""
    with outside_tracing():
        values = tensor.dequantize() if tensor.is_quantized else tensor.detach().cpu()
        per_tensor = tensor.is_quantized and tensor.qscheme() is torch.per_tensor_affine
        grid = Grid.of_tensor(tensor) if per_tensor else None
        number = values.item() if values.numel() == 1 and not tensor.is_quantized else None
    copy = values.clone()
    if number is not None:
        copy._qfuse_number = number  # type: ignore[attr-defined]
    return copy if grid is None else on_grid(copy, grid)
