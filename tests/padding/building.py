"""Models as expressions, such as `op.Reshape(f32[n, m, 2], [m, -1])`.

`f32[n, 4]` is an input whose first axis varies, and `f32[3, 4]` is a weight. As an operand, `n` is
a size that the model reads from a shape. Numbers and lists are constants.
"""

import inspect
import operator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

BUCKETS = {"n": 6, "m": 9, "k": 7}
_ARITHMETIC = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Neg": operator.neg}


class Expression:
    def __add__(self, other):
        return op.Add(self, other)

    def __sub__(self, other):
        return op.Sub(self, other)

    def __mul__(self, other):
        return op.Mul(self, other)

    def __truediv__(self, other):
        return op.Div(self, other)

    def __rsub__(self, other):
        return op.Sub(other, self)

    def __neg__(self):
        return op.Neg(self)


@dataclass(frozen=True, eq=False, repr=False)
class Named(Expression):
    """A size, or an input of a subgraph."""

    name: str

    def __repr__(self):
        return self.name


@dataclass(frozen=True, eq=False, repr=False)
class Tensor(Expression):
    dtype: np.dtype
    shape: tuple = ()
    bounds: tuple | None = None
    is_input: bool = False

    def __getitem__(self, shape):
        shape = shape if isinstance(shape, tuple) else (shape,)
        return replace(self, shape=shape, is_input=not all(type(x) is int for x in shape))

    def within(self, low, high):
        return replace(self, bounds=(low, high))

    def fed(self):
        """An input, although its shape is fixed."""
        return replace(self, is_input=True)

    def drawn(self, sizes, rng):
        low, high = self.bounds or {"b": (0, 2), "i": (-9, 9), "u": (0, 9)}.get(
            self.dtype.kind, (-1, 1)
        )
        values = rng.uniform(0, 1, [value_of(size, sizes) for size in self.shape])
        values = value_of(low, sizes) * (1 - values) + value_of(high, sizes) * values
        return np.asarray(np.floor(values) if self.dtype.kind in "biu" else values, self.dtype)

    def __repr__(self):
        return f"{self.dtype}{list(self.shape)}"


@dataclass(frozen=True, eq=False, repr=False)
class Applied(Expression):
    domain: str
    op_type: str
    inputs: tuple
    attributes: dict
    count: int = 1

    def outputs(self, count):
        node = replace(self, count=count)
        return [Output(node, index) for index in range(count)]

    def __repr__(self):
        given = (f"{k}={'...' if callable(v) else v}" for k, v in self.attributes.items())
        return f"{self.op_type}({', '.join([*map(repr, self.inputs), *given])})"


@dataclass(frozen=True, eq=False, repr=False)
class Output(Expression):
    node: Applied
    index: int

    def __repr__(self):
        return f"#{self.index}" if self.index else repr(self.node)


@dataclass(frozen=True)
class Operators:
    """An attribute that is a function becomes a subgraph."""

    domain: str

    def __getattr__(self, op_type):
        if op_type.startswith("_"):
            raise AttributeError(op_type)
        return lambda *inputs, **attributes: Applied(self.domain, op_type, inputs, attributes)


op, ms, ml = map(Operators, ("", "com.microsoft", "ai.onnx.ml"))
n, m, k = map(Named, BUCKETS)
f16, f32, f64, i8, i32, i64, u8, u32, bools = (
    Tensor(np.dtype(code)) for code in ("f2", "f4", "f8", "i1", "i4", "i8", "u1", "u4", "?")
)


def value_of(size, sizes):
    if isinstance(size, Applied):
        return _ARITHMETIC[size.op_type](*(value_of(x, sizes) for x in size.inputs))
    return sizes[size.name] if isinstance(size, Named) else size


class Example:
    """A model with these outputs. `options` are for `load`."""

    def __init__(self, *outputs, opset=21, tolerance=1e-5, **options):
        self.outputs = [y for x in outputs for y in (x if isinstance(x, list) else [x])]
        self.opset, self.tolerance, self.options = opset, tolerance, options

    def __repr__(self):
        return f"{self.outputs}@{self.opset}"

    def built(self) -> tuple[onnx.ModelProto, dict[str, Tensor]]:
        """The model, and its inputs by name."""
        scope = _Scope()
        graph = scope.graph(self.outputs, [])
        for name, x in scope.inputs.items():
            shape = [size if type(size) is int else repr(size) for size in x.shape]
            element = helper.np_dtype_to_tensor_dtype(x.dtype)
            graph.input.append(helper.make_tensor_value_info(name, element, shape))
        graph.initializer.extend(scope.constants)
        opsets = {"": self.opset, "com.microsoft": 1, "ai.onnx.ml": 3}
        imports = [helper.make_opsetid(*pair) for pair in opsets.items()]
        return helper.make_model(graph, opset_imports=imports, ir_version=10), scope.inputs


@dataclass
class _Scope:
    inputs: dict[str, Tensor] = field(default_factory=dict)
    constants: list = field(default_factory=list)
    #: What the whole model has named, and the outputs of the nodes that this graph can see.
    everything: list = field(default_factory=list)
    names: dict[Any, list[str]] = field(default_factory=dict)
    nodes: list = field(default_factory=list)

    def graph(self, outputs, inputs):
        results = [self.name(op.Identity(y)) for y in outputs]
        declared = ([*map(helper.make_empty_tensor_value_info, x)] for x in (inputs, results))
        return helper.make_graph(self.nodes, "graph", *declared)

    def name(self, x) -> str:
        if x is None:
            return ""
        if isinstance(x, list) and any(isinstance(item, Expression) for item in x):
            x = op.Concat(*(op.Unsqueeze(item, [0]) for item in x), axis=0)
        if isinstance(x, Named) and x.name in BUCKETS:
            self.inputs[x.name] = bools[x]
            x = op.Gather(op.Shape(Named(f"={x.name}")), 0)
        if isinstance(x, Named):
            return x.name.removeprefix("=")
        if isinstance(x, Applied | Output):
            return self._node(x)[0] if isinstance(x, Applied) else self._node(x.node)[x.index]
        if isinstance(x, Tensor) and x.is_input:
            name = next((name for name, y in self.inputs.items() if y is x), None) or self._new()
            self.inputs[name] = x
            return name
        name = self._new()
        if isinstance(x, Tensor):
            x = x.drawn({}, np.random.default_rng(len(self.constants)))
        elif not isinstance(x, np.ndarray | np.generic) and np.array(x).dtype == float:
            x = np.float32(x)
        self.constants.append(numpy_helper.from_array(np.asarray(x), name))
        return name

    def _new(self):
        self.everything.append(f"v{len(self.everything)}")
        return self.everything[-1]

    def _node(self, x):
        if x not in self.names:
            inputs = [*map(self.name, x.inputs)]
            given = {name: self._attribute(value) for name, value in x.attributes.items()}
            self.names[x] = [self._new() for _ in range(x.count)]
            node = helper.make_node(x.op_type, inputs, self.names[x], domain=x.domain, **given)
            self.nodes.append(node)
        return self.names[x]

    def _attribute(self, value):
        if not callable(value):
            return numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
        inputs = [self._new() for _ in inspect.signature(value).parameters]
        inner = replace(self, names=dict(self.names), nodes=[])
        return inner.graph(value(*map(Named, inputs)), inputs)
