"""From a `ModelProto` to frozen nodes, with local functions inlined and nodes sorted."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from onnx2jax.dtypes import NDArray
from onnx2jax.errors import LoadError, Onnx2JaxWarning
from onnx2jax.graph import sources, tensors
from onnx2jax.graph.nodes import Graph, Node
from onnx2jax.graph.signature import ValueSpec

_CONSTANT_DTYPES = {"float": np.float32, "int": np.int64, "string": object}


@dataclass(frozen=True, eq=False)
class Contents:
    """A whole ONNX model, apart from any file."""

    #: The serialised `ModelProto`, in which each tensor's location is an index into `arrays`.
    skeleton: bytes
    arrays: tuple[NDArray, ...]


@dataclass(frozen=True, eq=False)
class ModelFile:
    """What an ONNX file holds."""

    graph: Graph
    constants: Mapping[str, NDArray]
    inputs: tuple[ValueSpec, ...]  # with those that an initializer gives a default
    outputs: tuple[ValueSpec, ...]
    contents: Contents


def read_model(source: sources.Source) -> ModelFile:
    proto, origin = sources.read(source)
    _warn_of_newer_opsets(proto, origin.label)
    try:
        arrays = tuple(tensors.detach(proto, origin))
        return parse_model(Contents(proto.SerializeToString(), arrays))
    except (ValueError, TypeError, LookupError, RuntimeError) as error:
        raise LoadError(
            f"{origin.label} is not a valid ONNX graph: {_root_cause(error)}. "
            "Export the model again."
        ) from error


def parse_model(contents: Contents) -> ModelFile:
    proto = onnx.ModelProto.FromString(contents.skeleton)
    inputs = tuple(map(ValueSpec.from_proto, proto.graph.input))
    outputs = tuple(map(ValueSpec.from_proto, proto.graph.output))
    _forget_map_types(proto.graph)
    graph, constants = freeze(proto, contents.arrays)
    return ModelFile(graph, constants, inputs, outputs, contents)


def _forget_map_types(graph: onnx.GraphProto) -> None:
    """onnx_ir refuses to read them, and nodes need no types."""
    for value in (*graph.input, *graph.output, *graph.value_info):
        element = value.type
        while (kind := element.WhichOneof("value")) in ("sequence_type", "optional_type"):
            element = getattr(element, kind).elem_type
        if kind == "map_type":
            value.ClearField("type")
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.HasField("g"):
            _forget_map_types(attribute.g)


def freeze(
    proto: onnx.ModelProto, arrays: Sequence[NDArray] = ()
) -> tuple[Graph, dict[str, NDArray]]:
    """The main graph, and the constants of all graphs. `arrays` come from `tensors.detach`."""
    model = ir.serde.deserialize_model(proto)
    if model.functions:
        _align_opsets(model)
        InlinePass()(model)
    model.graph.sort()
    freezer = _Freezer(model, arrays)
    graph = freezer.graph(model.graph)
    if undefined := [name for name in graph.captures if name not in freezer.constants]:
        raise ValueError(f"no node, input or initializer defines {undefined[0]!r}")
    return graph, freezer.constants


def _align_opsets(model: ir.Model) -> None:
    """A function may import another opset than the model, if its operators are the same there."""

    def version(node: ir.Node, opset: int) -> int | None:
        known = onnx.defs.has(node.op_type, opset, node.domain)
        return (
            onnx.defs.get_schema(node.op_type, opset, node.domain).since_version if known else None
        )

    for function in model.functions.values():
        for domain, own in function.opset_imports.items():
            models = model.opset_imports.get(domain, own)
            nodes = (node for node in function.all_nodes() if node.domain == domain)
            if all(version(node, own) == version(node, models) for node in nodes):
                function.opset_imports[domain] = models


def _root_cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return str(error).rstrip(".")


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _warn_of_newer_opsets(proto: onnx.ModelProto, label: str) -> None:
    newest = {"": 29, "ai.onnx.ml": 5}  # what the lowerings were written against
    for opset in proto.opset_import:
        if opset.version > (known := newest.get(_domain(opset.domain), opset.version)):
            warnings.warn(
                f"{label} uses opset {opset.version} of {opset.domain or 'ai.onnx'}. Its "
                f"operators will keep their meaning from opset {known}, the newest known here.",
                Onnx2JaxWarning,
                stacklevel=4,
            )


class _Freezer:
    def __init__(self, model: ir.Model, arrays: Sequence[NDArray]) -> None:
        self.constants: dict[str, NDArray] = {}
        self._arrays = arrays
        self._opsets = {_domain(name): version for name, version in model.opset_imports.items()}
        self._names: dict[ir.Value, str] = {}
        self._taken: set[str] = set()
        # The main graph's values keep their names; a subgraph's give way.
        main = model.graph
        produced = (value for node in main for value in node.outputs)
        for value in (*main.inputs, *main.outputs, *main.initializers.values(), *produced):
            self._name(value)

    def graph(self, graph: ir.Graph) -> Graph:
        for value in graph.initializers.values():
            self.constants[self._name(value)] = self._attribute(value.const_value)
        nodes = []
        for node in map(self._node, graph):
            if node.operator == "Constant":
                self.constants[node.outputs[0]] = _constant_value(node)
            else:
                nodes.append(node)
        inputs = tuple(self._name(value) for value in graph.inputs if not value.is_initializer())
        outputs = tuple(map(self._name, graph.outputs))
        vectors = (value for value in graph.inputs if value.shape and value.shape.rank() == 1)
        return Graph(inputs, tuple(nodes), outputs, frozenset(map(self._name, vectors)))

    def _node(self, node: ir.Node) -> Node:
        domain = _domain(node.domain)
        attributes = {
            key: self._attribute(attribute.value)
            for key, attribute in node.attributes.items()
            if attribute.value is not None and key != "consumed_inputs"  # opset 1's memory hint
        }
        inputs = tuple(map(self._name, node.inputs))
        while inputs and not inputs[-1]:
            inputs = inputs[:-1]
        outputs = tuple(map(self._name, node.outputs))
        opset = self._opsets.get(domain, 1)
        return Node(node.op_type, inputs, outputs, attributes, node.name or "", domain, opset)

    def _attribute(self, value: Any) -> Any:
        if isinstance(value, int | float | str | bytes):
            return value
        if isinstance(value, ir.Graph):
            return self.graph(value)
        if isinstance(value, ir.ExternalTensor):
            return self._arrays[int(str(value.location))]
        if isinstance(value, ir.serde.TensorProtoTensor):
            return value.numpy()
        if isinstance(value, list | tuple):
            return tuple(map(self._attribute, value))
        return value

    def _name(self, value: ir.Value | None) -> str:
        if value is None or not value.name:
            return ""
        if value not in self._names:
            name = value.name
            while name in self._taken:
                name = f"{name}#{len(self._taken)}"
            self._taken.add(name)
            self._names[value] = name
        return self._names[value]


def _constant_value(node: Node) -> NDArray:
    if len(node.attributes) != 1:
        raise ValueError(f"{node} must have exactly one value")
    [(key, value)] = node.attributes.items()
    if key == "value":
        return np.asarray(value)
    return np.array(value, _CONSTANT_DTYPES[key.removeprefix("value_").removesuffix("s")])
