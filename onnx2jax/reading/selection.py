"""Choosing other tensors as a model's outputs."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import onnx

from onnx2jax.errors import InputError
from onnx2jax.ir import ValueSpec
from onnx2jax.ir.feeds import suggestion
from onnx2jax.reading.loading import ModelFile


def select_outputs(file: ModelFile, names: Sequence[str]) -> ModelFile:
    """The model with these outputs, and without the nodes and inputs that they do not need."""
    available = {*file.graph.inputs, *file.graph.captures, *file.graph.producers}
    for name in names:
        if name not in available:
            raise InputError(
                f"the main graph has no tensor {name!r}.{suggestion(name, available)} "
                "Model.resolved_shapes lists the names."
            )
    graph = replace(file.graph, outputs=tuple(names)).pruned()
    read = {*names, *(name for node in graph.nodes for name in node.reads)}
    graph = replace(graph, inputs=tuple(name for name in graph.inputs if name in read))
    # A file's shapes for inner tensors are often stale, so those are left unknown.
    declared = {spec.name: spec for spec in (*file.inputs, *file.outputs)}
    outputs = tuple(declared.get(name, ValueSpec(name, None, None)) for name in names)
    return replace(file, graph=graph, outputs=outputs)


def select_in_proto(proto: onnx.ModelProto, names: list[str]) -> None:
    """The same choice, made in place in a proto that is about to be saved. It adds no types."""
    graph = proto.graph
    producers = {name: node for node in graph.node for name in node.output if name}
    declared = {value.name: value for value in (*graph.input, *graph.output)}
    available = {*producers, *declared, *(tensor.name for tensor in graph.initializer)}
    if inner := [name for name in names if name not in available]:
        raise InputError(
            f"the output {inner[0]!r} cannot be saved, because it lies inside a function. Inline "
            "the functions with onnx.inliner, and choose it there."
        )
    outputs = [declared.get(name, onnx.ValueInfoProto(name=name)) for name in names]
    graph.ClearField("output")
    graph.output.extend(outputs)
    needed, pending = set(), list(names)
    while pending:
        if (name := pending.pop()) and name not in needed:
            needed.add(name)
            pending.extend(_reads(producers[name]) if name in producers else ())
    fields: list[Any] = [graph.node, graph.initializer, graph.input, graph.value_info]
    for field in fields:
        for index, item in reversed(list(enumerate(field))):
            if needed.isdisjoint(item.output if isinstance(item, onnx.NodeProto) else [item.name]):
                del field[index]


def _reads(node: onnx.NodeProto) -> Iterable[str]:
    yield from node.input
    for attribute in node.attribute:
        yield from (output.name for output in attribute.g.output)
        for inner in attribute.g.node:
            yield from _reads(inner)
