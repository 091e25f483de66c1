import numpy as np
import pytest
from onnx import helper

import onnx2jax
from onnx2jax import backend
from tests.kit import f32, i64, make, strings

X = f32([1, -2])
MODEL = make(13, "y = Relu(x)\n z = Neg(x)", {"x": X}, outputs="y, z").model


@pytest.mark.parametrize("inputs", [[X], {"x": X}, X])
def test_outputs_are_numpy_by_position_and_by_name(inputs):
    outputs = backend.run_model(MODEL, inputs, "CPU:1")
    assert [type(output) for output in outputs] == [np.ndarray] * 2
    assert (outputs[0].tolist(), outputs["z"].tolist()) == ([1, 0], [-1, 2])


@pytest.mark.parametrize(
    ("op_type", "names", "inputs", "want"),
    [
        ("Clip", ["x", "", "high"], [X, f32(0)], [0, -2]),
        ("Mul", ["x", "x"], {"x": X}, [1, 4]),
        ("SequenceAt", ["items", "index"], [[X, -X], i64(1)], [-1, 2]),
        ("Identity", ["text"], [strings(["a"])], ["a"]),
    ],
)
def test_run_node(op_type, names, inputs, want):
    [y] = backend.run_node(helper.make_node(op_type, names, ["y"]), inputs)
    assert y.tolist() == want


def test_run_node_at_an_older_opset():
    node = helper.make_node("Clip", ["x"], ["y"], min=0.0)
    assert backend.run_node(node, [X], opset_version=6).y.tolist() == [1, 0]


def test_compatibility():
    assert backend.is_compatible(MODEL)
    assert not backend.is_compatible(make(13, "y = custom.Unheard(x)", {"x": X}).model)


@pytest.mark.parametrize("device", ["CUDA:99", "CPU:99", "abacus", ""])
def test_missing_devices(device):
    assert not backend.supports_device(device)
    assert not backend.is_compatible(MODEL, device)
    with pytest.raises(onnx2jax.InputError, match="no device"):
        backend.prepare(MODEL, device)
