"""Computing the matrix products and convolutions in bfloat16, and all else as the file says."""

from collections.abc import Iterator
from dataclasses import replace

from onnx2jax.ir.nodes import Graph, Node
from onnx2jax.lowering import INTERNAL
from onnx2jax.passes.matching import is_op

_PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose")


def multiply_in_bfloat16(graph: Graph) -> Graph:
    """The casts of weights are hoisted afterwards, so the device keeps those in bfloat16."""

    def wrapped(graph: Graph) -> Iterator[Node]:
        lowered: set[str] = set()
        for node in graph.nodes:
            if not any(is_op(node, op_type) for op_type in _PRODUCTS):
                yield node
                continue
            factors, [output] = node.inputs[:2], node.outputs
            for name in factors:
                if name not in lowered:
                    lowered.add(name)
                    yield Node("ToBfloat16", (name,), (f"{name}#low",), {}, node.label, INTERNAL)
            inputs = (*(f"{name}#low" for name in factors), *node.inputs[2:])
            yield replace(node, inputs=inputs, outputs=(f"{output}#product",))
            restored = (f"{output}#product", factors[0])
            yield Node("FromBfloat16", restored, (output,), {}, node.label, INTERNAL)

    return graph.rewritten(wrapped)
