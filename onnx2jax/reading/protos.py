"""Walking a `ModelProto`, and reading its names."""

from collections.abc import Iterator
from typing import TypeAlias

import onnx

Body: TypeAlias = onnx.GraphProto | onnx.FunctionProto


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


def text(name: str | bytes) -> str:
    """Protobuf gives bytes for a name that is not UTF-8, as from a tool with a legacy code page."""
    return name if isinstance(name, str) else name.decode(errors="backslashreplace")


def domain(name: str) -> str:
    return "" if name == "ai.onnx" else text(name)


def opsets(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {domain(opset.domain): opset.version for opset in owner.opset_import}
