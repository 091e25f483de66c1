"""The multiplications and additions in matrix products. Other work is not counted.

A count follows the operator's definition, whatever the kernel: masked scores count as any others.
"""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from onnx2jax.ir import Graph, Node

Shape = tuple[int, ...]
Shapes = Mapping[str, Shape]


class Total(NamedTuple):
    flops: int
    #: False if there may be more: a product's shapes, or the passes of a loop, are unknown.
    complete: bool


def count_flops(node: Node, shapes: Shapes) -> int:
    """Zero if the node has no product, or its shapes are unknown. Subgraphs are left out."""
    return _own(node, shapes).flops


def total_flops(graph: Graph, shapes: Shapes) -> Total:
    """An If counts as its costlier branch, and a Loop as one pass."""
    parts = [part(node, shapes) for node in graph.nodes for part in (_own, _nested)]
    return Total(sum(part.flops for part in parts), all(part.complete for part in parts))


def _own(node: Node, shapes: Shapes) -> Total:
    try:
        return Total(2 * _multiplications(_Shaped(node, shapes)), True)
    except LookupError:
        return Total(0, False)


def _nested(node: Node, shapes: Shapes) -> Total:
    totals = [total_flops(graph, shapes) for graph in node.subgraphs]
    if node.operator == "If":
        # A branch that these inputs rule out has no shapes.
        complete = node.outputs[0] in shapes and any(total.complete for total in totals)
        return Total(max(totals).flops, complete)
    flops, complete = sum(x.flops for x in totals), all(x.complete for x in totals)
    if node.operator == "Scan" and node.opset > 8 and node.inputs[-1] in shapes:
        axis = node.attributes.get("scan_input_axes", (0,))[-1]
        return Total(flops * shapes[node.inputs[-1]][axis], complete)
    return Total(flops, complete and not flops)


class _Shaped(NamedTuple):
    node: Node
    shapes: Shapes

    def shape(self, index: int) -> Shape:
        return self.shapes[self.node.inputs[index]]

    def size(self, index: int) -> int:
        return math.prod(self.shape(index))

    def rows(self, index: int) -> int:
        """How many earlier positions a cache holds."""
        return self.shape(index)[-2] if self.node.input(index) else 0

    @property
    def results(self) -> int:
        return math.prod(self.shapes[self.node.outputs[0]])


def _multiplications(x: _Shaped) -> int:
    attributes = x.node.attributes
    match x.node.op_type:
        case "Conv" | "ConvInteger" | "DeformConv" | "FusedConv":
            return x.results * math.prod(x.shape(1)[1:])
        case "QLinearConv":
            return x.results * math.prod(x.shape(3)[1:])
        case "CausalConvWithState":
            return x.results * x.shape(1)[-1]
        case "ConvTranspose":
            return x.size(0) * math.prod(x.shape(1)[1:])
        case "Gemm" | "FusedGemm" | "QGemm":
            return x.results * x.shape(0)[0 if attributes.get("transA") else 1]
        case "FusedMatMul" if attributes.get("transA") and len(x.shape(0)) > 1:
            return x.results * x.shape(0)[0 if attributes.get("transBatchA") else -2]
        case name if name == "Dense" or "MatMul" in name:
            return x.results * x.shape(0)[-1]
        case "Einsum":
            return _einsum(attributes["equation"], [x.shapes[name] for name in x.node.inputs])
        case "RNN" | "GRU" | "LSTM" | "DynamicQuantizeLSTM":
            return math.prod(x.shape(0)[:2]) * (x.size(1) + x.size(2))
        case "LinearClassifier" | "LinearRegressor":
            return math.prod(x.shape(0)[:-1]) * len(attributes["coefficients"])
        case "Attention" if x.node.domain == "com.microsoft":
            return _projected_attention(x, past=4)
        case "QAttention":
            return _projected_attention(x, past=8)
        case "Attention" if x.node.domain:
            return x.results // x.shape(2)[-1] * x.shape(1)[-1] * (x.shape(0)[-1] + x.shape(2)[-1])
        case "Attention" | "FlexAttention":
            return (x.size(0) + x.results) * (x.rows(1) + x.rows(4))
        case "MultiHeadAttention":
            return _multi_head_attention(x)
        case "GroupQueryAttention":  # the present keys are all that it attends to
            return 2 * x.results * x.shapes[x.node.outputs[1]][2]
        case "LinearAttention":
            return _linear_attention(x)
    return 0


def _projected_attention(x: _Shaped, past: int) -> int:
    attributes, (batch, length, _) = x.node.attributes, x.shape(0)
    width: int = attributes.get("qkv_hidden_sizes", [x.shape(1)[1] // 3])[0]
    keys = x.rows(past) + (0 if attributes.get("past_present_share_buffer") else length)
    return batch * length * x.size(1) + (batch * length * width + x.results) * keys


def _multi_head_attention(x: _Shaped) -> int:
    packed = len(x.shape(0)) == 5
    key = x.shape(0 if packed else 1)
    new = 0 if x.node.input(6) and x.node.input(8) else key[2 if len(key) == 4 else 1]
    return (x.size(0) // (3 if packed else 1) + x.results) * (new + x.rows(6))


def _linear_attention(x: _Shaped) -> int:
    """Each step writes the state and reads it for the queries. A delta rule reads it once more."""
    features: int = x.shape(1)[-1] // x.node.attributes["kv_num_heads"]
    passes = 1 + ("delta" in x.node.attributes.get("update_rule", "gated_delta"))
    return features * (passes * x.size(2) + x.results)


def _einsum(equation: str, shapes: Sequence[Shape]) -> int:
    """As if the operands were multiplied in pairs, from the left."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    sizes: dict[str, int] = {}
    terms = []
    for term, shape in zip(left.split(","), shapes, strict=False):
        before, _, after = term.partition("...")
        batch = [f".{axis}" for axis in range(len(before + after) - len(shape), 0)]
        terms.append([*before, *batch, *after])
        for label, size in zip(terms[-1], shape, strict=False):
            sizes[label] = sizes.get(label, 1) if size == 1 else size
    letters = Counter(re.findall(r"\w", left))
    kept = set(right) if arrow else {label for label, count in letters.items() if count == 1}
    kept |= {label for label in sizes if label.startswith(".")}
    total, held = 0, set(terms[0])
    for index, labels in enumerate(terms[1:], 2):
        held.update(labels)
        total += math.prod(sizes[label] for label in held)
        held &= kept.union(*terms[index:])
    return total
