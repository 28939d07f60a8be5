"""Keeps PyTorch safe on the inputs that capture makes up by cutting the example."""

from typing import Any

from torch.overrides import TorchFunctionMode


class CheckedBounds(TorchFunctionMode):
    """Refuses offsets and lengths that PyTorch would follow past the end of a tensor."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "").partition(".")[0]
        if name == "_pack_padded_sequence":
            x, lengths, batch_first = args
            if (
                lengths.max() > x.shape[int(batch_first)]
                or len(lengths) != x.shape[not batch_first]
            ):
                raise ValueError("the lengths do not fit the sequences")
        elif "embedding_bag" in name and not _offsets_fit(args, kwargs):
            raise ValueError("the offsets do not fit the ids")
        return func(*args, **kwargs)


def _offsets_fit(args: Any, kwargs: Any) -> bool:
    offsets = args[2] if len(args) > 2 else kwargs.get("offsets")
    if offsets is None:
        return True
    # The function and the operator take the table and the ids in opposite orders.
    count = len(args[args[0].is_floating_point()])
    has_end = args[7] if len(args) > 7 else kwargs.get("include_last_offset")
    ends_well = offsets[-1] == count if has_end else offsets[-1] <= count
    return bool(ends_well and (offsets.diff() >= 0).all())
