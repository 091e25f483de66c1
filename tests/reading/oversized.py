"""Models that ask for too much. Run as a script, it tries them all under a cap on memory."""

import json
import resource
import sys
from itertools import pairwise

import numpy as np
import onnx
from onnx import helper, numpy_helper

import onnx2jax
from tests.kit import Case, bools, f32, i64, make, rand

TERA = 10**12
MEMORY_CAP = 8 << 30
FLOATS = helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None)
OPSETS = [helper.make_opsetid("", 18), helper.make_opsetid("local", 1)]


def with_functions(bodies):
    """A model that calls F0. Each body is a list of nodes from `x` and `c` to `y`."""
    functions = [
        helper.make_function("local", f"F{index}", ["x", "c"], ["y"], nodes, OPSETS)
        for index, nodes in enumerate(bodies)
    ]
    case = graph_of([call(0, "x", "y")])
    case.model.functions.extend(functions)
    return case


def graph_of(nodes, **constants):
    case = make(18, "", {"x": f32([1, -2]), "c": bools(True)}, constants, outputs="float[2] y")
    case.model.graph.node.extend(nodes)
    case.model.opset_import.append(OPSETS[1])
    case.model.ir_version = 9
    return case


def call(index, given, result):
    return helper.make_node(f"F{index}", [given, "c"], [result], domain="local")


def negation(result="y"):
    return helper.make_node("Neg", ["x"], [result])


def subgraph(node, inputs=(), outputs=()):
    inputs, outputs = (
        [helper.make_empty_tensor_value_info(name) for name in names]
        for names in (inputs, [*outputs, *node.output])
    )
    return helper.make_graph([node], "inner", inputs, outputs)


def in_branch(node, result):
    other = subgraph(helper.make_node("Abs", ["x"], [f"{result}_else"]))
    return helper.make_node("If", ["c"], [result], then_branch=subgraph(node), else_branch=other)


def in_loop(node, result):
    body = subgraph(node, [f"{result}_{name}" for name in "igs"], [f"{result}_g"])
    return helper.make_node("Loop", ["once", "", "x"], [result], body=body)


def nested(depth, wrap=in_branch):
    node = negation("v0")
    for level in range(1, depth + 1):
        node = wrap(node, "y" if level == depth else f"v{level}")
    return graph_of([node], once=i64(1))


def branches_through_functions(depth):
    levels = [[in_branch(call(level + 1, "x", "inner"), "y")] for level in range(depth)]
    return with_functions([*levels, [negation()]])


def function_chain(depth):
    return with_functions([*([call(i + 1, "x", "y")] for i in range(depth - 1)), [negation()]])


def doubling_functions(depth):
    levels = [[call(i + 1, "x", "half"), call(i + 1, "half", "y")] for i in range(depth)]
    return with_functions([*levels, [negation()]])


def chain(length, start="x"):
    names = [start, *(f"v{index}" for index in range(length))]
    nodes = [helper.make_node("Neg", [a], [b]) for a, b in pairwise(names)]
    return graph_of([*nodes, helper.make_node("Mul", ["x", names[-1]], ["y"])], w=f32([3, 4]))


def sparse(size):
    case = make(18, "y = Add(x, w)", {"x": f32([1])}, outputs="float[n] y")
    parts = numpy_helper.from_array(f32([5]), "w"), numpy_helper.from_array(i64([3]))
    case.model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [size]))
    return case


def computing(body, feeds=None, **constants):
    constants = {name: np.asarray(value) for name, value in constants.items()}
    case = make(18, "", feeds or {"x": rand(1)}, constants, outputs="float[n] y")
    # Shape inference is kept away from these sizes.
    case.model.graph.node.extend(onnx.parser.parse_graph(f"g () => () {{ {body} }}").node)
    return case


def deciding_a_shape(body, **constants):
    """`body` computes `big`, which must be folded since the shape of `y` depends on it."""
    tail = "top = ReduceMax(big)\n size = Reshape(top, flat)\n y = Expand(x, size)"
    return computing(f"{body}\n {tail}", flat=[-1], **constants)


def doubling(op_type, times, first):
    steps = "\n".join(f"s{i + 1} = {op_type}(s{i}, s{i})" for i in range(times))
    return {"body": f"{steps}\n big = Identity(s{times})", "s0": first}


def doubling_strings():
    case = computing(**doubling("StringConcat", 60, np.array(["ab"], object)))
    case.model.opset_import[0].version = 20
    case.model.graph.output[0].name = "big"
    return case


def cube(size):
    return {name: np.ones(np.roll([size, 1, 1], i), np.int64) for i, name in enumerate("abc")}


