"""Multiply-adds of any node, those that PyTorch runs included."""

from collections.abc import Callable

from qfuse import ops
from qfuse.ir import Dim, Node, Shape
from qfuse.ir.sizes import count


def torch_name(node: Node) -> str:
    """`conv3d`, of the target `aten.conv3d.default`."""
    parts = str(node.attrs["target"]).replace("::", ".").split(".")
    return parts[min(1, len(parts) - 1)]


def macs(node: Node) -> Dim:
    if node.op != "torch":
        return ops.macs(node)
    rule = _RULES.get(torch_name(node))
    return rule(node, *[value.shape for value in node.operands]) if rule else 0


def float_extent(node: Node) -> list[Dim]:
    """The sizes of the tensors that a step in float goes through, whatever its multiply-adds.

    A table has no multiply-adds, and those of many of PyTorch's operators are unknown. Without
    this, such a step would not lower the share of the work that is in int8.
    """
    if node.op == "torch":
        values = [*node.operands, *node.outputs]
    else:
        values = [node["weight"]] if node.operator.has_weight else []
    return [count(value.shape) for value in values if value.is_float]


def is_uncounted(node: Node) -> bool:
    """Whether PyTorch multiplies by weights here in a way that we cannot count."""
    if node.op != "torch" or torch_name(node) in _RULES:
        return False
    return any(v.data is not None and v.is_float and v.rank >= 2 for v in node.operands)


def _conv(node: Node, x: Shape, weight: Shape, *rest: Shape) -> Dim:
    flags = [argument for argument in node.attrs["args"] if isinstance(argument, bool)]
    transposed = "transpose" in torch_name(node) or flags[:1] == [True]
    return count(x if transposed else node.output.shape) * count(weight[1:])


def _recurrent(node: Node, x: Shape, *rest: Shape) -> Dim:
    """Each token meets each weight matrix once. States have three axes."""
    return count(x[:-1]) * sum(count(shape) for shape in rest if len(shape) == 2)


def _cell(node: Node, x: Shape, *rest: Shape) -> Dim:
    weights = [shape for shape in rest if len(shape) == 2][-2:]
    return count(x[:-1]) * sum(map(count, weights))


def _product(node: Node, a: Shape, *rest: Shape) -> Dim:
    return count(node.output.shape) * a[-1]


def _attention(node: Node, query: Shape, key: Shape, value: Shape, *rest: Shape) -> Dim:
    return count(query[:-1]) * key[-2] * (query[-1] + value[-1])


def _einsum(node: Node, *shapes: Shape) -> Dim:
    """One for each combination of the indices."""
    terms = str(node.attrs["args"][0]).replace(" ", "").partition("->")[0].split(",")
    sizes: dict[str | int, Dim] = {}
    for term, shape in zip(terms, shapes, strict=False):
        before, _, after = term.partition("...")
        indices: list[str | int] = [*before, *range(len(before + after) - len(shape), 0), *after]
        sizes |= {index: size for index, size in zip(indices, shape, strict=False) if size != 1}
    return count(sizes.values()) if len(shapes) > 1 else 0


_GROUPS: dict[str, Callable[..., Dim]] = {
    "convolution _convolution conv1d conv2d conv3d deform_conv2d": _conv,
    "conv_transpose1d conv_transpose2d conv_transpose3d": _conv,
    "lstm gru rnn_tanh rnn_relu": _recurrent,
    "lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell": _cell,
    "linear matmul mm bmm mv dot inner cdist _cdist_forward": _product,
    "addmm baddbmm addmv": lambda node, bias, *factors: _product(node, *factors),
    "addbmm": lambda node, bias, a, b: count(a) * b[-1],
    "bilinear": lambda node, a, b, *rest: count(node.output.shape) * a[-1] * b[-1],
    "scaled_dot_product_attention": _attention,
    "einsum": _einsum,
}
_RULES = {name: rule for names, rule in _GROUPS.items() for name in names.split()}
