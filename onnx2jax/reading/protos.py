"""Walking a `ModelProto`, and reading its names."""

from collections.abc import Iterator
from contextlib import suppress
from typing import TypeAlias

import onnx

Body: TypeAlias = onnx.GraphProto | onnx.FunctionProto

# Given an input of unknown type, their shape inference ends the process in older releases of onnx.
_OLD_ONNX = tuple(map(int, onnx.__version__.split(".")[:2])) < (1, 24)
_CRASHING = {"DictVectorizer", "LabelEncoder", "RegexFullMatch"} if _OLD_ONNX else set()


def graphs(proto: onnx.ModelProto) -> Iterator[tuple[Body, list[onnx.AttributeProto]]]:
    """The main graph, the local functions and all subgraphs, each with the attributes in it."""
    pending: list[Body] = [*proto.functions, proto.graph]
    while pending:
        graph = pending.pop()
        attributes = graph.attribute_proto[:] if isinstance(graph, onnx.FunctionProto) else []
        # A slice is a list, which is several times quicker to go through than protobuf's field.
        attributes += [attribute for node in graph.node for attribute in node.attribute[:]]
        yield graph, attributes
        for attribute in attributes:
            pending += [attribute.g] if attribute.HasField("g") else attribute.graphs[:]


def tensors(proto: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    return (tensor for pair in graphs(proto) for tensor in own_tensors(*pair))


def own_tensors(graph: Body, attributes: list[onnx.AttributeProto]) -> list[onnx.TensorProto]:
    held = [t for x in attributes for t in ([x.t] if x.HasField("t") else x.tensors[:])]
    return [*graph.initializer, *held] if isinstance(graph, onnx.GraphProto) else held


def inferred(proto: onnx.ModelProto) -> onnx.GraphProto:
    """The main graph with the types that ONNX's shape inference finds, or else as it is."""
    typed = {value.name for value in proto.graph.input if value.HasField("type")}
    nodes = (node for graph, _ in graphs(proto) for node in graph.node)
    if not any(node.op_type in _CRASHING and not typed.issuperset(node.input) for node in nodes):
        with suppress(
            onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError
        ):
            return onnx.shape_inference.infer_shapes(proto).graph
    return proto.graph


def text(name: str | bytes) -> str:
    """Protobuf gives bytes for a name that is not UTF-8, as from a tool with a legacy code page."""
    return name if isinstance(name, str) else name.decode(errors="backslashreplace")


def domain(name: str) -> str:
    return "" if name == "ai.onnx" else text(name)


def opsets(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {domain(opset.domain): opset.version for opset in owner.opset_import}
