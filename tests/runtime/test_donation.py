import jax.numpy as jnp
import numpy as np
import pytest

from onnx2jax import InputError
from tests.kit import i64, load, make, rand


def test_only_named_inputs_are_donated():
    case = make(
        17, "y = Add(state, x)\n z = Neg(x)", {"state": rand(64), "x": rand(64)}, outputs="y, z"
    )
    state, x = jnp.zeros(64), jnp.ones(64)
    load(case)(state, x)
    assert not state.is_deleted()
    model = load(case, donate=["state"])
    assert model(state, x)["y"].tolist() == [1] * 64
    assert (state.is_deleted(), x.is_deleted()) == (True, False)
    with pytest.raises(InputError, match="unknown input 'stat'"):
        load(case, donate=["stat"])


def test_donation_never_overwrites_a_numpy_array():
    model = load(
        make(17, "y = Add(state, one)", {"state": i64([0] * 64)}, {"one": i64(1)}), donate="state"
    )
    block = np.zeros(128, np.int64)
    for start in range(8):  # one of these is aligned well enough for JAX to share it
        model(block[start : start + 64])["y"].block_until_ready()
    assert not block.any()


def test_one_array_may_serve_two_donated_inputs():
    case = make(17, "y = Exp(h)\n z = Cos(c)", {"h": rand(4), "c": rand(4)}, outputs="y, z")
    zeros = jnp.zeros(4)
    outputs = load(case, donate=["h", "c"])(zeros, zeros)
    assert [y.tolist() for y in outputs.values()] == [[1] * 4] * 2
