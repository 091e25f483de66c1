import copy

import jax
import jax.numpy as jnp
import pytest

import onnx2jax
from onnx2jax.lowering import registry
from tests.kit import f32, i64, load, make
from tests.models import convnet


@pytest.fixture(autouse=True)
def private_registry(monkeypatch):
    load(convnet())  # registers the built-in lowerings
    monkeypatch.setattr(registry, "_TABLE", copy.copy(registry._TABLE))


def test_custom_op_gets_inputs_attributes_and_gradients():
    @onnx2jax.register_op("Scale", domain="custom")
    def scale(x, shift=None, *, factor=1.0):
        return x * factor, shift is None and -x

    case = make(17, "y, z = custom.Scale<factor=3.0>(x)", {"x": f32([1, 2])}, outputs="y, z")
    model = load(case)
    assert [y.tolist() for y in model([1, 2]).values()] == [[3, 6], [-1, -2]]
    assert jax.grad(lambda x: model(x)["y"].sum())(jnp.ones(2)).tolist() == [3, 3]


def test_static_input_arrives_in_numpy_and_follows_its_value():
    @onnx2jax.register_op("Repeat", domain="custom", static=["times"])
    def repeat(x, times):
        return jnp.tile(x, times.item())

    model = load(make(17, "y = custom.Repeat(x, n)", {"x": f32([7]), "n": i64(0)}))
    assert [model([7], n)["y"].tolist() for n in (2, 3)] == [[7, 7], [7, 7, 7]]


def test_opset_range_chooses_the_function():
    onnx2jax.register_op("Relu", since=13, until=14)(lambda x: x + 100)
    results = [load(make(v, "y = Relu(x)", {"x": f32(0)}))(-1)["y"].item() for v in (12, 14, 15)]
    assert results == [0, 99, 0]


def test_redefined_op_is_not_fused_away():
    case = convnet()
    before = load(case)(case.feeds)["y"]
    onnx2jax.register_op("BatchNormalization")(lambda x, *statistics: x)
    assert not jnp.allclose(load(case)(case.feeds)["y"], before)


def test_misspelt_static_input_is_refused():
    with pytest.raises(onnx2jax.InputError, match="no positional parameter 'size'"):
        onnx2jax.register_op("Op", domain="custom", static=["size"])(lambda x, shape: x)
