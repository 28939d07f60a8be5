"""Matrix products, einsum and attention, expanded into operators for any front end.

A product with a constant matrix is a linear layer.
"""

import math
from typing import Any

from qfuse.ir import Dim, Value
from qfuse.ir.sizes import count
from qfuse.ops.graph_builder import GraphBuilder, Operand, floats, need, number
from qfuse.ops.registry import broadcast


def _is_weight(x: Value) -> bool:
    return x.data is not None and x.rank == 2 and x.data.size > 0


def linear(b: GraphBuilder, x: Value, weight: Value, bias: Value | None = None) -> Value:
    floats(x, weight, bias)
    if not _is_weight(weight):
        y = matmul(b, x, b.swap(weight, 0, -1))
    elif bias is None or (bias.data is not None and bias.shape == weight.shape[:1]):
        return b.op("linear", x, weight, bias)
    elif bias.data is not None and bias.rank <= x.rank and count(bias.shape[:-1]) == 1:
        row = b.expand(b.reshape(bias, bias.shape[-1:]), weight.shape[:1])
        return b.op("linear", x, weight, row)
    else:
        y = b.op("linear", x, weight)
    return y if bias is None else b.add(y, bias)


def matmul(b: GraphBuilder, x: Value, y: Value) -> Value:
    """As NumPy's: an operand may be a vector, and leading axes broadcast."""
    floats(x, y)
    if y.rank == 1:
        product = matmul(b, x, b.unsqueeze(y, 1))
        return b.reshape(product, product.shape[:-1])
    if x.rank > 1 and x.shape[-1] == 1:
        # An outer product sums nothing, and is often of positions, which no fixed range holds.
        return b.mul(x, y)
    if _is_weight(y):
        return b.op("linear", x, b.swap(y, 0, 1))
    if _is_weight(x):
        return b.swap(b.op("linear", b.swap(y, -1, -2), x), -1, -2)
    if x.rank == 1:
        product = b.op("matmul", b.unsqueeze(x, 0), y)
        return b.reshape(product, (*product.shape[:-2], product.shape[-1]))
    return b.op("matmul", x, y)


def addmm(b: GraphBuilder, bias: Value, x: Value, y: Value, beta: Any = 1, alpha: Any = 1) -> Value:
    """`beta * bias + alpha * (x @ y)`."""
    beta, alpha = number(beta, "beta"), number(alpha, "alpha")
    if _is_weight(y):
        weight = b.swap(y if alpha == 1 else b.mul(y, alpha), 0, 1)
        return linear(b, x, weight, None if beta == 0 else bias if beta == 1 else b.mul(bias, beta))
    product = matmul(b, x, y)
    if beta == 0:
        return product if alpha == 1 else b.mul(product, alpha)
    return b.op("add", product, bias, weights=(alpha, beta))


def einsum(b: GraphBuilder, equation: str, operands: list[Value]) -> Value:
    """Contracts the operands in pairs, each pair as one matrix product."""
    floats(*operands)
    terms, result = _parse(equation, operands)
    x, left = operands[0], terms[0]
    for index in range(1, len(operands)):
        later = result + "".join(terms[index + 1 :])
        x, left = _sum_unless(b, x, left, later + terms[index])
        y, right = _sum_unless(b, operands[index], terms[index], later + left)
        pair = (y, right, x, left) if x.data is not None else (x, left, y, right)
        x, left = _contract(b, *pair, later)
    x, left = _sum_unless(b, x, left, result)
    return b.permute(x, [left.index(letter) for letter in result])


def _parse(equation: str, operands: list[Value]) -> tuple[list[str], str]:
    """Each operand's letters and the result's, with digits for the axes of an ellipsis."""
    inputs, arrow, result = equation.replace(" ", "").partition("->")
    terms, widest = [], ""
    for term, operand in zip(inputs.split(","), operands, strict=True):
        hidden = "9876543210"[10 - (operand.rank - len(term.replace("...", ""))) :]
        terms.append(term.replace("...", hidden))
        widest = max(widest, hidden, key=len)
        need(len(set(terms[-1])) == operand.rank, "it takes a diagonal")
    if not arrow:
        result = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    return terms, result.replace("...", widest)


def _sum_unless(b: GraphBuilder, x: Value, letters: str, needed: str) -> tuple[Value, str]:
    axes = tuple(axis for axis, letter in enumerate(letters) if letter not in needed)
    kept = "".join(letter for letter in letters if letter in needed)
    return (b.op("sum", x, axes=axes) if axes else x), kept


def _contract(b: GraphBuilder, x: Value, left: str, y: Value, right: str, later: str) -> Any:
    shared = [letter for letter in left if letter in right]
    batch, inner = [c for c in shared if c in later], [c for c in shared if c not in later]
    rows, columns = [c for c in left if c not in right], [c for c in right if c not in left]

    def sizes(value: Value, letters: str, chosen: list[str]) -> list[Dim]:
        return [value.shape[letters.index(letter)] for letter in chosen]

    def matrices(value: Value, letters: str, first: list[str], second: list[str]) -> Value:
        ordered = b.permute(value, [letters.index(c) for c in (*batch, *first, *second)])
        sides = [count(sizes(value, letters, side)) for side in (first, second)]
        return b.reshape(ordered, (*sizes(value, letters, batch), *sides))

    need(sizes(x, left, inner) == sizes(y, right, inner), "it broadcasts an axis that it sums")
    pair = matrices(x, left, rows, inner), matrices(y, right, inner, columns)
    product = matmul(b, *pair) if inner else b.mul(*pair)
    shape = (*product.shape[:-2], *sizes(x, left, rows), *sizes(y, right, columns))
    return b.reshape(product, shape), "".join((*batch, *rows, *columns))


def attention(
    b: GraphBuilder,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    *,
    causal: bool = False,
    scale: Operand | None = None,
    grouped: bool = False,
) -> Value:
    """A boolean mask is true where a query attends. With `grouped`, queries share key heads."""
    if scale is None and isinstance(query.shape[-1], int):
        scale = 1 / math.sqrt(query.shape[-1])
    if not isinstance(scale, int | float):
        factor = scale or b.op("rsqrt", b.cast(query.shape[-1], "float32"))
        query, scale = b.mul(query, factor), 1
    if mask is not None and mask.dtype == "bool":
        mask = b.op("where", b.cast(0, "float32"), b.cast(-math.inf, "float32"), mask)
    if grouped:
        key, value = (repeat_heads(b, x, query.shape[-3]) for x in (key, value))
    batch = broadcast(query.shape[:-2], key.shape[:-2], value.shape[:-2])
    heads = (count(batch[:-1]), batch[-1]) if len(batch) > 1 else (count(batch), 1)

    def with_heads(x: Value) -> Value:
        return b.reshape(b.expand(x, (*batch, *x.shape[-2:])), (*heads, *x.shape[-2:]))

    if mask is not None and mask.rank > 2 and len(batch) != 2:
        mask = with_heads(mask)
    operands = (*map(with_heads, (query, key, value)), mask)
    y = b.op("attention", *operands, scale=float(scale), causal=causal)
    return b.reshape(y, (*batch, *y.shape[-2:]))


def repeat_heads(b: GraphBuilder, x: Value, heads: Dim) -> Value:
    *batch, present, tokens, size = x.shape
    if present == heads:
        return x
    repeated = b.expand(
        b.unsqueeze(x, x.rank - 2), (*batch, present, heads // present, tokens, size)
    )
    return b.reshape(repeated, (*batch, heads, tokens, size))
