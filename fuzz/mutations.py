"""Changes a `.qf` file at one of three levels, and gives it a right checksum again.

Changed bytes try the container, changed JSON the decoder. Both seldom leave a valid graph, so the
third level edits the graph and infers its types again, which reaches the planner and the kernels.
"""

import contextlib
import copy
import io
import json
import math
import zlib

import numpy as np

from qfuse import format as file
from qfuse import ops
from qfuse.errors import QfuseError
from qfuse.format import container
from qfuse.format.encode import encode
from qfuse.ir import ChannelQuantParams, QuantParams, Size, constant, symbol
from qfuse.ir.sizes import call

SMALL = (0, 1, 1, 2, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 33, -1, -2)
LARGE = (255, 256, 2**15, 2**16 + 1, 2**30, 2**31 - 1, -(2**31) + 1, 2**31, 2**63 - 1, 2**64)
FLOATS = (0.0, -0.0, 0.5, -1.0, 3.0, 1e-45, 1e-36, 1e36, 3e38, 1e300, math.inf, -math.inf, math.nan)
WORDS = (
    *ops.DTYPES,
    *ops.FUNCTIONS,
    "int8",
    "constant",
    "reflect",
    "replicate",
    "circular",
    "",
    "n",
)


def mutate(data, rng, change_bytes=None):
    """`change_bytes` is a fuzzer's own mutator."""
    level = rng.random()
    # A mutation may trip over what an earlier one left. Then the bytes change instead.
    with contextlib.suppress(Exception), np.errstate(all="ignore"):
        if level < 0.7:
            return _mutate_graph(data, rng)
        if level < 0.92:
            return _mutate_document(data, rng)
    return with_checksum(change_bytes(data) if change_bytes else _flip(data, rng))


def _flip(data, rng):
    place = rng.randrange(len(data))
    return (
        data[:place] + bytes([rng.choice([rng.randrange(256), *b"0123456789"])]) + data[place + 1 :]
    )


def with_checksum(data):
    with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
        head = 8 + int.from_bytes(data[:8], "little")
        start = head + json.loads(data[8:head])[container.CHECKSUM]["data_offsets"][0]
        checksum = zlib.crc32(data[:start] + data[start + 4 :])
        return data[:start] + checksum.to_bytes(4, "little") + data[start + 4 :]
    return data


def _integer(rng):
    return rng.choice(SMALL if rng.random() < 0.85 else LARGE)


def _places(item):
    """Every (container, key) in a JSON value."""
    if isinstance(item, dict | list):
        for key in item if isinstance(item, dict) else range(len(item)):
            yield item, key
            yield from _places(item[key])


def _mutate_document(data, rng):
    document, tensors = container.unpack(io.BytesIO(data), len(data))
    places = list(_places(document))
    (parent, key), (donor, donor_key) = rng.choice(places), rng.choice(places)
    match rng.randrange(6):
        case 0:
            del parent[key]
        case 1:
            parent[key] = copy.deepcopy(donor[donor_key])
        case 2 if isinstance(parent, list):
            parent.insert(key, copy.deepcopy(parent[key]))
        case 3:
            tag = rng.choice(["$size", "$float", "$tensor", "$tuple", "$dict"])
            inner = rng.choice([0, "nan", "n*n - 9", "mod(h, n - n*n)", [], [[[], 1]], [[1, 2]]])
            parent[key] = rng.choice([None, True, 0.5, [], {}, [parent[key]], {tag: inner}])
        case _ if isinstance(parent[key], str):
            parent[key] = rng.choice([*WORDS, *ops.OPERATORS, "\ud800", "\0"])
        case _:
            parent[key] = _integer(rng)
    return b"".join(container.pack(document, tensors))


def _mutate_graph(data, rng):
    (graph,), _ = file.from_bytes(data)
    # Most edits break a rule. A few tries make most of the files valid, but not all.
    for _ in range(8):
        edited = graph.copy()
        with contextlib.suppress(QfuseError, ArithmeticError, LookupError, TypeError, ValueError):
            for _ in range(rng.choice([1, 1, 2, 3])):
                block = rng.choice(list(edited.body.blocks()))
                rng.choice(_EDITS)(block, rng.choice(block.nodes), rng)
            _infer_types(edited.body, rng)
            if rng.random() < 0.95:
                return file.to_bytes([edited])
            break
    return b"".join(container.pack(*encode([edited], {})))


def _infer_types(body, rng):
    vague = rng.random() < 0.05  # A declared size that is not the true one must do no harm.
    for node in body.walk():
        if not node.operator.is_control:
            fresh = ops.rebuild(node)
            fresh.detach()
            for old, new in zip(node.outputs, fresh.outputs, strict=True):
                shape = (symbol("n"),) * new.rank if vague else new.shape
                old.dtype, old.shape, old.quant = new.dtype, shape, new.quant


