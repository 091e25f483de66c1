"""Merging dense layers that share their input, such as attention's Q, K and V."""

from collections import defaultdict
from collections.abc import Hashable, Iterator

import numpy as np

from onnx2jax.ir import Constant, Graph, Module, Node, Weight
from onnx2jax.lowering.registry import make_node


def merge_sibling_products(module: Module) -> Module:
    """One wide product keeps a processor busier. The joined weights are hoisted afterwards."""
    zeros: dict[str, Constant] = {}

    def key(node: Node) -> Hashable:
        if not node.is_op("onnx2jax.Dense") or node.inputs[3:] or any(node.attributes.values()):
            return node
        weight, bias = (module.constants.get(node.input(index)) for index in (1, 2))
        if not isinstance(weight, Weight):
            return node
        if module.separate_params and any(leaf.param for leaf in weight.leaves):
            return node
        if not node.input(2) or (bias is not None and bias.shape == weight.shape[1:]):
            return node.inputs[0], weight.shape[0], weight.dtype
        return node

    def bias_of(node: Node) -> str:
        if not (name := node.input(2)):
            weight, name = module.constants[node.inputs[1]], f"{node.inputs[1]}#no bias"
            zeros[name] = np.zeros(weight.shape[1], weight.dtype)
        return name

    def merged(graph: Graph) -> Iterator[Node]:
        families: dict[Hashable, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            families[key(node)].append(node)
        joined: dict[tuple[str, ...], str] = {}  # layers may share their weights
        for family in families.values():  # each where its first member stood
            if len(family) == 1:
                yield from family
                continue
            name, operands = family[0].outputs[0], [tuple(node.inputs[1] for node in family)]
            if any(node.input(2) for node in family):
                operands.append(tuple(map(bias_of, family)))
            for index, parts in enumerate(operands):
                if parts not in joined:
                    joined[parts] = f"{name}#joined{index}"
                    yield make_node(
                        "Concat", parts, [joined[parts]], {"axis": -1}, replacing=family
                    )
            inputs = (family[0].inputs[0], *(joined[parts] for parts in operands))
            yield make_node("onnx2jax.Dense", inputs, [f"{name}#all"], replacing=family)
            cuts = {"axis": -1, "split": tuple(module.constants[w].shape[1] for w in operands[0])}
            outputs = [node.outputs[0] for node in family]
            yield make_node("Split", [f"{name}#all"], outputs, cuts, replacing=family, opset=11)

    return module.rewritten(merged, zeros)
