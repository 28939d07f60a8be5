"""What is fuzzed: load a file, then run it. Only `QfuseError` may come out."""

import contextlib
import math
import random
import zlib
from pathlib import Path

import numpy as np
from support import specimens

from qfuse import format as file
from qfuse import ops, runtime
from qfuse.errors import QfuseError, held_warnings
from qfuse.ir import Branch, Fixed, Guard, Leaf, Node, Parameter, Signature
from qfuse.ir.sizes import call, resolve, symbols_in
from qfuse.ops.interpreter import resolved
from qfuse.runtime.executor import Executor

SAVED = Path(__file__).parents[1] / "tests" / "file"
# The upgrader, 16-bit codes and state.
SAVED_SEEDS = ("version1/loop_int8", "version2/mixed_bits", "version2/stream")
MOST_WORK = 2_000_000
BEYOND_MEMORY = 2**42
MOST_BLOCKS = 30


class TooMuchWork(Exception):
    """A sound model may loop for ever or take hours. That is no finding, so the run is given up."""


class Bounded(Executor):
    blocks_run = 0

    def run_block(self, block, arrays, symbols):
        self.blocks_run += 1
        if self.blocks_run > MOST_BLOCKS:
            raise TooMuchWork
        return super().run_block(block, arrays, symbols)

    def run_control(self, node, arrays, symbols):
        if node.op == "torch":
            resolved(node, symbols)
            raise QfuseError("PyTorch is not what is being fuzzed.")
        return super().run_control(node, arrays, symbols)

    def run(self, arrays):
        # A graph without control flow never reaches `run_nodes`.
        body = self.graph.body
        if not any(node.operator.is_control for node in body.nodes):
            known = dict(zip(body.params, arrays, strict=True))
            _check_work(body.nodes, known, ops.bind_inputs(self.graph, arrays))
        return super().run(arrays)

    def run_nodes(self, nodes, known, symbols):
        _check_work(nodes, known, symbols)
        return super().run_nodes(nodes, known, symbols)


def _check_work(nodes, known, symbols):
    shapes = {value: array.shape for value, array in known.items()}
    with contextlib.suppress(QfuseError):
        for node in nodes:
            _check_node(node, shapes, symbols)


def _check_node(node, shapes, symbols):
    declared = ops.OPERATORS[node.op]
    operands = [value and shapes.get(value, value.shape) for value in node.inputs]
    results = declared.infer(resolved(node, symbols), operands)
    shapes.update(zip(node.outputs, results, strict=True))
    elements = math.prod(filter(None, results[0]))
    if elements > BEYOND_MEMORY:
        raise QfuseError("The planner must refuse this itself, so the run goes on.")
    if max(elements, declared.macs(results[0], *operands) if declared.macs else 0) > MOST_WORK:
        raise TooMuchWork


def seeds():
    """Files that between them have every operator, and every part of the format."""
    graphs = {name: specimens.build(name) for name in specimens.SPECIMENS}
    graph = graphs["signature"] = specimens.build("encoder_int8")
    batch = Branch("dict", (Leaf(0), Branch("list", (Leaf(1), Fixed(None)))), ("ids", 3))
    parameters = (Parameter("batch", batch), Parameter("top", Fixed(5), keyword_only=True))
    graph.signature = Signature(parameters, Branch("record", (Leaf(1), Fixed("")), ("a", "b")))
    graph.guards = (Guard(call("le", specimens.T, 12), "t <= 12"),)
    graph.metadata = {"labels": {0: "cat"}, "pair": (1, [math.inf]), "table": np.arange(3)}
    body = graphs.setdefault("fallback", specimens.build("mobile_int8")).body
    seen = ops.build("observe", body.results[0], site=0)
    attrs = {"target": "aten.tan.default", "args": (("tensor", 0),), "kwargs": ()}
    fallback = Node("torch", [seen.output], [seen.output.like()], attrs)
    body.insert_before(body.end, seen, fallback)
    body.results = fallback.outputs
    files = {name: file.to_bytes([graph]) for name, graph in graphs.items()}
    return files | {
        name.replace("/", "_"): (SAVED / f"{name}.qf").read_bytes() for name in SAVED_SEEDS
    }


def inputs_for(graph, rng):
    params = graph.body.params
    names = sorted(symbols_in(tuple(param.shape for param in params)))
    sizes = {name: rng.choice([0, 1, 1, 2, 2, 3, 3, 4, 5, 5, 6, 7, 8, 9, 11, 17]) for name in names}
    for param in params:
        shape = [max(size, 0) for size in resolve(param.shape, sizes)]
        if math.prod(filter(None, shape)) > MOST_WORK:
            raise TooMuchWork
        if param.is_float:
            pool = [rng.gauss(0, 1) for _ in range(13)]
            extreme = [math.inf, -math.inf, 3e38, -3e38, 1e-45]
        else:
            pool = [rng.randint(1, 4) for _ in range(7)]
            extreme = [0, -1, 9, 2**31, -(2**63), 2**63 - 1]
        pool += rng.choices(extreme, k=2) if rng.random() < 0.25 else []
        numbers = np.array(rng.sample(pool, len(pool)))
        with np.errstate(all="ignore"):
            numbers = numbers.astype(param.dtype.replace("bfloat", "float"))
        yield np.resize(numbers, shape[::-1]).T if rng.random() < 0.2 else np.resize(numbers, shape)


def load_and_run(data):
    """How far the file got: "refused", "loaded" or "ran"."""
    try:
        graphs, _ = file.from_bytes(data)
    except QfuseError:
        return "refused"
    rng = random.Random(zlib.crc32(data))
    try:
        for graph in graphs:
            isa, threads = rng.choice(runtime.isas()), rng.choice([1, 1, 1, 2])
            # Isolated buffers show a sanitizer each overrun, but leave the arena untried.
            executor = Bounded(graph, threads=threads, isa=isa, isolate=rng.random() < 0.8)
            with held_warnings():  # Extreme inputs are far outside the calibrated ranges.
                outputs = executor.run(list(inputs_for(graph, rng)))
            graph.signature.unflatten(outputs, classes=False)
    except (QfuseError, TooMuchWork):
        return "loaded"
    return "ran"
