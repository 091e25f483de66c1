"""Checks that cut, patch and resize any model, with onnxruntime as the oracle."""

import pickle
from dataclasses import replace

import jax
import numpy as np
import onnx
from onnx import helper, numpy_helper

import onnx2jax
from onnx2jax.api.model import structure_of
from tests.kit import assert_matches, expected, load, rand


def inner_tensor(case):
    """The result of the last layer but one. Fusion removes most such tensors."""
    module = structure_of(load(case)).module
    layers = (x for x in module.graph.nodes if x.is_op("MatMul", "Conv", "Gemm"))
    results = [x.outputs[0] for x in layers if x.inputs[0] not in module.constants]
    return results[-2]


def reloaded(model, case, folder, feeds):
    """The model's saved file as a case, once ONNX has approved of it."""
    model.save(folder / "saved.onnx")
    onnx.checker.check_model(folder / "saved.onnx", full_check=True)
    saved = onnx.load(folder / "saved.onnx")
    return replace(
        case,
        model=saved,
        feeds=jax.tree.map(np.asarray, {x.name: feeds[x.name] for x in model.inputs}),
    )


def assert_gives(case, model, want):
    assert_matches(case, list(model(case.feeds).values()), want)


def assert_slope(loss, x):
    """Against a finite difference along the gradient."""
    grad = jax.jit(jax.grad(loss))(x)
    length = np.sqrt(sum(np.square(g).sum() for g in jax.tree.leaves(grad)))
    ahead, behind = (
        jax.tree.map(lambda x, g, h=h: x + h * g / length, x, grad) for h in (4e-3, -4e-3)
    )
    np.testing.assert_allclose((loss(ahead) - loss(behind)) / 8e-3, length, rtol=0.02)


def score(outputs):
    floats = [y for y in outputs.values() if y.dtype == np.float32]
    return sum((y * rand(*y.shape)).sum() for y in floats)


def check_cut(case, folder, *, differentiable=True):
    name, want = inner_tensor(case), expected(case)
    head, tail = load(case, outputs=[name]), load(case, inputs=[name])
    assert tail.inputs[0].name == name
    feeds = {**case.feeds, **head(case.feeds)}
    assert_gives(replace(case, feeds=feeds), tail, want)
    assert_gives(replace(case, feeds=feeds), pickle.loads(pickle.dumps(tail)), want)
    [middle] = expected(reloaded(head, case, folder, case.feeds))
    assert_matches(case, expected(reloaded(tail, case, folder, {**feeds, name: middle})), want)
    if differentiable:
        assert_slope(lambda h: score(tail({**feeds, name: h})), feeds[name])


def check_patch(case, *, differentiable=True):
    name, model = inner_tensor(case), load(case)
    edited = onnx.ModelProto.FromString(case.model.SerializeToString())
    [index] = [i for i, node in enumerate(edited.graph.node) if name in node.output]
    edited.graph.node[index].output[0] = "before the patch"
    edited.graph.node.insert(
        index + 1, helper.make_node("Mul", ["before the patch", "gain"], [name])
    )
    edited.graph.initializer.append(numpy_helper.from_array(np.float32(1.5), "gain"))
    want = expected(replace(case, model=edited))

    def scaled(gain):
        return model.patched({name: lambda h: h * gain})(case.feeds)

    assert_matches(case, list(scaled(1.5).values()), want)
    if differentiable:
        assert_matches(case, list(jax.jit(scaled)(1.5).values()), want)
        assert_slope(lambda gain: score(scaled(gain)), np.float32(1.5))


def check_resize(case, folder, new):
    """`new` has params of other shapes. Gives the outputs."""
    edited = onnx.ModelProto.FromString(case.model.SerializeToString())
    edited.graph.ClearField("value_info")
    for output in edited.graph.output:
        output.type.tensor_type.ClearField("shape")
    for tensor in (x for x in edited.graph.initializer if x.name in new):
        tensor.CopyFrom(numpy_helper.from_array(new[tensor.name], tensor.name))
    want = expected(replace(case, model=edited))
    model = onnx2jax.load(case.model, trainable=list(new)).resized(new)
    assert_gives(case, model, want)
    assert_gives(case, pickle.loads(pickle.dumps(model)), want)
    assert_matches(case, expected(reloaded(model, case, folder, case.feeds)), want)
    for spec, y in zip(model.outputs, want, strict=True):
        assert all(a == b for a, b in zip(spec.shape, y.shape, strict=True) if isinstance(a, int))
    assert_slope(lambda params: score(model.apply(params, case.feeds)), model.params)
    return want
