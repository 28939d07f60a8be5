"""Tells which of the user's modules ran each traced operator."""

from collections.abc import Mapping

from torch import fx

from qfuse.torch_internals import HigherOrderOperator, tree_leaves


def innermost_module(node: fx.Node) -> str:
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return str(paths[-1]) if paths else ""


def module_names(
    module: fx.GraphModule, weights: Mapping[fx.Node, str], outer: str | None = None
) -> dict[fx.Node, str]:
    """A module for each node, nested ones too. `weights` has the parameters' qualified names.

    PyTorch records no modules inside `cond` and `while_loop`. There an operator counts as run by
    the owner of its weight or, without one, by the module that holds the branch or the loop.
    """
    names: dict[fx.Node, str] = {}
    for node in module.graph.nodes:
        names[node] = innermost_module(node)
        if outer is not None and len(names[node]) <= len(outer):
            owners = (weights[n].rpartition(".")[0] for n in node.all_input_nodes if n in weights)
            names[node] = next((owner for owner in owners if owner.startswith(outer)), outer)
        if isinstance(node.target, HigherOrderOperator):
            arguments = tree_leaves(node.args)
            for inner in _nested(module, node):
                params = inner.graph.find_nodes(op="placeholder")
                pairs = zip(reversed(params), reversed(arguments), strict=False)
                passed = {param: weights[given] for param, given in pairs if given in weights}
                names |= module_names(inner, passed, names[node])
    return names


def _nested(module: fx.GraphModule, node: fx.Node) -> list[fx.GraphModule]:
    children = dict(module.named_children())
    held = [children.get(str(n.target)) for n in node.all_input_nodes if n.op == "get_attr"]
    return [child for child in held if isinstance(child, fx.GraphModule)]
