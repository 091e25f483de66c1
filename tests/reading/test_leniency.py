"""Oddities that onnxruntime accepts."""

import onnx
import pytest
from onnx import helper, numpy_helper

from onnx2jax import UnsupportedOpError
from tests.kit import check, f32, load, make, rand


def test_attributes_with_two_underscores_are_ignored():
    case = make(13, "k = Constant<value_float=2.0>()\n y = Mul(x, k)", {"x": rand(2)})
    for node in case.model.graph.node:
        node.attribute.append(helper.make_attribute("__note", "a"))
    case.model.graph.node[1].attribute.add(name="__empty", type=onnx.AttributeProto.TENSOR)
    check(case)


def test_a_function_may_still_take_such_an_attribute():
    functions = """<domain: "local", opset_import: ["" : 18]>
        Leak <__a> (p) => (q) { q = LeakyRelu<alpha: float = @__a>(p) }"""
    check(make(18, "y = local.Leak<__a=0.5>(x)", {"x": f32([-1, 1])}, functions=functions))


def test_a_node_without_inputs_or_outputs_is_ignored():
    case = make(13, "y = Relu(x)", {"x": rand(2)})
    case.model.graph.node.append(helper.make_node("Relu", [], []))
    check(case)


def test_a_constant_node_overrides_an_initializer():
    case = make(13, "k = Constant<value=float[1] {2}>()\n y = Mul(x, k)", {"x": rand(2)})
    case.model.graph.initializer.append(numpy_helper.from_array(f32([3]), "k"))
    check(case)


def test_a_file_optimised_for_one_machine_says_so():
    case = make(13, "y = Relu(x)", {"x": rand(1, 8, 2, 2)})
    case.model.graph.node[0].MergeFrom(
        onnx.NodeProto(op_type="ReorderInput", domain="com.microsoft.nchwc")
    )
    with pytest.raises(UnsupportedOpError, match=r"for one machine.*ORT_ENABLE_EXTENDED"):
        load(case)
