"""Choosing other tensors as a model's outputs."""

from collections.abc import Sequence
from dataclasses import replace

from onnx2jax.errors import InputError
from onnx2jax.graph.feeds import suggestion
from onnx2jax.graph.loading import ModelFile
from onnx2jax.graph.signature import ValueSpec


def select_outputs(file: ModelFile, names: Sequence[str]) -> ModelFile:
    """The model with these outputs, and without the nodes and inputs that they do not need."""
    produced = (name for node in file.graph.nodes for name in node.outputs if name)
    available = {*file.graph.inputs, *file.graph.captures, *produced}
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
