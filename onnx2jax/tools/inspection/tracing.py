"""What tracing shows for inputs of given shapes: inner shapes, FLOPs, jit and padding."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from onnx2jax.api.model import Model
from onnx2jax.api.structure import Structure
from onnx2jax.errors import Onnx2JaxError
from onnx2jax.ir import Graph, Node, Options
from onnx2jax.lowering.registry import bind
from onnx2jax.lowering.values import is_host_only
from onnx2jax.profiling.flops import total_flops
from onnx2jax.reading.loading import ModelFile
from onnx2jax.runtime.tracing import StandIns, abstract
from onnx2jax.tools.inspection.padding import Padding, describe_padding

_UNTRACEABLE = "holds strings or 6-bit floats, which cannot pass through jax.jit."


@dataclass(frozen=True)
class Jit:
    """Whether the model runs under `jax.jit` with every input traced. None if that is unknown."""

    possible: bool | None
    node: str | None = None
    operator: str | None = None
    reason: str | None = None


@dataclass(frozen=True)
class TraceReport:
    shapes: dict[str, tuple[int, ...]]
    flops: int = 0
    flops_complete: bool = False
    jit: Jit = Jit(None)
    #: Why the model cannot run on inputs like these.
    failure: str | None = None
    #: None if the inputs have no dynamic dimension.
    padding: Padding | None = None


def trace(file: ModelFile, feeds: Mapping[str, Any], options: Options) -> TraceReport:
    """Traces all that needs neither an unsupported node nor an input that `feeds` lacks."""
    graph = _reachable(file, feeds)
    whole = len(graph.nodes) == len(file.graph.nodes)
    padding = Padding() if _has_dynamic_dimensions(file, feeds) else None
    try:
        structure = Structure(file if whole else replace(file, graph=graph), options)
        shapes = Model(structure).resolved_shapes(feeds)
    except Onnx2JaxError as error:
        given = {name: tuple(x.shape) for name, x in feeds.items() if hasattr(x, "shape")}
        return TraceReport(given, failure=str(error), padding=padding)
    flops, complete = total_flops(graph.pruned(), shapes)
    jit = _try_jit(structure, feeds)
    jit = Jit(None) if jit.possible and not whole else jit
    if padding and whole:
        padding = describe_padding(structure, feeds)
    return TraceReport(shapes, flops, complete and whole, jit, padding=padding)


def _has_dynamic_dimensions(file: ModelFile, feeds: Mapping[str, Any]) -> bool:
    shapes = (x.shape for x in file.inputs if x.name in file.graph.inputs or x.name in feeds)
    return any(shape is None or not all(isinstance(n, int) for n in shape) for shape in shapes)


def _reachable(file: ModelFile, feeds: Mapping[str, Any]) -> Graph:
    available, nodes, bound = {*feeds, *file.constants}, [], bind(file.graph).nodes
    for node in bound:
        nested = (inner for graph in node.subgraphs for inner in graph.walk())
        if available.issuperset(node.reads) and not any(x.complaint for x in (node, *nested)):
            nodes.append(node)
            available.update(node.outputs)
    kept = set(nodes)
    wanted = [name for node in bound if node not in kept for name in node.reads]
    outputs = (name for name in (*file.graph.outputs, *wanted) if name in available)
    inputs = (name for name in file.graph.inputs if name in feeds)
    return Graph(tuple(inputs), tuple(nodes), tuple(dict.fromkeys(outputs)))


def _try_jit(structure: Structure, feeds: Mapping[str, Any]) -> Jit:
    nodes = list(structure.file.graph.pruned().walk())
    if name := _first_untraceable(feeds):
        reader = next((node for node in nodes if name in node.reads), None)
        return _blocked(reader, f"input {name!r} {_UNTRACEABLE}")
    verdict = Jit(True)

    def call(inputs: dict[str, Any], key: jax.Array) -> None:
        nonlocal verdict
        outputs = structure.runner.run(inputs, StandIns(), jax.random.wrap_key_data(key))
        if name := _first_untraceable(outputs):
            verdict = _blocked(
                structure.file.graph.producers.get(name), f"output {name!r} {_UNTRACEABLE}"
            )

    try:
        jax.eval_shape(call, abstract(dict(feeds)), jax.ShapeDtypeStruct((2,), np.uint32))
    except Onnx2JaxError as error:
        if error.node is None:
            return Jit(False, reason=str(error))
        node = error.node.file_nodes[0]
        return Jit(False, node.label, node.operator, str(error))
    return verdict


def _first_untraceable(values: Mapping[str, Any]) -> str | None:
    """Sequences and maps are pytrees, so only their elements matter."""
    found = (name for name in values if any(map(is_host_only, jax.tree.leaves(values[name]))))
    return next(found, None)


def _blocked(node: Node | None, reason: str) -> Jit:
    if node is None:
        return Jit(False, reason=reason)
    return Jit(False, node.label, node.operator, f"at {node}, {reason}")
