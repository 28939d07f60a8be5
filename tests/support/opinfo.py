"""Runs PyTorch's own operator samples through capture, a file and the kernels.

In `tests`, `python -m support.opinfo 1` tries every operator, and `0.1` a seeded tenth of them.
"""

import random
import re
import sys
import warnings
from dataclasses import dataclass

import numpy as np
import torch
from support.capturing import Function, fixed_capture, reloaded
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from qfuse import QfuseError
from qfuse.runtime.executor import Executor

# Their results are random or unwritten memory, or they need other than dense CPU tensors.
UNDETERMINED = re.compile(
    r"empty|rand|dropout|lowrank|resize|fractional|multi_head|rrelu|bernoulli|cauchy|exponential$"
    r"|geometric|^(log_)?normal$|multinomial|uniform|^_refs|^torch.ops|sparse|jiterator|chalf|partial_views"
)


@dataclass
class Outcome:
    """`verdict` is native, fallback, refused, unloadable or wrong."""

    verdict: str
    detail: str = ""


def operators():
    return [op for op in op_db if not UNDETERMINED.search(op.full_name)]


def samples(op, dtype, count, seed=0):
    """A seeded choice among the operator's samples that hold a dense tensor."""
    # Integers tie, and PyTorch does not say which of equal elements these pick.
    has_ties = op.name in ("topk", "kthvalue", "median") and not dtype.is_floating_point
    if has_ties or not op.supports_dtype(dtype, "cpu"):
        return []
    torch.manual_seed(seed)
    found = [s for s in op.sample_inputs("cpu", dtype) if _is_dense(s)]
    return random.Random(seed).sample(found, min(count, len(found)))


def _is_dense(sample):
    tensors = [x for x in tree_leaves((sample.input, sample.args)) if torch.is_tensor(x)]
    return bool(tensors) and all(x.layout == torch.strided for x in tensors)


def as_model(function, calls):
    """One model that makes all the calls, and the tensors that it takes."""
    leaves, structure = tree_flatten([((s.input, *s.args), s.kwargs) for s in calls])
    places = [i for i, leaf in enumerate(leaves) if torch.is_tensor(leaf)]

    def forward(*tensors):
        given = dict(zip(places, tensors, strict=True))
        filled = tree_unflatten([given.get(i, x) for i, x in enumerate(leaves)], structure)
        return tree_leaves([function(*args, **kwargs) for args, kwargs in filled])

    return Function(forward), [leaves[i].detach().contiguous().clone() for i in places]


def outcome(function, calls):
    model, tensors = as_model(function, calls)
    with warnings.catch_warnings(action="ignore"):
        expected = [x for x in model(*(t.clone() for t in tensors)) if torch.is_tensor(x)]
        try:
            graph = fixed_capture(model, tensors)
            actual = Executor(graph, threads=1).run([_array(tensor) for tensor in tensors])
        except QfuseError as error:
            return Outcome("refused", str(error))
    for ours, theirs in zip(actual, map(_array, expected), strict=len(expected) == len(actual)):
        if problem := _difference(ours, theirs):
            return Outcome("wrong", problem)
    targets = " ".join(sorted({n.attrs["target"] for n in graph.walk() if n.op == "torch"}))
    try:
        reloaded(graph)
    except QfuseError as error:
        return Outcome("unloadable", f"{targets}: {error}")
    return Outcome("fallback" if targets else "native", targets)


def _array(tensor):
    tensor = tensor.float() if tensor.is_floating_point() else tensor
    return (tensor.cfloat() if tensor.is_complex() else tensor).to_dense().numpy(force=True)


def _difference(ours, theirs):
    if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
        return f"{ours.dtype}{ours.shape}, not {theirs.dtype}{theirs.shape}"
    same = ours == theirs
    if theirs.dtype.kind in "fc":
        typical = np.abs(theirs[np.isfinite(theirs)]).mean() if np.isfinite(theirs).any() else 0
        same = np.isclose(ours, theirs, rtol=2e-5, atol=2e-5 * typical + 1e-7, equal_nan=True)
    return "" if same.all() else f"{ours[~same][:3]}, not {theirs[~same][:3]}"


def main(share):
    for op in operators():
        if random.Random(op.full_name).random() < share:
            for dtype in (torch.float32, torch.uint8):
                if calls := samples(op, dtype, 3):
                    result = outcome(op.op, calls)
                    print(result.verdict, op.full_name, dtype, *result.detail.split(), flush=True)


if __name__ == "__main__":
    main(float(sys.argv[1]))
