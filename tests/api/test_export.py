import subprocess
import sys
from dataclasses import replace

import jax
import numpy as np
import onnx
import pytest

from onnx2jax import InputError
from onnx2jax.cli import main
from tests.kit import expected, f32, i64, load, make, node, rand
from tests.models import convnet, encoder


def round_trip(exported):
    return jax.export.deserialize(exported.serialize())


def test_every_dimension_stays_symbolic_within_the_position_table():
    case = encoder()
    exported = round_trip(load(case).export())
    for shape in ((1, 16), (3, 2)):
        feeds = dict.fromkeys(case.feeds, np.ones(shape, np.int64))
        outputs = exported.call(*feeds.values())
        assert list(outputs) == ["hidden", "best"]
        np.testing.assert_allclose(outputs["hidden"], expected(replace(case, feeds=feeds))[0], 1e-5)
    with pytest.raises(ValueError, match="shape"):
        exported.call(*[np.ones((1, 17), np.int32)] * 2)


def test_branch_on_a_symbolic_size_is_taken_at_run_time():
    body = """
        n = Shape<end=1>(x)
        c = Equal(n, one)
        y = If(c) <
            then_branch = t () => (float[?] a) { a = Neg(x) },
            else_branch = e () => (float[?] b) { b = Identity(x) }>"""
    exported = load(make(17, body, {"x": rand(1)}, {"one": i64([1])}, dims={"x": [None]})).export()
    assert [exported.call(f32(x))["y"].tolist() for x in ([2], [2, 3])] == [[-2], [2, 3]]


def test_dims_take_a_multiple_and_must_be_known():
    case = node("Reshape", {"x": rand(8)}, {"shape": i64([-1, 4])}, case={"dims": {"x": ["n"]}})
    model = load(case)
    assert model.export(dims={"n": "4*k"}).call(rand(12))["y"].shape == (3, 4)
    with pytest.raises(InputError, match="unknown dimension 'm'"):
        model.export(dims={"m": 4})


def test_an_unnamed_dimension_never_takes_the_name_of_another():
    case = node("Neg", {"x": rand(2, 3)}, case={"dims": {"x": ["dim_1", None]}})
    np.testing.assert_array_equal(load(case).export().call(rand(2, 3))["y"], -rand(2, 3))


def test_random_model_takes_a_key():
    exported = round_trip(load(node("RandomNormalLike", {"x": rand(3)})).export())
    draws = [exported.call(rand(3), jax.random.key_data(jax.random.key(s)))["y"] for s in (0, 0, 1)]
    assert draws[0].tolist() == draws[1].tolist() != draws[2].tolist()


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_accelerators_get_vendor_kernels(platform):
    text = load(convnet()).export(platforms=[platform]).mlir_module()
    assert text.count("stablehlo.convolution") == 4
    assert "reduce_window" in text
    assert not any(word in text for word in ("optimization_barrier", "dot_general", "callback"))


def test_platform_named_twice_is_lowered_once():
    assert load(convnet()).export(platforms=["cpu", "cpu"]).platforms == ("cpu",)


def test_command_writes_an_artefact_that_needs_jax_alone(tmp_path):
    case = convnet()
    onnx.save(case.model, tmp_path / "model.onnx")
    np.savez(tmp_path / "case.npz", x=case.feeds["x"], y=expected(case)[0])
    assert main(["export", str(tmp_path / "model.onnx"), "-o", str(tmp_path / "model.jax")]) == 0
    script = """if True:
        import sys, jax, numpy as np
        exported = jax.export.deserialize(bytearray(open("model.jax", "rb").read()))
        x, y = np.load("case.npz").values()
        for rows in (1, 4):
            np.testing.assert_allclose(exported.call(x[:rows])["y"], y[:rows], atol=1e-5)
        assert not {"onnx", "onnx2jax"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_negative_and_narrowed_symbolic_sizes_keep_their_meaning():
    body = """
        n = Shape(x)
        back = Neg(n)
        tail = Slice(table, back, end)
        gap = Sub(n, five)
        half = Div(gap, two)
        big = Mul(n, scale)
        byte = Cast<to=2>(big)"""
    consts = {"end": i64([2**63 - 1]), "five": i64([5]), "two": i64([2]), "scale": i64([150])}
    case = make(
        17,
        body,
        {"x": rand(2)},
        {**consts, "table": rand(5)},
        dims={"x": ["n"]},
        outputs="tail, half, byte",
    )
    outputs = load(case).export().call(case.feeds["x"])
    assert [y.tolist() for y in outputs.values()] == [y.tolist() for y in expected(case)]


@pytest.mark.parametrize("arguments", [{"platforms": ["gpu"]}, {"dims": {"batch": -1}}])
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(InputError, match=r"'gpu'|negative"):
        load(convnet()).export(**arguments)