def _like(item, rng):
    """Another attribute, mostly of the same type."""
    if isinstance(item, tuple):
        if not item or rng.random() < 0.2:
            return rng.choice([item[1:], item[::-1], (*item, _integer(rng)), item + item[-1:]])
        place = rng.randrange(len(item))
        return (*item[:place], _like(item[place], rng), *item[place + 1 :])
    if isinstance(item, bool):
        return not item
    if isinstance(item, Size) and rng.random() < 0.6:
        function, other = rng.choice(["floordiv", "mod", "max"]), _integer(rng)
        return rng.choice([item + other, item * other, item * item, call(function, 9, item - 2)])
    if isinstance(item, int | Size):
        return symbol(rng.choice("nhwt")) if rng.random() < 0.1 else _integer(rng)
    if isinstance(item, float):
        return rng.choice(FLOATS)
    return rng.choice(WORDS if item else [*WORDS, 2, -3, (0.0, 1.0), (1.0, -1.0), (0.5,)])


def _change_attribute(block, node, rng):
    name = rng.choice(sorted(node.attrs))
    node.attrs[name] = _like(node.attrs[name], rng)


def _change_operator(block, node, rng):
    fits = [o for o in ops.OPERATORS.values() if len(o.operands) == len(node.inputs)]
    declared = rng.choice(fits)
    node.op = declared.name
    node.attrs = {name: node.attrs.get(name, default) for name, default in declared.attrs.items()}


def _earlier(block, node):
    return [*block.params, *(v for n in block.nodes[: block.nodes.index(node)] for v in n.outputs)]


def _replace_operand(node, place, value):
    node.inputs = [*node.inputs[:place], value, *node.inputs[place + 1 :]]


def _rewire(block, node, rng):
    _replace_operand(
        node, rng.randrange(len(node.inputs)), rng.choice([None, *_earlier(block, node)])
    )


def _insert_view(block, node, rng):
    """Gives an operand strides, or a dtype, that its user may not expect."""
    place = rng.randrange(len(node.inputs))
    x = node.inputs[place] or rng.choice(_earlier(block, node))
    axis = rng.randrange(max(x.rank, 1))
    length = rng.choice([x.shape[axis], 0, 1, 2])
    op, attrs = rng.choice(
        [
            ("permute", {"axes": tuple(rng.sample(range(x.rank), x.rank))}),
            ("slice", {"axis": axis, "start": 0, "length": length, "step": rng.choice([1, 2])}),
            ("slice", {"axis": axis, "start": length - 1, "length": length, "step": -1}),
            ("expand", {"shape": tuple(_integer(rng) if n == 1 else n for n in x.shape)}),
            ("expand", {"shape": (_integer(rng), *x.shape)}),
            ("reshape", {"shape": x.shape[::-1]}),
            ("cast", {"dtype": rng.choice(ops.DTYPES)}),
        ]
    )
    view = ops.build(op, x, **attrs)
    block.insert_before(node, view)
    _replace_operand(node, place, view.output)


def _change_constant(block, node, rng):
    """Makes an operand a constant of extreme numbers, perhaps of another shape or dtype."""
    place = rng.randrange(len(node.inputs))
    old = node.inputs[place] or node.output
    shape = _like(old.shape, rng) if rng.random() < 0.4 else old.shape
    shape = tuple(n if isinstance(n, int) and 0 <= n <= 64 else 2 for n in shape)[:4]
    dtype = old.dtype if old.quant or rng.random() < 0.8 else rng.choice(ops.DTYPES)
    pool = FLOATS if dtype == "float32" else (*SMALL, 127, -128, 2**31, -(2**63), 2**63 - 1)
    numbers = np.array(rng.choices(pool, k=rng.choice([1, 3, 11]))).astype(dtype)
    quant = old.quant
    if isinstance(quant, ChannelQuantParams):
        quant = ChannelQuantParams(np.full(shape[:1], rng.choice([1e-36, 0.01, 1e36]), np.float32))
    if math.prod(shape) <= 20_000:
        _replace_operand(node, place, constant(np.resize(numbers, shape), quant))


def _change_scale(block, node, rng):
    quant = QuantParams(rng.choice([1e-36, 1e-3, 1.0, 1e36]), rng.choice([0, 1, 128, 255]))
    node.output.quant = rng.choice([None, quant, quant])


def _change_input(block, node, rng):
    param = rng.choice(block.params)
    if rng.random() < 0.2:
        param.dtype = rng.choice(ops.DTYPES)
    else:
        param.shape = _like(param.shape, rng)


def _return_early(block, node, rng):
    """Drops what follows a node, so that later edits have fewer rules to satisfy."""
    block.results = [rng.choice(node.outputs) for _ in block.results]
    block.prune()


_EDITS = (
    *[_change_attribute] * 4,
    *[_insert_view, _change_constant] * 2,
    _change_operator,
    _rewire,
    _change_scale,
    _change_input,
    _return_early,
)
