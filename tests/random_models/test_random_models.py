"""Random models keep their float result through every rewrite, and run natively as in reference.

For any number of them: `python tests/random_models/test_random_models.py 2000 --log seeds.log`.
"""

import argparse
import sys
import traceback
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[1]))

from support.random_models import RandomModel

import qfuse
from qfuse import format as file
from qfuse import ops
from qfuse.api.prepared import PreparedModule
from qfuse.frontends.torch import capture, translate
from qfuse.quantization import is_int8
from qfuse.quantization.steps import steps
from qfuse.runtime import isas
from qfuse.runtime.executor import Executor, run_fallback

# Sums of floats, which kernels may add up in another order than the reference.
FLOAT_SUMS = {
    *ops.WEIGHTED, "matmul", "attention", "softmax", "layer_norm", "layer_norm_rows", "mean",
    "sum", "avg_pool", "adaptive_avg_pool",
}  # fmt: skip


def relative_error(wanted, got):
    """The root mean square error, as a share of the root mean square."""
    error, size = (np.sqrt(np.mean(np.square(a, dtype=float))) for a in (got - wanted, wanted))
    return error / (size + 0.01)


def assert_near(expected, actual, shares, what):
    """`shares` is the most relative error, for all outputs or for each."""
    shares = np.broadcast_to(shares, len(expected))
    for index, (wanted, got, share) in enumerate(zip(expected, actual, shares, strict=True)):
        assert got.shape == wanted.shape, f"{what}: output {index} has another shape"
        error = relative_error(wanted, got)
        assert error <= share, f"{what}: output {index} is {error:.2g} off, above {share:.2g}"


def reference(graph, x):
    return ops.Interpreter(graph, run_fallback).run([x.numpy()])


@torch.no_grad()
def check(seed, *, dynamic_sizes):
    """Capture with dynamic sizes takes several times as long as all the rest."""
    model = RandomModel(seed)
    x = model.example
    captured = (
        capture(model, (x,)) if dynamic_sizes else translate(torch.export.export(model, (x,)))
    )
    prepared = PreparedModule(captured, qfuse.Recipe(**model.recipe(seed)), threads=1)
    calibration = [torch.randn_like(x) for _ in range(32)]
    for batch in calibration:
        prepared(batch)
    graphs = prepared.convert(threads=1).graphs
    observed = prepared.compilation.observe([x.numpy()])
    for graph in (*graphs.values(), prepared.graph):
        ops.verify(graph)

    expected = [output.numpy() for output in model(x)]
    assert_near(expected, reference(graphs["captured"], x), 1e-4, "captured")
    assert_near(expected, reference(graphs["fused"], x), 1e-4, "fused")
    assert_near(expected, observed, 1e-4, "native float")
    lowered = graphs["lowered"]
    assert_near(reference(graphs["qdq"], x), reference(lowered, x), 0.05, "lowered against Q/DQ")
    # Some random models magnify any rounding, so each is held to what plain rounding does to it.
    pairs = zip(expected, model.rounded(x, calibration), strict=True)
    shares = [0.01 + 2 * relative_error(wanted, rounded.numpy()) for wanted, rounded in pairs]
    assert_near(expected, reference(lowered, x), shares, "int8 against float")

    floats = [n for n in steps(lowered.body) if not is_int8(n) and not n.operator.is_conversion]
    assert all(node.reason for node in floats)
    # The last bit of a float sum can flip a code after it.
    share = 0.02 if FLOAT_SUMS & {node.op for node in floats} else 0
    (loaded,), _ = file.from_bytes(file.to_bytes([lowered]))
    other = torch.randn(seed % 3 + 1 if dynamic_sizes else len(x), *x.shape[1:]) * 1.5
    results = [Executor(loaded, threads=1, isa=isa).run([other.numpy()]) for isa in isas()]
    assert_near(reference(lowered, other), results[0], share, "native against reference")
    for result in results[1:]:
        assert_near(results[0], result, 0, "one instruction set against another")


@pytest.mark.filterwarnings("ignore::qfuse.QfuseWarning", "ignore::UserWarning")
@pytest.mark.parametrize(
    "seed", [*range(18), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(18, 36))]
)
def test_random_model(seed):
    check(seed, dynamic_sizes=seed % 6 == 0)


def main():
    parser = argparse.ArgumentParser(description="Checks the models of seeds 0 to COUNT - 1.")
    parser.add_argument("count", type=int)
    parser.add_argument(
        "--dynamic-every", type=int, default=10, metavar="N", help="with dynamic sizes"
    )
    parser.add_argument("--log", type=Path, help="lists the seeds that pass, to resume from")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    passed = options.log.read_text().split() if options.log and options.log.exists() else []
    failures = 0
    for seed in sorted(set(range(options.count)) - set(map(int, passed))):
        try:
            check(seed, dynamic_sizes=seed % options.dynamic_every == 0)
        except Exception as error:
            failures += 1
            place = traceback.extract_tb(error.__traceback__)[-1]
            print(
                f"{seed}: {error!r:.300} at {Path(place.filename).name}:{place.lineno}", flush=True
            )
        else:
            if options.log:
                with options.log.open("a") as log:
                    print(seed, file=log)
    print(f"{options.count - failures} of {options.count} models pass.")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
