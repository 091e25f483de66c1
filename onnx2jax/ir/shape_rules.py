"""The shape of a node's first output. A rule that meets an unknown rank may raise TypeError."""

import math
from typing import Any

from onnx2jax.ir.module import Module
from onnx2jax.ir.nodes import Node
from onnx2jax.ir.types import Shape, broadcast

_SAME_SHAPE = {
    *("Identity", "Cast", "CastLike", "Dropout", "Clip", "CumSum", "Trilu", "ScatterND"),
    *("ScatterElements", "Softmax", "LogSoftmax", "BatchNormalization", "InstanceNormalization"),
    *("GroupNormalization", "LpNormalization", "LRN", "RotaryEmbedding", "QuantizeLinear"),
    *("DequantizeLinear", "DynamicQuantizeLinear", "RandomNormalLike", "RandomUniformLike"),
}
_SAME_RANK = {
    *("Pad", "Resize", "Upsample", "Tile", "TopK", "GatherElements", "Split", "Attention"),
    *("ConvTranspose", "MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool"),
    *("DepthToSpace", "SpaceToDepth"),
}
_MOST_AXES = 64  # as in NumPy


def first_shape(node: Node, module: Module) -> Shape:
    shapes: list[Any] = [module.type_of(name).shape for name in node.inputs if name]
    x = shapes[0] if shapes else None
    match node.operator:
        case name if name in _SAME_SHAPE:
            return x
        case name if name in _SAME_RANK:
            return _open(len(shapes[0]))
        case name if node.lowering.elementwise or name in (
            "LayerNormalization",
            "RMSNormalization",
        ):
            return broadcast(*shapes)
        case "MatMul" | "MatMulInteger":
            a, b = shapes[:2]
            batch: Any = broadcast(a[:-2], b[:-2])
            return (*batch, *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))
        case "Gemm" if len(shapes[0]) == len(shapes[1]) == 2:
            return None, shapes[1][0 if node.attribute("transB") else 1]
        case "Conv":
            return x and x[0], shapes[1][0], *_open(len(shapes[1]) - 2)
        case "Flatten":
            return _open(2)
        case "Range":
            return _open(1)
        case "Shape":
            return (x if x is None else len(x[node.attribute("start") : node.attribute("end")]),)
        case "Size":
            return ()
        case "Transpose":
            order = node.attribute("perm") or range(len(shapes[0]))[::-1]
            return tuple(x and x[axis] for axis in order)
        case "Gather":
            axis = node.attribute("axis") % len(shapes[0])
            return (*shapes[0][:axis], *shapes[1], *shapes[0][axis + 1 :])
        case "Concat":
            return _joined(shapes, node.attribute("axis"))
        case "Slice":
            return _sliced(node, module, shapes[0])
        case "Reshape" if node.opset >= 5:
            return tuple(size if size else None for size in _target(node.inputs[1], module))
        case "Expand":
            return broadcast(x, _target(node.inputs[1], module))
        case "ConstantOfShape":
            return _target(node.inputs[0], module)
        case "Unsqueeze":
            added, rest = integers(node, module, "axes", 1), iter(shapes[0])
            rank = len(shapes[0]) + len(added)
            ones = {axis % rank for axis in added}
            return tuple(1 if axis in ones else next(rest, None) for axis in range(rank))
        case name if name == "Squeeze" or name.startswith("Reduce"):
            axes = {axis % len(shapes[0]) for axis in integers(node, module, "axes", 1)}
            sizes = (1 if axis in axes else size for axis, size in enumerate(shapes[0]))
            kept = (n for i, n in enumerate(sizes) if node.attribute("keepdims") or i not in axes)
            return tuple(kept) if axes else None
    return None


def integers(node: Node, module: Module, attribute: str, index: int) -> Any:
    """A list that older opsets have as an attribute. None if it is an input that is not known."""
    if not node.input(index):
        return list(node.attributes.get(attribute, ()))
    value = module.known(node.inputs[index])
    return None if value is None else value.reshape(-1).tolist()


def _open(rank: int) -> tuple[None, ...]:
    if rank > _MOST_AXES:
        raise ValueError("no tensor has that many axes")
    return (None,) * rank


def _target(name: str, module: Module) -> tuple[int | None, ...]:
    """The shape that a tensor holds."""
    if (value := module.known(name)) is not None:
        return tuple(int(size) if size >= 0 else None for size in value.reshape(-1).tolist())
    shape: Any = module.type_of(name).shape
    return _open(math.prod(shape))


def _joined(shapes: list[Any], axis: int) -> Shape:
    filled = [shape for shape in shapes if shape != (0,)] or shapes  # as the lowering has it
    ranked = [shape for shape in filled if shape is not None]
    first = max(ranked, key=len)
    if len(first) == 1 and len(ranked) < len(filled):
        return None  # it may be an empty placeholder
    axis %= len(first)
    lengths = [shape[axis] if shape and len(shape) == len(first) else None for shape in filled]
    return (*first[:axis], None if None in lengths else sum(lengths), *first[axis + 1 :])  # type: ignore[arg-type]


def _sliced(node: Node, module: Module, shape: tuple[int | None, ...]) -> Shape:
    names = ("starts", "ends", "axes", "steps")
    starts, ends, axes, steps = (integers(node, module, x, i) for i, x in enumerate(names, 1))
    if None in (starts, ends, axes, steps) or any(step != 1 for step in steps):
        return _open(len(shape))
    sizes = list(shape)
    for axis, start, end in zip(axes or range(len(starts)), starts, ends, strict=True):
        sizes[axis] = (size := sizes[axis]) and len(range(size)[start:end])
    return tuple(sizes)
