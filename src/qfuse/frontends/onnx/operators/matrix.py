"""Matrix products."""

from qfuse.frontends.onnx.builder import Builder, translates
from qfuse.ir import Value
from qfuse.ops import expansions
from qfuse.ops.registry import require


@translates("MatMul")
def matmul(b: Builder, x: Value, y: Value) -> Value:
    if x.is_float:
        # A matrix that the exporter gave leading axes of 1 is a weight all the same.
        if y.data is not None and 2 < y.rank <= x.rank and set(y.shape[:-2]) == {1}:
            y = b.reshape(y, y.shape[-2:])
        return expansions.matmul(b, x, y)
    return b.cast(_integer_product(b, b.cast(x, "int64"), b.cast(y, "int64")), x.dtype)


def _integer_product(b: Builder, x: Value, y: Value) -> Value:
    """Exact, where float32 would round the larger sums."""
    if y.rank == 1:
        return b.op("sum", b.apply("mul", x, y), axes=(x.rank - 1,))
    terms = b.apply("mul", b.unsqueeze(x, x.rank), b.unsqueeze(y, y.rank - 2) if x.rank > 1 else y)
    return b.op("sum", terms, axes=(terms.rank - 2,))


@translates("Gemm")
def gemm(
    b: Builder,
    x: Value,
    y: Value,
    bias: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    require(x.rank and y.rank == 2, "it takes matrices")
    x, y = b.swap(x, -1, -2) if transA and x.rank > 1 else x, b.swap(y, 0, 1) if transB else y
    return expansions.addmm(b, bias or b.cast(0, "float32"), x, y, beta if bias else 0, alpha)


@translates("Einsum")
def einsum(b: Builder, *operands: Value, equation: str) -> Value:
    inputs, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow:
        once = sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1)
        result = "..." * ("..." in inputs) + "".join(once)
    pairs = [_diagonal(b, x, term) for x, term in zip(operands, inputs.split(","), strict=True)]
    values, terms = zip(*pairs, strict=True)
    reals = [b.cast(value, "float32") for value in values]
    return b.cast(expansions.einsum(b, f"{','.join(terms)}->{result}", reals), values[0].dtype)


def _diagonal(b: Builder, x: Value, term: str) -> tuple[Value, str]:
    """An operand without repeated letters."""
    letters = list(term.replace("...", "." * (x.rank - len(term) + 3)))
    for letter in dict.fromkeys(c for c in letters if c != "." and letters.count(c) > 1):
        axes = [axis for axis, c in enumerate(letters) if c == letter]
        rest = [axis for axis in range(x.rank) if axis not in axes]
        along = b.op("arange", length=x.shape[axes[0]])
        x = b.op("index", b.permute(x, [*rest, *axes]), *[along] * len(axes), axis=len(rest))
        letters, term = [*(letters[a] for a in rest), letter], term.replace(letter, "") + letter
    return x, term
