"""ONNX's own node tests, run through import and the native float kernels."""

import importlib
import pkgutil
import warnings

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case import node as node_cases

from qfuse.api.onnx import float_model
from qfuse.frontends.onnx.builder import TRANSLATIONS
from qfuse.frontends.onnx.files import walk
from qfuse.frontends.onnx.tensors import HELD_AS
from qfuse.frontends.onnx.versions import EXPANDED, qualified


def collect(modules=None):
    """The cases of these modules of the onnx package, or all. Importing one makes its cases."""
    state = np.random.get_state()
    np.random.seed(0)
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        if modules is None:
            node_cases.collect_testcases(None)
        # Some releases call a module `if`, and others `if_`.
        present = {m.name.rstrip("_"): m.name for m in pkgutil.iter_modules(node_cases.__path__)}
        for name in modules or ():
            importlib.import_module(f"{node_cases.__name__}.{present[name.rstrip('_')]}")
    np.random.set_state(state)
    return [case for case in node_cases._NodeTestCases if case.model]


def is_claimed(model):
    """Whether qfuse lists all of the model's operators, and the types of its inputs and outputs."""
    types = [info.type for info in (*model.graph.input, *model.graph.output)]
    if not all(kind.HasField("tensor_type") for kind in types):
        return False
    dtypes = [onnx.helper.tensor_dtype_to_np_dtype(kind.tensor_type.elem_type) for kind in types]
    operators = {qualified(node) for node in walk(model.graph)}
    return all(d.name in HELD_AS for d in dtypes) and operators <= {*TRANSLATIONS, *EXPANDED}


def _arrays(items):
    return [numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in items]


def check(model, data_sets, rtol, atol):
    for inputs, outputs in data_sets:
        inputs, outputs = _arrays(inputs), _arrays(outputs)
        imported = float_model(model, tuple(inputs))
        results = imported(*inputs)
        results = results if isinstance(results, tuple) else (results,)
        for actual, expected in zip(results, map(np.asarray, outputs), strict=True):
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
            if HELD_AS[expected.dtype.name] != "float32":
                np.testing.assert_array_equal(actual.astype(np.int64), expected.astype(np.int64))
                continue
            # The expected results were rounded to the narrow type at each step, and ours only once.
            narrow = {"float16": 2**-9, "bfloat16": 2**-6}.get(expected.dtype.name, 0)
            actual, expected = actual.astype(np.float64), expected.astype(np.float64)
            # Nor can float32 sum large terms to a zero that is exact.
            rounding = 2**-23 * np.abs(expected[np.abs(expected) < 1e4]).max(initial=8)
            np.testing.assert_allclose(
                actual, expected, max(rtol, narrow), max(atol, narrow, rounding)
            )
