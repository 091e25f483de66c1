"""Arithmetic runs in the order in which the graph has it. An older XLA would regroup it."""

import numpy as np
import pytest

from tests.kit import check, f16, f32, i64, make

X = f32([[0.3, 1.7, 1, 1e-30]])
CONSTS = {"magic": f32(1.5 * 2**23), "huge": f32(1e30), "one": f32(1), "small": f32(1e-12)}
CONSTS |= {"w": f32(np.eye(4)), "b": f32([0.4] * 4), "shape": i64([2, 2])}
CHAINS = {
    "rounding": "a = Add(x, magic) r = Reshape(a, shape) t = Transpose(r) y = Sub(t, magic)",
    "rounding-a-layer": "m = Gemm(x, w, b) a = Add(m, magic) y = Sub(a, magic)",
    "guarded-complement": "c = Sub(one, x) a = Add(c, small) y = Reciprocal(a)",
    "factors": "a = Mul(x, huge) y = Mul(a, huge)",
    "factors-of-a-layer": "m = MatMul(x, w) a = Mul(m, huge) y = Mul(a, huge)",
    "divisors": "h = Mul(x, huge) a = Div(h, h) y = Div(a, h)",
}


@pytest.mark.parametrize("name", CHAINS)
def test_chain_matches_onnxruntime(name):
    check(make(17, CHAINS[name], {"x": X}, CONSTS, atol=0), jit=True)


def test_float16_factors_are_not_joined():
    body, x = "a = Mul(x, c) y = Mul(a, c)", f16([0, 2**-10])
    check(make(17, body, {"x": x}, {"c": f16(512)}, oracle=[f16([0, 256])]))
