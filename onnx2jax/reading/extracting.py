"""The part of a model between chosen tensors, which become its inputs and outputs."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

import onnx

from onnx2jax.errors import InputError
from onnx2jax.ir import Graph, Node, ValueSpec
from onnx2jax.ir.feeds import suggestion
from onnx2jax.reading.loading import ModelFile
from onnx2jax.reading.protos import subgraphs, value_info

#: Added to the name of a node's output when an input takes its place.
_UNUSED = "#unused"


def check_tensors(graph: Graph, names: Iterable[str]) -> None:
    available = {*graph.inputs, *graph.captures, *graph.producers}
    for name in names:
        if name not in available:
            raise InputError(
                f"the main graph has no tensor {name!r}.{suggestion(name, available)} "
                "Model.summary and Model.resolved_shapes list the names."
            )


def extract(
    file: ModelFile, outputs: Sequence[str] | None, inputs: Sequence[ValueSpec] = ()
) -> ModelFile:
    """The model from `inputs` to `outputs`, with only those of its own inputs that it needs."""
    outputs = file.graph.outputs if outputs is None else outputs
    check_tensors(file.graph, outputs)
    given = {spec.name: spec for spec in inputs}
    nodes = tuple(_without_outputs(node, given) for node in file.graph.nodes)
    graph = replace(file.graph, nodes=nodes, outputs=tuple(outputs)).pruned()
    read = {*outputs, *(name for node in graph.nodes for name in node.reads)}
    for name in given:
        if name not in read and name not in file.graph.inputs:
            raise InputError(
                f"inputs names {name!r}, but no output depends on it, or only through the other "
                "inputs. Leave it out, or choose other outputs."
            )
    own = (name for name in graph.inputs if name in read and name not in given)
    # A file's shapes for inner tensors are often stale, so those are left unknown.
    declared = {spec.name: spec for spec in (*file.inputs, *file.outputs)}
    return replace(
        file,
        graph=replace(graph, inputs=(*given, *own)),
        constants={name: x for name, x in file.constants.items() if name not in given},
        inputs=(*inputs, *(spec for spec in file.inputs if spec.name not in given)),
        outputs=tuple(declared.get(name, ValueSpec(name, None, None)) for name in outputs),
    )


def _without_outputs(node: Node, given: Collection[str]) -> Node:
    outputs = _renamed(node.outputs, given)
    return node if outputs == node.outputs else replace(node, outputs=outputs, name=node.label)


def _renamed(outputs: Iterable[str], given: Collection[str]) -> tuple[str, ...]:
    return tuple(name + _UNUSED if name in given else name for name in outputs)


def extract_in_proto(
    proto: onnx.ModelProto, outputs: Sequence[str], inputs: Sequence[ValueSpec] = ()
) -> None:
    """The same choice, made in place in a proto that is about to be saved. It infers no types."""
    graph, given = proto.graph, [spec.name for spec in inputs]
    declared = {value.name: value for value in (*graph.input, *graph.output)}
    available = {*declared, *(x.name for x in graph.initializer)}
    available.update(name for node in graph.node for name in node.output)
    for role, names in (("output", outputs), ("input", given)):
        if inner := [name for name in names if name not in available]:
            raise InputError(
                f"the {role} {inner[0]!r} cannot be saved, because it lies inside a function. "
                "Inline the functions with onnx.inliner, and choose it there."
            )
    for node in graph.node:
        if (renamed := _renamed(node.output, given)) != tuple(node.output):
            node.output[:] = renamed
    producers = {name: node for node in graph.node for name in node.output if name}
    needed, pending = set(), list(outputs)
    while pending:
        if (name := pending.pop()) and name not in needed:
            needed.add(name)
            pending.extend(_reads(producers[name]) if name in producers else ())
    needed.difference_update(given)
    own = {x.name: x for x in graph.input}
    first = [own.get(spec.name) or value_info(spec) for spec in inputs]
    last = [declared.get(name, onnx.ValueInfoProto(name=name)) for name in outputs]
    kept = [x for x in graph.input if x.name in needed]
    graph.ClearField("input")
    graph.ClearField("output")
    graph.input.extend([*first, *kept])
    graph.output.extend(last)
    fields: list[Any] = [graph.node, graph.initializer, graph.value_info]
    for field in fields:
        for index, item in reversed(list(enumerate(field))):
            if needed.isdisjoint(item.output if isinstance(item, onnx.NodeProto) else [item.name]):
                del field[index]


def _reads(node: onnx.NodeProto) -> Iterable[str]:
    yield from node.input
    for graph in subgraphs([node]):
        yield from (output.name for output in graph.output)
        yield from (name for inner in graph.node for name in inner.input)
