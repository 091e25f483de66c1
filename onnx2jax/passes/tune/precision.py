"""Computing the matrix products and convolutions in bfloat16, and all else as the file says."""

from collections.abc import Iterator
from dataclasses import replace

from onnx2jax.ir import Graph, Module, Node
from onnx2jax.lowering.registry import make_node

_PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose", "onnx2jax.Dense", "onnx2jax.Conv")


def multiply_in_bfloat16(module: Module) -> Module:
    """The casts of weights are hoisted afterwards, so the device keeps those in bfloat16."""
    return module.rewritten(_wrapped) if module.options.precision == "bfloat16" else module


def _wrapped(graph: Graph) -> Iterator[Node]:
    lowered: dict[str, str] = {}
    for node in graph.nodes:
        if not node.is_op(*_PRODUCTS) or node.attribute("dynamic"):
            yield node
            continue
        factors, [output] = node.inputs[:2], node.outputs
        for index, name in enumerate(factors):
            if name not in lowered:
                lowered[name] = f"{output}#low{index}"
                yield make_node("onnx2jax.ToBfloat16", [name], [lowered[name]], replacing=[node])
        inputs = (*(lowered[name] for name in factors), *node.inputs[2:])
        yield replace(node, inputs=inputs, outputs=(f"{output}#product",), name=node.label)
        restored = (f"{output}#product", factors[0])
        yield make_node("onnx2jax.FromBfloat16", restored, [output], replacing=[node])
