"""Reading past the nodes that change nothing, so that patterns need not allow for them."""

from dataclasses import replace

from onnx2jax.ir import Module, Node


def skip_identities(module: Module) -> Module:
    """Such a node stays only where it names an output."""
    origins: dict[str, str] = {}
    for node in module.graph.walk():
        if node.outputs[0] and _changes_nothing(node, module):
            origins[node.outputs[0]] = origins.get(node.inputs[0], node.inputs[0])

    def redirected(node: Node) -> Node:
        inputs = tuple(origins.get(name, name) for name in node.inputs)
        return node if inputs == node.inputs else replace(node, inputs=inputs)

    return module.rewritten(lambda graph: map(redirected, graph.nodes)) if origins else module


def _changes_nothing(node: Node, module: Module) -> bool:
    if not node.is_op("Cast"):
        return node.is_op("Identity") and bool(node.inputs)
    given, result = (module.type_of(name).dtype for name in (node.inputs[0], node.outputs[0]))
    if given is None or result is None:
        return False
    return given == result and not given.name.startswith("float8")  # those casts saturate
