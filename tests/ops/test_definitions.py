"""What a definition must say, and the types of codes."""

from unittest import mock

import numpy as np
import pytest

from qfuse import ops
from qfuse.ir import (
    Axes,
    Block,
    Graph,
    InvalidGraph,
    Kind,
    Op,
    QuantParams,
    Value,
    constant,
    matches,
)
from qfuse.ir.quant import ACTIVATION_TYPES, WEIGHT_TYPE, QuantType
from qfuse.ops.attributes import NUMBER
from qfuse.ops.codes import dequantize, quantize
from qfuse.ops.registry import declare, same_shape

TRAITS = {"kind": Kind.ELEMENTWISE, "axes": Axes.KEPT, "scales": ops.Scales.FLOAT, "exact": True}


@pytest.fixture
def define():
    def cube(name="cube", **fields):
        declare(name, "x:codes", "The cube.", same_shape, lambda node, attrs, x: x**3, **fields)

    with mock.patch.dict(ops.OPERATORS):
        yield cube


@pytest.mark.parametrize("trait", TRAITS)
def test_a_definition_without_a_trait_fails(define, trait):
    with pytest.raises(TypeError, match=trait):
        define(**{name: value for name, value in TRAITS.items() if name != trait})


def test_an_attribute_needs_a_type_and_an_operator_its_own_name(define):
    with pytest.raises(TypeError, match="has no type"):
        define(attrs={"power": 3}, **TRAITS)
    with pytest.raises(ValueError, match="defined twice"):
        define("add", attrs={"power": NUMBER(3)}, **TRAITS)


def test_a_pattern_for_a_family_matches_an_operator_defined_after_it(define):
    pattern = Op(lambda operator: operator.kind is Kind.ELEMENTWISE, "x")
    define(**TRAITS)
    x = Value("float32", (2,))
    cube, view = ops.build("cube", x), ops.build("reshape", x, shape=(1, 2))
    block = Block([x], [cube, view])
    assert [len(list(matches(pattern, block, node))) for node in block.nodes] == [1, 0]


def test_operands_are_read_and_set_by_name():
    x, weight, bias = Value("float32", (1, 2)), *map(constant, np.float32([[[1, 2]], [[3, 4]]]))
    node = ops.build("linear", x, weight)
    assert (node["x"], node["weight"], node.operand("bias")) == (x, weight, None)
    with pytest.raises(KeyError, match="has no bias"):
        node["bias"]
    node["weight"] = bias
    assert (node.inputs[1], weight.users, bias.users) == (bias, [], [node])


def test_types_give_the_range_of_their_codes():
    types = [*ACTIVATION_TYPES.values(), WEIGHT_TYPE, QuantType(4, signed=True, axis=0, group=32)]
    assert [(t.min, t.max, t.dtype) for t in types] == [
        (0, 255, "uint8"),
        (0, 65535, "uint16"),
        (-127, 127, "int8"),
        (-7, 7, "int8"),
    ]


def test_sixteen_bit_codes_round_to_even_and_saturate():
    quant = QuantParams(0.5, 1000, bits=16)
    codes = quantize(np.float32([-np.inf, -501, 0, 0.25, 0.75, 20000, 1e9]), quant)
    assert codes.dtype == np.uint16
    assert codes.tolist() == [0, 0, 1000, 1000, 1002, 41000, 65535]
    assert tuple(dequantize(codes[[0, -1]], quant)) == quant.range == (-500, 32267.5)


@pytest.mark.parametrize(
    ("dtype", "quant"),
    [
        ("uint8", QuantParams(1, 0, 16)),
        ("uint16", QuantParams(1, 0)),
        ("uint16", QuantParams(1, 65536, 16)),
        ("uint16", QuantParams(1, 0, 12)),
    ],
)
def test_codes_must_fit_their_type(dtype, quant):
    x = Value(dtype, (2,), quant)
    with pytest.raises(InvalidGraph, match="cannot have"):
        ops.verify(Graph.of(Block([x], [], [x])))


def test_tables_and_products_of_activations_refuse_sixteen_bits():
    x = Value("uint16", (2, 2), QuantParams(1, 0, 16))
    for op, other in (("lookup", constant(np.zeros(256, np.float32))), ("matmul", x)):
        node = ops.build(op, x, other)
        with pytest.raises(InvalidGraph, match=r"8.bit"):
            ops.verify(Graph.of(Block([x], [node], [node.output])))
        node.detach()
