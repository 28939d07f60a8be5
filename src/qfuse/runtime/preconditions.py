"""What some PyTorch operators take on trust. Otherwise they read or write past their buffers."""

from collections.abc import Callable, Mapping
from typing import Any

Arguments = Mapping[str, Any]

_GATES = {"lstm": 4, "gru": 3, "rnn_relu": 1, "rnn_tanh": 1}


def check(name: str, given: Arguments) -> None:
    """Raises `ValueError` unless the arguments, by name, are safe for the ATen operator."""
    if name in _GATES and "input" in given and not _recurrent_fits(_GATES[name], given):
        raise ValueError("the state or the weights do not fit the input")
    if name in _CONDITIONS and not _CONDITIONS[name](given):
        raise ValueError("its operands do not fit together")


def _recurrent_fits(gates: int, given: Arguments) -> bool:
    x, weights, layers = given["input"], given["params"], given["num_layers"]
    states = list(given["hx"]) if gates == 4 else [given["hx"]]
    if not (x.dim() == 3 and 0 < layers <= len(weights) and len(states) == 1 + (gates == 4)):
        return False
    directions, narrow, hidden = (
        1 + bool(given["bidirectional"]),
        *(states[i].shape[-1] for i in (0, -1)),
    )
    leading = (layers * directions, x.shape[0 if given["batch_first"] else 1])
    expected: list[tuple[int, ...]] = [(*leading, size) for size in (narrow, hidden)[: len(states)]]
    for index in range(layers * directions):
        features = x.shape[2] if index < directions else narrow * directions
        expected += [(gates * hidden, features), (gates * hidden, narrow)]
        expected += [(gates * hidden,)] * (2 * bool(given["has_biases"]))
        expected += [(narrow, hidden)] * (narrow != hidden)
    tensors = [*states, *weights]
    return [t.shape for t in tensors] == expected and {t.dtype for t in tensors} == {x.dtype}


def _one_for_each_channel(given: Arguments) -> bool:
    x, statistics = given["input"], [given.get(key) for key in ("running_mean", "running_var")]
    terms = [t for t in (given.get("weight"), given.get("bias"), *statistics) if t is not None]
    has_statistics = given.get("training") or all(t is not None for t in statistics)
    fits = all((t.shape, t.dtype) == (x.shape[1:2], x.dtype) for t in terms)
    return bool(x.dim() > 1 and x.numel() and has_statistics and fits)


def _pivots_within(factors: Any, pivots: Any) -> bool:
    """Pivots count rows from 1."""
    shape = (*factors.shape[:-2], min(factors.shape[-2:]))
    return bool(pivots.shape == shape and ((pivots >= 1) & (pivots <= factors.shape[-2])).all())


def _lu_pivots(given: Arguments) -> bool:
    if "LU" in given:
        return _pivots_within(given["LU"], given["pivots"])
    return _pivots_within(given["LU_data"], given["LU_pivots"])


def _ldl_pivots(given: Arguments) -> bool:
    """A 2 by 2 block has two negative pivots side by side."""
    pivots = given["pivots"]
    negative = pivots < 0
    half_open = negative.cumsum(-1) % 2 == 1
    is_paired = not (half_open & ~negative).any() and not half_open[..., -1:].any()
    return is_paired and _pivots_within(given["LD"], pivots.abs())


def _segments_within(given: Arguments) -> bool:
    data, has_offsets = given["data"], given.get("offsets") is not None
    bounds = given["offsets" if has_offsets else "lengths"]
    axis = bounds.dim() - 1
    if (
        given.get("axis", 0) not in (axis, axis - data.dim())
        or bounds.shape[:-1] != data.shape[:axis]
    ):
        return False
    ends = bounds if has_offsets else bounds.long().cumsum(-1)
    inside = all(((n >= 0) & (n <= data.shape[axis])).all() for n in (bounds, ends))
    return bool(inside and (ends.diff() >= 0).all())


def _bags_within(given: Arguments) -> bool:
    """Offsets rise to at most the number of indices, and make at least one bag."""
    offsets, indices = given["offsets"], given["indices"]
    if offsets.dim() != 1 or len(offsets) <= bool(given.get("include_last_offset")):
        return False
    return bool(offsets[0] == 0 and (offsets.diff() >= 0).all() and offsets[-1] <= indices.numel())


def _lengths_within(given: Arguments) -> bool:
    x, lengths, time = given["input"], given["lengths"], int(given["batch_first"])
    if x.dim() < 2 or lengths.shape != (x.shape[1 - time],):
        return False
    return bool((lengths <= x.shape[time]).all())


def _fractions(given: Arguments) -> bool:
    samples, x, rank = given["random_samples"], given["self"], len(given["kernel_size"])
    images = x.shape[0] if x.dim() == rank + 2 else 1
    fits = samples.shape == (images, x.shape[-rank - 1], rank) and samples.dtype == x.dtype
    return bool(fits and ((samples >= 0) & (samples < 1)).all())


_CONDITIONS: dict[str, Callable[[Arguments], bool]] = {
    "_batch_norm_with_update_functional": _one_for_each_channel,
    "native_batch_norm": _one_for_each_channel,
    "_native_batch_norm_legit": _one_for_each_channel,
    "_native_batch_norm_legit_functional": _one_for_each_channel,
    "_native_batch_norm_legit_no_training": _one_for_each_channel,
    "embedding_bag": _bags_within,
    "_embedding_bag": _bags_within,
    "_embedding_bag_forward_only": _bags_within,
    "_pack_padded_sequence": _lengths_within,
    "lu_solve": _lu_pivots,
    "lu_unpack": _lu_pivots,
    "linalg_lu_solve": _lu_pivots,
    "linalg_ldl_solve": _ldl_pivots,
    "segment_reduce": _segments_within,
    "fractional_max_pool2d": _fractions,
    "fractional_max_pool3d": _fractions,
}
