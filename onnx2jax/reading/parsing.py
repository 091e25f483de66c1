"""From a graph's proto to sorted nodes, still under the file's own names.

Initializers become Constant nodes, so that each name in a scope is an input or a node's output.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import onnx
from onnx import AttributeProto

from onnx2jax.dtypes import NDArray
from onnx2jax.ir import Graph, Node
from onnx2jax.reading import protos, tensors
from onnx2jax.reading.protos import text, value_spec
from onnx2jax.support.text import first_few

_FIELDS: dict[int, str] = {
    AttributeProto.FLOAT: "f",
    AttributeProto.INT: "i",
    AttributeProto.STRING: "s",
    AttributeProto.TENSOR: "t",
    AttributeProto.GRAPH: "g",
    AttributeProto.TYPE_PROTO: "tp",
    AttributeProto.FLOATS: "floats",
    AttributeProto.INTS: "ints",
    AttributeProto.STRINGS: "strings",
    AttributeProto.TENSORS: "tensors",
    AttributeProto.GRAPHS: "graphs",
    AttributeProto.TYPE_PROTOS: "type_protos",
}


@dataclass(frozen=True)
class Reference:
    """In a function, an attribute whose value is that of the call's attribute `name`."""

    name: str


@dataclass(frozen=True)
class Function:
    body: Graph
    defaults: Mapping[str, Any]


def parse(proto: onnx.ModelProto, arrays: Sequence[NDArray]) -> tuple[Graph, dict[str, Function]]:
    """The main graph, and the local functions under the `operator` of the nodes that call them."""
    opsets = protos.opsets(proto) or {"": 1}
    functions = {}
    local = frozenset(function.name for function in proto.functions)
    for function in proto.functions:
        parser = _Parser(opsets | protos.opsets(function), arrays, local)
        name = _op_type(function.name, function.overload)
        call = Node(name, (), (), domain=protos.domain(function.domain))
        body = parser.body(_names(function.input), [], function.node, _names(function.output))
        functions[call.operator] = Function(body, parser.attributes(function.attribute_proto))
    return _Parser(opsets, arrays, local).graph(proto.graph), functions


@dataclass(frozen=True)
class _Parser:
    opsets: Mapping[str, int]
    arrays: Sequence[NDArray]
    function_names: frozenset[str]

    def graph(self, graph: onnx.GraphProto) -> Graph:
        # Of two initializers with one name the later counts, as in onnxruntime.
        values = {text(x.name): tensors.attached(x, self.arrays) for x in graph.initializer}
        constants = [Node("Constant", (), (name,), {"value": x}) for name, x in values.items()]
        ranks = [(text(x.name), len(x.type.tensor_type.shape.dim)) for x in graph.input]
        inputs = tuple(name for name, _ in ranks if name not in values)
        body = self.body(inputs, constants, graph.node, _names(x.name for x in graph.output))
        return replace(body, vectors=frozenset(name for name, rank in ranks if rank == 1))

    def body(
        self,
        inputs: tuple[str, ...],
        constants: list[Node],
        nodes: Iterable[onnx.NodeProto],
        outputs: tuple[str, ...],
    ) -> Graph:
        # As in onnxruntime, a node without inputs or outputs is dropped, and a Constant node
        # takes the place of an initializer with its name.
        parsed = [self._node(node) for node in nodes if node.input or node.output]
        later = {name for node in parsed if node.operator == "Constant" for name in node.outputs}
        kept = (node for node in constants if later.isdisjoint(node.outputs))
        return Graph(inputs, _in_order([*kept, *parsed], inputs), outputs)

    def attributes(self, given: Iterable[AttributeProto]) -> dict[str, Any]:
        # consumed_inputs is opset 1's memory hint.
        return {text(x.name): self._attribute(x) for x in given if x.name != "consumed_inputs"}

    def _node(self, proto: onnx.NodeProto) -> Node:
        domain = protos.domain(proto.domain)
        if not domain and domain not in self.opsets:
            raise ValueError(f"it uses {text(proto.op_type)!r}, but names no opset of ai.onnx")
        # ONNX leaves attributes that start with two underscores to tools. Operators ignore them.
        is_call = proto.op_type in self.function_names
        attributes = [x for x in proto.attribute[:] if is_call or not text(x.name).startswith("__")]
        return Node(
            _op_type(proto.op_type, proto.overload),
            _names(proto.input[:]),
            _names(proto.output[:]),
            self.attributes(attributes),
            text(proto.name),
            domain,
            self.opsets.get(domain, 1),
        )

    def _attribute(self, attribute: AttributeProto) -> Any:
        if attribute.ref_attr_name:
            return Reference(text(attribute.ref_attr_name))
        filled = [x.name for x, _ in attribute.ListFields() if x.name in _FIELDS.values()]
        # The first IR version gave attributes no type, and some writers leave out a zero.
        field = _FIELDS.get(attribute.type) or next(iter(filled), "")
        if field not in filled and (filled or field in ("", "t", "g")):
            raise ValueError(f"the attribute {text(attribute.name)!r} has no value of its type")
        value = getattr(attribute, field)
        if field in ("ints", "floats"):
            return tuple(value[:])
        return tuple(map(self._value, value)) if field[1:].endswith("s") else self._value(value)

    def _value(self, value: Any) -> Any:
        if isinstance(value, bytes):
            with suppress(UnicodeDecodeError):  # a custom operator may keep any bytes in a string
                return value.decode()
        if isinstance(value, onnx.TensorProto):
            return tensors.attached(value, self.arrays)
        if isinstance(value, onnx.GraphProto):
            return replace(self.graph(value), declared=tuple(map(value_spec, value.output)))
        return value


def _op_type(name: str, overload: str) -> str:
    return f"{text(name)}:{text(overload)}" if overload else text(name)


def _names(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(map(text, names))


def _in_order(nodes: Sequence[Node], inputs: Iterable[str]) -> tuple[Node, ...]:
    """Nodes that are in order already stay so. There is no recursion, as chains can be long."""
    producers = _producers(nodes, inputs)
    placed: dict[Node, None] = {}
    for last in nodes:
        # The nodes being visited, each waiting for the next, with what it has yet to look at.
        path = {last: iter(last.reads)}
        while path:
            for name in next(reversed(path.values())):
                if (producer := producers.get(name)) and producer not in placed:
                    if producer in path:
                        raise ValueError(_cycle(name, list(path)[list(path).index(producer) :]))
                    path[producer] = iter(producer.reads)
                    break
            else:
                placed[path.popitem()[0]] = None
    return tuple(placed)


def _producers(nodes: Sequence[Node], inputs: Iterable[str]) -> dict[str, Node | None]:
    producers: dict[str, Node | None] = {}
    produced = ((name, node) for node in nodes for name in node.outputs)
    for name, node in (*((name, None) for name in inputs), *produced):
        if name in producers:
            raise ValueError(f"{name!r} is defined twice, the second time by {node or 'an input'}")
        if name:
            producers[name] = node
    return producers


def _cycle(name: str, nodes: list[Node]) -> str:
    labels = first_few([node.label for node in nodes], 5)
    return f"it has a cycle, in which {name!r} depends on itself through the nodes {labels}"
