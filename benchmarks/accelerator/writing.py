"""Layers as ONNX nodes with random weights, spelled as PyTorch's exporter spells them."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from benchmarks.accelerator.architectures import Architecture


def write(architecture: Architecture, path: Path) -> None:
    net, types = Writer(), architecture.inputs()
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
        for name, (dtype, *shape) in types.items()
    ]
    results = architecture(net, {name: name for name in types})
    net.nodes += [helper.make_node("Identity", [x], [name]) for name, x in results.items()]
    outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in results]
    graph = helper.make_graph(net.nodes, path.stem, inputs, outputs, net.constants)
    opsets = [helper.make_opsetid("", 20)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), path)


class Writer:
    """A tensor is its name."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []
        self._rng = np.random.default_rng(0)

    def conv(self, name: str, x: str, inputs: int, outputs: int, size: int, stride: int) -> str:
        w = self._random(f"{name}.weight", (outputs, inputs, size, size), inputs**-0.5 / size)
        window = {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [size // 2] * 4}
        return self._op("Conv", x, w, self._bias(name, outputs), **window)

    def dense(self, name: str, x: str, inputs: int, outputs: int) -> str:
        w = self._random(f"{name}.weight", (inputs, outputs), 0.7 * inputs**-0.5)
        return self.add(self._op("MatMul", x, w), self._bias(name, outputs))

    def embed(self, name: str, ids: str, rows: int, width: int) -> str:
        return self._op("Gather", self._random(f"{name}.weight", (rows, width), 1), ids)

    def norm(self, name: str, x: str, width: int) -> str:
        scale = self._random(f"{name}.weight", (width,), 0.1, mean=1)
        return self._op("LayerNormalization", x, scale, self._bias(name, width))

    def add(self, x: str, y: str) -> str:
        return self._op("Add", x, y)

    def relu(self, x: str) -> str:
        return self._op("Relu", x)

    def gelu(self, x: str) -> str:
        return self._op("Gelu", x)

    def max_pool(self, x: str) -> str:
        return self._op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)

    def mean_pool(self, x: str) -> str:
        return self._op("Flatten", self._op("GlobalAveragePool", x))

    def padding_mask(self, mask: str) -> str:
        return self._penalty(self._real_keys(mask))

    def causal_mask(self, mask: str, ids: str) -> str:
        total, new = (self._op("Gather", self._op("Shape", x), np.int64(1)) for x in (mask, ids))
        keys = self._op("Range", np.int64(0), total, np.int64(1))
        queries = self._op("Range", self._op("Sub", total, new), total, np.int64(1))
        earlier = self._op("LessOrEqual", keys, self._op("Unsqueeze", queries, np.int64([1])))
        return self._penalty(self._op("And", earlier, self._real_keys(mask)))

    def attention(
        self, q: str, k: str, v: str, heads: int, features: int, mask: str, past: Any
    ) -> tuple[str, tuple[str, str]]:
        split = (self._op("Reshape", x, np.int64([0, 0, heads, features])) for x in (q, k, v))
        q, k, v = (self._op("Transpose", x, perm=[0, 2, 1, 3]) for x in split)
        if past:
            k, v = (self._op("Concat", *pair, axis=2) for pair in zip(past, (k, v), strict=True))
        scores = self._op("MatMul", q, self._op("Transpose", k, perm=[0, 1, 3, 2]))
        scores = self.add(self._op("Div", scores, np.float32(features**0.5)), mask)
        y = self._op("MatMul", self._op("Softmax", scores), v)
        y = self._op("Transpose", y, perm=[0, 2, 1, 3])
        return self._op("Reshape", y, np.int64([0, 0, heads * features])), (k, v)

    def _real_keys(self, mask: str) -> str:
        return self._op("Unsqueeze", self._op("Cast", mask, to=TensorProto.BOOL), np.int64([1, 2]))

    def _penalty(self, allowed: str) -> str:
        return self._op("Where", allowed, np.float32(0), np.finfo(np.float32).min)

    def _op(self, op_type: str, *inputs: Any, **attributes: Any) -> str:
        output = f"{op_type}_{len(self.nodes)}"
        names = [
            x if isinstance(x, str) else self._constant(f"{output}.{index}", x)
            for index, x in enumerate(inputs)
        ]
        self.nodes.append(helper.make_node(op_type, names, [output], **attributes))
        return output

    def _bias(self, name: str, width: int) -> str:
        return self._random(f"{name}.bias", (width,), 0.02)

    def _random(self, name: str, shape: tuple[int, ...], spread: float, mean: float = 0) -> str:
        return self._constant(name, mean + spread * self._rng.standard_normal(shape, np.float32))

    def _constant(self, name: str, value: Any) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(value), name))
        return name
