"""Small ONNX models in the standard's text form, and ONNX Runtime as the judge of their meaning."""

import collections

import numpy as np
import onnxruntime
from onnx import numpy_helper, parser

from qfuse.api.onnx import float_model


def model(text, opset=17, **weights):
    """`text` is a graph. A weight is an array, or the shape of one to fill with seeded noise."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1, "local": 1]>'
    proto, rng = parser.parse_model(f"{header} graph {text}"), np.random.default_rng(0)
    for name, array in weights.items():
        if isinstance(array, tuple):
            array = np.float32(rng.standard_normal(array) / np.sqrt(np.prod(array[1:]) or 1))
        proto.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    return proto


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def listed(result):
    return list(result) if isinstance(result, tuple) else [result]


def expected(proto, *inputs):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    names = [spec.name for spec in session.get_inputs()]
    return session.run(None, dict(zip(names, map(np.asarray, inputs), strict=True)))


def agrees(proto, *batches, tolerance=1e-5):
    """Imports a model on its first batch, and holds it to ONNX Runtime on all. Returns it."""
    batches = [batch if isinstance(batch, tuple) else (batch,) for batch in batches]
    imported = float_model(proto, batches[0])
    for batch in batches:
        for actual, wanted in zip(listed(imported(*batch)), expected(proto, *batch), strict=True):
            np.testing.assert_allclose(actual, wanted, 10 * tolerance, tolerance, strict=True)
    return imported


def steps(imported, stage="fused"):
    """How often each operator stands in the graph, views aside."""
    nodes = imported.graphs[stage].walk()
    return dict(collections.Counter(node.op for node in nodes if not node.operator.is_view))


def small_network():
    return model(
        """(float[N,3,H,W] image, float[N,4] extra) => (float[N,4] scores, float[N,16,?,?] map) {
            a = Conv<pads = [1,1,1,1]>(image, w1, b1)
            b = Relu(a)
            c = Conv<pads = [1,1,1,1]>(b, w2)
            d = Add(c, b)
            map = Relu(d)
            e = GlobalAveragePool(map)
            f = Flatten(e)
            g = Gemm<transB = 1>(f, w3)
            scores = Add(g, extra)
        }""",
        w1=(16, 3, 3, 3),
        b1=(16,),
        w2=(16, 16, 3, 3),
        w3=(4, 16),
    )


def network_batch(seed, count=4, side=12):
    return {"image": noise(count, 3, side, side, seed=seed), "extra": noise(count, 4, seed=seed)}
