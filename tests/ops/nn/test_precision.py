"""An attribute that asks for double precision gets it, and no fold narrows a value's range."""

import jax
import numpy as np
import pytest

from tests.kit import assert_matches, check, f16, f32, load, make, node, rand, u8
from tests.padding.comparing import only_padded

# Their squares overflow in float32, and not in float64.
X = rand(2, 2, 4) * f32(1e30)
NORMS = {
    "LayerNormalization": (17, {"scale": f32([1] * 4)}, {}),
    "RMSNormalization": (23, {"scale": f32([1] * 4)}, {}),
    "SimplifiedLayerNormalization": (17, {"scale": f32([1] * 4)}, {}),
    "GroupNormalization": (21, {"scale": f32([1, 1]), "bias": f32([0, 0])}, {"num_groups": 2}),
}


def norm(op_type, x, stash_type):
    opset, consts, attributes = NORMS[op_type]
    wide = x.astype(np.float64)
    wide -= wide.mean(-1, keepdims=True) * op_type.startswith(("Layer", "Group"))
    want = f32(wide / np.sqrt((wide**2).mean(-1, keepdims=True) + 1e-5))
    case = {"oracle": [want], "dims": {"x": [2, 2, "length"]}}
    return node(
        op_type, {"x": x}, consts, opset=opset, stash_type=stash_type, case=case, **attributes
    )


@pytest.mark.parametrize("op_type", NORMS)
@pytest.mark.parametrize(("x", "stash_type"), [(X, 11), (rand(2, 2, 4), 0)], ids=["double", "none"])
def test_stash_type_of_a_norm(op_type, x, stash_type):
    check(norm(op_type, x, stash_type), jit=bool(stash_type))


def test_stash_type_over_a_padded_axis():
    case = norm("GroupNormalization", X, 11)
    with only_padded():
        y = load(case, shapes="padded", buckets={"length": [8]})(case.feeds)["y"]
    assert_matches(case, [y], case.oracle)


def test_precision_of_a_quantisation_under_jit():
    """The quotient is just over 2.5, and rounds to that in float32."""
    scale = f32(0.3)
    x = f32([k * np.float64(scale) for k in np.arange(0.5, 40)])
    want = u8(np.rint(x.astype(np.float64) / np.float64(scale)))
    assert (want != np.rint(x / scale)).any()
    case = node("QuantizeLinear", {"x": x}, {"s": scale}, opset=23, precision=11)
    np.testing.assert_array_equal(jax.jit(load(case))(case.feeds)["y"], want)


@pytest.mark.parametrize(
    ("x", "w", "scale", "mean", "variance"),
    [
        pytest.param(1e-3, 30, 8, 0, 0, id="kernel-overflows"),
        pytest.param(6e4, 1e-3, 1e-3, 0, 1e4, id="kernel-underflows"),
        pytest.param(300, 1, 1, 300, 0, id="bias-overflows"),
    ],
)
def test_batch_norm_after_a_float16_convolution(x, w, scale, mean, variance):
    consts = {"w": f16([[[w]]]), "s": f16([scale]), "o": f16([0])}
    consts |= {"m": f16([mean]), "v": f16([variance])}
    body = "c = Conv(x, w) y = BatchNormalization(c, s, o, m, v)"
    check(make(15, body, {"x": f16([[[x, x]]])}, consts, rtol=2e-3))
