"""Moves int8 layers to the kernels that a C compiler specializes for their shapes."""

from typing import Any

import numpy as np

from qfuse.export.c.steps import PreparedStep
from qfuse.runtime.planning.arena import round_up
from qfuse.runtime.planning.steps import Fields, code
from qfuse.runtime.planning.views import View

# PAIRS_MR and FIXED_DEPTHWISE_PAIRS in C.
_TILE_ROWS, _DEPTHWISE_PAIRS = 4, 32
_GAINS = 3  # Their place among a panel's terms.
# Both kernels are faster with more scratch. They take this much at most, if less will do.
GENEROUS_SCRATCH = 6144
_DEPTHWISE_SCRATCH = 2048


def specialized(step: PreparedStep, scratch: int) -> PreparedStep:
    """The step on a fixed kernel if one suits it, within `scratch` bytes where it can."""
    if step.kernel in ("gemm", "depthwise") and _has_extreme_gains(step.fields["epilogue"]):
        return step
    if step.kernel == "gemm" and _suits_gemm(step.fields):
        return _gemm(step, scratch)
    if step.kernel == "depthwise" and _suits_depthwise(step.fields):
        return _depthwise(step, min(scratch, _DEPTHWISE_SCRATCH))
    return step


def shape_of(fields: Fields) -> dict[str, Any]:
    """What a fixed kernel is compiled for. Layers that differ only in the rest share their code."""
    shape: dict[str, Any] = {
        name: 0 if isinstance(value, View) else shape_of(value) if type(value) is dict else value
        for name, value in fields.items()
    }
    return shape | {name: shape[name] | {"scale": 0} for name in ("x", "y") if name in shape}


def _has_extreme_gains(epilogue: Fields) -> bool:
    """Whether a subnormal number could change a code. Helium takes those for zero."""
    if not epilogue["bounded"]:
        return False
    gains = np.abs(epilogue["channels"].array()[..., _GAINS, :].view(np.float32))
    return bool(((gains > 2.0**40) | ((gains > 0) & (gains < 2.0**-120))).any())


def works_in_place(step: PreparedStep) -> bool:
    """Whether a step's output may start where its input does.

    The fixed depthwise kernel has read an input line before it writes the output line of the same
    number, which must not reach further.
    """
    if step.kernel != "depthwise" or not specialized(step, 0).fixed:
        return False
    x, epilogue, w = (step.fields[name] for name in ("x", "epilogue", "window"))
    y, residual = epilogue["y"], epilogue["residual"]["data"]
    smaller = w["out_width"] <= w["width"] and w["out_height"] <= w["height"]
    aligned = (
        x["pitch"] == y["pitch"] == w["channels"] and x["data"].offset == y["data"].offset == 0
    )
    added = residual and residual.buffer is x["data"].buffer
    return bool(smaller and aligned and w["top"] < lines_read(w, 1) and not added)


def _suits_gemm(fields: Fields) -> bool:
    x, epilogue = fields["x"], fields["epilogue"]
    bytes_ = x["type"] == code("uint8") and epilogue["gemm_type"] == code("u8s8")
    layer = fields["weights"].buffer.data is not None and not fields["group_rows"]
    layer = layer and not (fields["nibbles"]["terms"] or fields["overlay"])
    return bool(bytes_ and layer and fields["k"] and epilogue["code_bias"] == -x["zero_point"])


def _gemm(step: PreparedStep, scratch: int) -> PreparedStep:
    fields = step.fields
    window = 4 * fields["k"] if fields["im2col_bytes"] else 0
    tile = 8 * _TILE_ROWS * fields["k"]
    tiled = fields["rows"] >= _TILE_ROWS and tile + window <= scratch
    return _fixed(step, _TILE_ROWS if tiled else 1, tile * tiled + window)


def _suits_depthwise(fields: Fields) -> bool:
    w = fields["window"]
    small = w["kernel_height"] * round_up(w["kernel_width"], 2) <= 2 * _DEPTHWISE_PAIRS
    plain = small and w["dilation_x"] == 1 and w["left"] >= 0
    # Its scratch holds whole lines, which those of a long signal would make too large.
    return bool(
        plain
        and fields["epilogue"]["bounded"]
        and 2 * _span(w) * lines_read(w, 1) <= GENEROUS_SCRATCH
    )


def _span(w: Fields) -> int:
    read = (w["out_width"] - 1) * w["stride_x"] + round_up(w["kernel_width"], 2)
    return int(round_up(max(w["left"] + w["width"], read), 2))


def lines_read(w: Fields, lines: int) -> int:
    """The input lines under so many output lines of a window, with any padding."""
    return int((lines - 1) * w["stride_y"] + (w["kernel_height"] - 1) * w["dilation_y"] + 1)


def _depthwise(step: PreparedStep, scratch: int) -> PreparedStep:
    w = step.fields["window"]
    span = _span(w)
    # Helium's lines are twice as long.
    room = min(scratch // (2 * span), 2 * lines_read(w, w["out_height"]) + w["stride_y"])
    lines = max((room - lines_read(w, 1)) // w["stride_y"] + 1, 1)
    return _fixed(step, lines, 2 * span * lines_read(w, lines), span=span)


def _fixed(step: PreparedStep, row_block: int, scratch: int, **fields: int) -> PreparedStep:
    grid = dict.fromkeys(step.fields["grid"], 0) | {"row_block": row_block}
    changed = {**step.fields, **fields, "grid": grid}
    return step._replace(fields=changed, tasks=min(step.tasks, 1), scratch=scratch, fixed=True)
