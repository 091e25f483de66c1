"""A small text classifier, written down as each exporter would, and the same in plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
from onnx import helper, numpy_helper

from tests.kit import Case, f32, i64

WIDTH, HEADS, INNER, WORDS, CLASSES = 16, 2, 32, 20, 3
#: The params of one layer.
LAYER_SIZE = 4 * (WIDTH + 1) * WIDTH + 2 * INNER * WIDTH + INNER + 5 * WIDTH
FEEDS = {"ids": i64([[1, 5, 9, 3], [2, 2, 7, 0]]), "mask": i64([[1, 1, 1, 1], [1, 1, 1, 0]])}


class Exporter:
    """Names nodes and weights in the way of "legacy" or "dynamo" PyTorch, or of "tensorflow"."""

    def __init__(self, style="legacy"):
        self.style, self.nodes, self.constants = style, [], {}
        #: The weights by their paths in the source model.
        self.state = {}
        self._rng = np.random.default_rng(0)

    def add(self, path, op_type, *inputs, output=None, **attributes):
        """`path` has a slash between modules. In any style, a legacy export names the output."""
        count = sum(x.output[0].startswith(f"/{path}/{op_type}") for x in self.nodes)
        name = f"/{path}/{op_type}{f'_{count}' * bool(count)}".replace("//", "/")
        named = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        node = helper.make_node(op_type, named, [output or f"{name}_output_0"], name, **attributes)
        if self.style == "dynamo":
            node.name = f"node_{len(self.nodes)}"
            scopes = ["", path.replace("/", "."), node.name]
            helper.set_metadata_props(node, {"pkg.torch.onnx.name_scopes": repr(scopes)})
        elif self.style == "tensorflow":
            node.name = f"StatefulPartitionedCall{name}"
        self.nodes.append(node)
        return node.output[0]

    def weight(self, path, leaf, *shape, transposed=False):
        name = f"{path.replace('/', '.')}.{leaf}"
        self.state[name] = value = f32(self._rng.normal(0, shape[0] ** -0.5, shape))
        if self.style == "tensorflow":
            return self._constant(value, f"{path}/ReadVariableOp_{len(self.constants)}:0")
        return self._constant(value, None if transposed else name)

    def linear(self, path, x, inputs, outputs, output=None):
        w = self.weight(path, "weight", inputs, outputs, transposed=True)
        bias = self.weight(path, "bias", outputs)
        return self.add(path, "Add", bias, self.add(path, "MatMul", x, w), output=output)

    def case(self, feeds, dims, outputs):
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), dims)
            for name, x in feeds.items()
        ]
        results = [helper.make_tensor_value_info(name, 1, outputs[name]) for name in outputs]
        tensors = [numpy_helper.from_array(x, name) for name, x in self.constants.items()]
        graph = helper.make_graph(self.nodes, "model", inputs, results, tensors)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)
        return Case(model, feeds, rtol=1e-4, atol=1e-5)

    def _constant(self, value, name=None):
        stem = "val_" if self.style == "dynamo" else "onnx::MatMul_"
        self.constants[name := name or f"{stem}{len(self.constants)}"] = value
        return name


def classifier(style="legacy", layers=2):
    """The case, and the source model's weights."""
    e = Exporter(style)
    h = e.add("embeddings", "Gather", e.weight("embeddings", "weight", WORDS, WIDTH), "ids")
    hidden = e.add("", "Sub", f32(1), e.add("", "Cast", "mask", to=1))
    bias = e.add("", "Unsqueeze", e.add("", "Mul", hidden, f32(-1e4)), i64([1, 2]))
    for index in range(layers):
        h = _layer(e, f"encoder/layer.{index}", h, bias)
    first = e.add("", "Gather", h, i64(0), axis=1)
    w = e.weight("classifier", "weight", CLASSES, WIDTH)
    b = e.weight("classifier", "bias", CLASSES)
    e.add("classifier", "Gemm", first, w, b, output="logits", transB=1)
    return e.case(FEEDS, ["batch", "length"], {"logits": ["batch", CLASSES]}), e.state


def _layer(e, path, x, bias):
    def heads(name, order):
        y = e.linear(f"{at}/{name}", x, WIDTH, WIDTH)
        return e.add(at, "Transpose", e.add(at, "Reshape", y, split), perm=order)

    def norm(name, a, b):
        weights = (e.weight(f"{path}/{name}", leaf, WIDTH) for leaf in ("weight", "bias"))
        return e.add(f"{path}/{name}", "LayerNormalization", e.add(path, "Add", a, b), *weights)

    at = f"{path}/attention"
    shape = e.add(at, "Shape", x)
    front = e.add(at, "Slice", shape, i64([0]), i64([2]))
    split = e.add(at, "Concat", front, i64([HEADS, WIDTH // HEADS]), axis=0)
    scores = e.add(at, "MatMul", heads("query", [0, 2, 1, 3]), heads("key", [0, 2, 3, 1]))
    scores = e.add(at, "Add", e.add(at, "Div", scores, f32((WIDTH // HEADS) ** 0.5)), bias)
    mixed = e.add(at, "MatMul", e.add(at, "Softmax", scores), heads("value", [0, 2, 1, 3]))
    mixed = e.add(at, "Reshape", e.add(at, "Transpose", mixed, perm=[0, 2, 1, 3]), shape)
    x = norm("norm", e.linear(f"{at}/out", mixed, WIDTH, WIDTH), x)
    inner = e.add(path, "Gelu", e.linear(f"{path}/up", x, WIDTH, INNER))
    return norm("last", e.linear(f"{path}/down", inner, INNER, WIDTH), x)


def by_hand(state, ids, mask, heads=HEADS, change=lambda path, y: y):
    """The last layer's output. `change` gets that of each linear layer."""

    def linear(path, x):
        return change(path, x @ state[f"{path}.weight"] + state[f"{path}.bias"])

    def norm(path, x):
        return jax.nn.standardize(x) * state[f"{path}.weight"] + state[f"{path}.bias"]

    x = jnp.asarray(state["embeddings.weight"])[ids]
    bias = (1.0 - mask)[:, None, None] * -1e4
    for path in [name.removesuffix(".up.bias") for name in sorted(state) if "up.bias" in name]:
        q, k, v = (
            linear(f"{path}.attention.{name}", x).reshape(*ids.shape, heads, -1)
            for name in ("query", "key", "value")
        )
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5 + bias
        mixed = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v).reshape(x.shape)
        x = norm(f"{path}.norm", linear(f"{path}.attention.out", mixed) + x)
        inner = jax.nn.gelu(linear(f"{path}.up", x), approximate=False)
        x = norm(f"{path}.last", linear(f"{path}.down", inner) + x)
    return x


def logits_by_hand(state, change=lambda path, y: y):
    first = by_hand(state, **FEEDS, change=change)[:, 0]
    return first @ state["classifier.weight"].T + state["classifier.bias"]
