"""What the passes make of a model."""

from collections import Counter
from dataclasses import dataclass

from onnx2jax.ir import Module, Node
from onnx2jax.lowering import INTERNAL
from onnx2jax.passes.fuse.layers import INPUTS


@dataclass(frozen=True)
class OptimizedNode:
    operator: str
    #: What a layer has taken in, such as "bias" and "Relu".
    carries: list[str]
    result: str
    type: str
    #: The file's nodes that it stands for.
    nodes: list[str]


@dataclass(frozen=True)
class Optimization:
    op_counts: dict[str, int]
    nodes: list[OptimizedNode]
    #: The `rewrite`, the `node` at which its pattern ends, and the `reason`.
    not_fused: list[dict[str, str]]


def describe_optimization(module: Module) -> Optimization:
    nodes = [
        OptimizedNode(
            node.operator,
            _carried(node),
            result := next(filter(None, node.outputs)),
            str(module.type_of(result)),
            [source.label for source in node.file_nodes],
        )
        for node in module.graph.walk()
    ]
    counts = dict(Counter(node.operator for node in nodes).most_common())
    return Optimization(counts, nodes, [declined._asdict() for declined in module.declined])


def _carried(node: Node) -> list[str]:
    if not node.is_op(f"{INTERNAL}.Dense", f"{INTERNAL}.Conv"):
        return []
    given = {role for role, name in zip(INPUTS, node.inputs, strict=False) if name}
    words = {"scale": "quantised weights", "bias": "bias"}
    names = {"Add": "residual", "ToGrid": "quantisation"}
    steps = (names.get(step.op_type, step.op_type) for step in node.attribute("steps"))
    return [*(word for role, word in words.items() if role in given), *steps]