ONES = "ConstantOfShape<value=int64[1] {1}>"
LOW = {"folded_bytes": 1 << 24}
RAISED = {"subgraph_depth": 10**6, "function_depth": 10**6}
#: A builder, the limits, and a pattern for the outcome: an error, or "ran" and the result.
SCENARIOS = {
    "branches-30": (lambda: nested(30), {}, r"ran \[-1.0, 2.0\]"),
    "loops-30": (lambda: nested(30, in_loop), {}, r"ran \[-1.0, 2.0\]"),
    "branches-60": (
        lambda: branches_through_functions(60),
        {},
        r"LoadError.*subgraphs nest 60 deep, which is over the limit of 32.*'subgraph_depth': 60",
    ),
    "branches-500-allowed": (
        lambda: branches_through_functions(500),
        RAISED,
        "LoadError.*too deeply for Python's stack.*setrecursionlimit",
    ),
    "functions-64": (lambda: function_chain(64), {}, r"ran \[-1.0, 2.0\]"),
    "functions-1500": (
        lambda: function_chain(1500),
        {},
        "LoadError.*call each other 1500 deep, which is over the limit of 64.*'function_depth'",
    ),
    "functions-doubling": (
        lambda: doubling_functions(50),
        {},
        r"LoadError.*expand to [\d,]{21} nodes, which is over the limit of 250,000.*function_nodes",
    ),
    "chain": (lambda: chain(1100), {}, r"ran \[1.0, 4.0\]"),
    "chain-of-weights": (lambda: chain(1100, "w"), {}, r"ran \[3.0, -8.0\]"),
    "sparse": (
        lambda: sparse(TERA),
        {},
        r"LoadError.*tensor 'w', float32\[10+\], needs 4,000,000,000,000 bytes.*'tensor_bytes'",
    ),
    **{
        name: (
            lambda body=body, constants=constants: computing(body, **constants),
            {},
            rf"OperatorError: node .*{name.split('-')[0]}.*needs [\d,]+ bytes, which is over the "
            r"[\d,]+ of memory here.*'tensor_bytes'",
        )
        for name, (body, constants) in {
            "ConstantOfShape": ("y = ConstantOfShape(s)", {"s": [TERA]}),
            "ConstantOfShape-empty": ("y = ConstantOfShape(s)", {"s": [0, 2**30, 2**30]}),
            "Expand": ("y = Expand(x, s)", {"s": [TERA]}),
            "Expand-overflowing": ("y = Expand(x, s)", {"s": [2**62, 2**62]}),
            "Tile": ("y = Tile(x, s)", {"s": [TERA]}),
            "Range": ("y = Range(a, b, a)", {"a": 1, "b": TERA}),
            "Pad": ("y = Pad(a, s)", {"a": [1], "s": [0, TERA]}),
            "OneHot": ("y = OneHot(a, b, v)", {"a": [1], "b": TERA, "v": [0, 1]}),
            "HannWindow": ("y = HannWindow(a)", {"a": TERA}),
            "Sum": (
                "s = Sum(a, b, c)\n y = Sum(s, d)",
                cube(1000) | {"d": np.ones((999, 1, 1, 1), int)},
            ),
        }.items()
    },
    "Expand-by-input": (
        lambda: computing("y = Expand(x, s)", {"x": rand(1), "s": i64([TERA])}),
        {},
        "OperatorError.*Expand.*needs 4,000,000,000,000 bytes.*'tensor_bytes'",
    ),
    "Range-by-input": (
        lambda: computing("y = Range(a, x, a)", {"x": f32(TERA)}, a=f32(1)),
        {},
        "OperatorError.*Range.*of memory here.*'tensor_bytes'",
    ),
    "allocation-fails": (
        lambda: computing("y = Expand(x, s)", s=[TERA]),
        {"tensor_bytes": 2**60},
        "OperatorError.*memory has run out.*smaller",
    ),
    "allocation-fails-on-the-host": (
        lambda: computing("y = ConstantOfShape(x)", {"x": i64([TERA])}),
        {"tensor_bytes": 2**60},
        "OperatorError.*memory has run out",
    ),
    **{
        f"folded-{name}": (
            lambda arguments=arguments: deciding_a_shape(**arguments),
            limits,
            r"OperatorError.*tracing would have to compute [\d,]+ bytes.*'folded_bytes'",
        )
        for name, (arguments, limits) in {
            "fill": ({"body": f"big = {ONES}(s)", "s": [2**28]}, {}),
            "range": ({"body": "big = Range(a, b, a)", "a": 1, "b": 2**28}, {}),
            "broadcast": ({"body": "big = Sum(a, b, c)", **cube(900)}, {}),
            "doubling": (doubling("Concat<axis=0>", 60, [1]), LOW),
        }.items()
    },
    "folded-strings": (doubling_strings, LOW, "OperatorError.*StringConcat.*'folded_bytes'"),
}


def outcome(case: Case, limits) -> str:
    try:
        [result] = onnx2jax.load(case.model, limits=limits)(case.feeds).values()
        return f"ran {result[:2].tolist()}"
    except Exception as error:
        return f"{type(error).__name__}: {error}"


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))
    for name in sys.argv[1:] or SCENARIOS:
        build, limits, _ = SCENARIOS[name]
        print(json.dumps([name, outcome(build(), limits)]), flush=True)
