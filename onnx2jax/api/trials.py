"""Made-up inputs, for finding out what a file does not declare."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from onnx2jax import dtypes
from onnx2jax.errors import Onnx2JaxError
from onnx2jax.ir import Module, Node, ValueSpec

#: Sizes, by the name of an input and an axis of it.
Widths: TypeAlias = Mapping[tuple[str, int], int]

#: The batch, other dynamic axes, and those of a `past` input. Sizes of 1 come last, because a
#: Squeeze without axes would drop them.
TRIAL_SIZES = (
    (2, 32, 32),
    (2, 224, 224),
    (2, 48, 48),
    (2, 2, 0),
    (2, 2, 2),
    (2, 1024, 0),
    (1, 32, 0),
    (1, 224, 0),
    (1, 1, 0),
)
#: Like elementwise operators, they leave a tensor's channels where and as many as they are.
_KEEP_CHANNELS = ("Identity", "Pad", "BatchNormalization", "QuantizeLinear", "DequantizeLinear")


def made_up_feeds(module: Module, sizes: tuple[int, int, int]) -> dict[str, Any]:
    signature, widths = module.signature, input_widths(module)
    return signature.checked({x.name: _made_up(x, sizes, widths) for x in signature.required})


def input_widths(module: Module) -> Widths:
    """The channels or features that the weights of the first layers demand."""
    # For a tensor that is still laid out like an input: that input, and which axes it has of it.
    views = {x.name: (x.name, [*range(len(x.shape))]) for x in module.signature.required if x.shape}
    widths: dict[tuple[str, int], int] = {}
    for node in module.graph.nodes:
        read = node.inputs if node.lowering.elementwise else node.inputs[:1]
        if not (found := [views[x] for x in read if x in views]):
            continue
        name, axes = found[0]
        if node.lowering.elementwise or node.is_op(*_KEEP_CHANNELS):
            views[node.outputs[0]] = name, axes
        elif node.is_op("Transpose"):
            order = node.attributes.get("perm", range(len(axes))[::-1])
            if sorted(order) == sorted(axes):
                views[node.outputs[0]] = name, [axes[i] for i in order]
        elif (demand := _demand(node, module)) and -demand[0] <= len(axes):
            widths.setdefault((name, axes[demand[0]]), demand[1])
    return widths


def _demand(node: Node, module: Module) -> tuple[int, int] | None:
    """An axis of a layer's first input, counted from the end, and the size that it must have."""
    shape = module.type_of(node.input(1)).shape or ()
    if len(sizes := [size for size in shape if size is not None]) < max(len(shape), 2):
        return None
    if node.is_op("Conv"):
        return 1 - len(sizes), sizes[1] * node.attribute("group")
    if node.is_op("Gemm"):
        return -2 if node.attribute("transA") else -1, sizes[bool(node.attribute("transB"))]
    return (-1, sizes[-2]) if node.is_op("MatMul") else None


def _made_up(spec: ValueSpec, sizes: tuple[int, int, int], widths: Widths) -> Any:
    if spec.kind == "map":
        return {}
    if spec.shape is None or spec.dtype is None:
        raise Onnx2JaxError(f"the input {spec.name!r} has no declared rank")
    batch, other = sizes[0], sizes[2] if spec.name.startswith("past") else sizes[1]
    shape = [
        size if isinstance(size, int) else widths.get((spec.name, axis), other if axis else batch)
        for axis, size in enumerate(spec.shape)
    ]
    array = np.full(shape, "a" if spec.dtype == dtypes.STRING else 1, spec.dtype)
    return array if spec.kind == "tensor" else [array, array]
