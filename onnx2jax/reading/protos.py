"""Walking a `ModelProto`, and reading its names."""

from collections.abc import Iterator
from typing import TypeAlias

import onnx

Body: TypeAlias = onnx.GraphProto | onnx.FunctionProto


def graphs(proto: onnx.ModelProto) -> Iterator[Body]:
    """The main graph, the local functions, and all their subgraphs."""
    pending: list[Body] = [*proto.functions, proto.graph]
    while pending:
        graph = pending.pop()
        yield graph
        for attribute in attributes(graph):
            pending.extend([attribute.g] if attribute.HasField("g") else attribute.graphs)


def tensors(proto: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    for graph in graphs(proto):
        if isinstance(graph, onnx.GraphProto):
            yield from graph.initializer
        for attribute in attributes(graph):
            yield from [attribute.t] if attribute.HasField("t") else attribute.tensors


def attributes(graph: Body) -> list[onnx.AttributeProto]:
    defaults = graph.attribute_proto if isinstance(graph, onnx.FunctionProto) else ()
    return [*defaults, *(attribute for node in graph.node for attribute in node.attribute)]


def text(name: str | bytes) -> str:
    """Protobuf gives bytes for a name that is not UTF-8, as from a tool with a legacy code page."""
    return name if isinstance(name, str) else name.decode(errors="backslashreplace")


def domain(name: str) -> str:
    return "" if name == "ai.onnx" else text(name)


def opsets(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {domain(opset.domain): opset.version for opset in owner.opset_import}
