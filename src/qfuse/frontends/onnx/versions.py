"""Brings a model to the operators that have translations, with the onnx package's own tools."""

import copy
import functools

import onnx
from onnx import ModelProto, NodeProto, inliner, version_converter

from qfuse.errors import QfuseError
from qfuse.format.rules import MAX_NODES
from qfuse.frontends.onnx.builder import TRANSLATIONS
from qfuse.frontends.onnx.files import damaged, past_limit, walk
from qfuse.frontends.onnx.operators.sampling import OLD_ROUNDING

OLDEST_OPSET = 11
# The last whose operators the translations were written for.
NEWEST_OPSET = 29
# The standard defines these by other operators, and they have no translation of their own.
EXPANDED = (
    "AffineGrid", "BlackmanWindow", "CausalConvWithState", "CenterCropPad", "GeGLU",
    "HammingWindow", "HannWindow", "NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss", "SwiGLU",
)  # fmt: skip
_ERRORS = (RuntimeError, ValueError, onnx.checker.ValidationError, version_converter.ConvertError)


def qualified(node: NodeProto) -> str:
    """An operator's name, with its domain unless that is the standard's."""
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def opset_of(model: ModelProto) -> int:
    versions = [entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")]
    return max(versions, default=NEWEST_OPSET)


def normalize(model: ModelProto) -> ModelProto:
    """The model itself, or a copy without functions and in an opset that qfuse knows."""
    if model.functions:
        past_limit(_inlined_size(model), MAX_NODES, "nodes once its functions are inlined")
        try:
            model = inliner.inline_local_functions(_with_defaults(model), convert_version=True)
        except _ERRORS as error:
            raise damaged(f"its functions cannot be inlined ({error})") from None
    opset = opset_of(model)
    if opset > NEWEST_OPSET:
        _refuse_changed_operators(model, opset)
    elif opset < OLDEST_OPSET:
        try:
            model = version_converter.convert_version(model, OLDEST_OPSET)
        except _ERRORS as error:
            raise QfuseError(
                f"The model has opset {opset}, and onnx cannot convert it to {OLDEST_OPSET} "
                f"({error}). Export it with opset {OLDEST_OPSET} or later."
            ) from None
        if opset == 10:
            _keep_old_rounding(model)
    for _ in range(2):  # One of these operators is defined by another.
        if not (used := {qualified(node) for node in walk(model.graph)}.intersection(EXPANDED)):
            break
        try:
            model = inliner.inline_selected_functions(
                onnx.shape_inference.infer_shapes(model),
                [("", name) for name in sorted(used)],
                inline_schema_functions=True,
            )
        except (*_ERRORS, onnx.shape_inference.InferenceError) as error:
            raise damaged(f"{', '.join(sorted(used))} cannot be expanded ({error})") from None
    return model


def _with_defaults(source: ModelProto) -> ModelProto:
    """onnx's inliner forgets a function's default attributes, so each call spells them out."""
    functions = {(f.domain, f.name, f.overload): f for f in source.functions}
    if not any(function.attribute_proto for function in functions.values()):
        return source
    model = copy.deepcopy(source)
    calls = [
        (node, functions[key])
        for graph in (model.graph, *model.functions)
        for node in walk(graph)
        if (key := (node.domain, node.op_type, node.overload)) in functions
    ]
    omitted, forwarded = set[str](), set[str]()
    for node, function in calls:
        given = {attribute.name: attribute.ref_attr_name for attribute in node.attribute}
        omitted |= set(function.attribute) - given.keys()
        forwarded |= {given.get(default.name, "") for default in function.attribute_proto}
        node.attribute.extend(a for a in function.attribute_proto if a.name not in given)
    if unsettled := omitted & forwarded:
        raise QfuseError(
            f"The model's functions pass on the attribute {min(unsettled)!r} without a value, "
            "which onnx cannot inline. Export the model without functions."
        )
    return model


def _keep_old_rounding(converted: ModelProto) -> None:
    """onnx's converter makes every nearest-neighbour resizing round down."""
    for node in walk(converted.graph):
        for attribute in node.attribute:
            if attribute.name == "nearest_mode":
                attribute.s = OLD_ROUNDING.encode()


def _refuse_changed_operators(model: ModelProto, opset: int) -> None:
    """A later opset is fine as long as onnx says that the model's operators are the same in it."""
    used = {qualified(node) for node in walk(model.graph)} & TRANSLATIONS.keys()
    if opset > onnx.defs.onnx_opset_version() or any(
        onnx.defs.get_schema(name, opset).since_version > NEWEST_OPSET
        for name in filter(onnx.defs.has, used)
    ):
        raise QfuseError(
            f"The model has opset {opset}, and qfuse knows opsets up to {NEWEST_OPSET}. "
            "Export it with an earlier one, or upgrade qfuse and onnx."
        )


def _inlined_size(model: ModelProto) -> int:
    """Functions that call each other twice over make a small file that inlines to a huge one."""
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}

    @functools.cache
    def size(key: tuple[str, str, str]) -> int:
        return total(functions[key]) if key in functions else 1

    def total(graph: onnx.GraphProto | onnx.FunctionProto) -> int:
        return sum(size((node.domain, node.op_type, node.overload)) for node in walk(graph))

    try:
        return total(model.graph)
    except RecursionError:
        raise damaged("its functions call themselves") from None
