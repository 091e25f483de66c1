import jax
import jax.numpy as jnp
import numpy as np
import pytest

import onnx2jax
from benchmarks import zoo
from onnx2jax import InputError, Onnx2JaxWarning
from tests.kit import i64, load, make, rand
from tests.models import encoder, mlp


def tokens(length):
    return np.arange(2 * length).reshape(2, length) % 10, np.ones((2, length), np.int64)


def test_lengths_share_their_buckets_programs():
    model, exact = load(encoder(), buckets={"sequence": [4, 8]}), load(encoder())
    for length in (1, 3, 4, 5, 8, 9):
        jax.tree.map(np.testing.assert_array_equal, model(*tokens(length)), exact(*tokens(length)))
    assert model.cache_info().misses == 3  # past the last bucket, nothing is padded
    assert model(*tokens(3))["best"].dtype == np.int64


def test_buckets_work_inside_jit_and_in_warmup():
    model = load(mlp(), buckets={"batch": [8]})
    model.warmup(jax.ShapeDtypeStruct((2, 4), np.float32))
    y = model(rand(3, 4))["y"]
    assert model.cache_info().misses == 1
    np.testing.assert_allclose(jax.jit(lambda x: model(x))(rand(3, 4))["y"], y, atol=1e-6)


def test_axis_that_only_happens_to_have_the_buckets_size_is_not_cut():
    models = load(encoder(), buckets={"sequence": [4]}), load(encoder())
    padded, plain = (model(*tokens(3))["hidden"] for model in models)
    assert padded.shape == (2, 3, 4)
    assert padded.tolist() == plain.tolist()


def test_output_that_cannot_be_cut_back_is_refused():
    case = make(17, "y = Concat<axis=0>(x, x)", {"x": rand(3)}, dims={"x": ["n"]})
    with pytest.raises(InputError, match="output 'y' does not simply follow 'n'"):
        load(case, buckets={"n": [4]})(case.feeds)


@pytest.mark.parametrize(
    "buckets", [{"bach": [4]}, {"batch": []}, {"batch": [0]}, {"batch": 4}, [4]]
)
def test_bad_buckets_are_refused(buckets):
    with pytest.raises(InputError, match="buckets"):
        load(mlp(), buckets=buckets)


def test_endless_recompiling_warns_once():
    model = load(make(17, "y = Neg(x)", {"x": rand(1)}, dims={"x": ["length"]}))
    with pytest.warns(Onnx2JaxWarning, match="sizes of 'length'.*buckets=") as caught:
        [model(rand(length)) for length in range(1, 14)]
    assert len(caught) == 1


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


@pytest.mark.zoo
def test_sentences_of_any_length_cost_six_compiles():
    import onnxruntime as ort

    sizes = [8, 16, 32, 64, 128, 256]
    model = onnx2jax.load(zoo.path("minilm"), buckets={"sequence_length": sizes})
    unpadded = ort.InferenceSession(zoo.path("minilm"), providers=["CPUExecutionProvider"])
    rng = np.random.default_rng(0)
    for length in rng.integers(1, 257, 200):
        ids = rng.integers(1996, 12000, (1, length))
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids * 0}
        zoo.assert_close("minilm", model(feeds).values(), unpadded.run(None, feeds))
    assert model.cache_info().misses <= 6


def test_one_array_may_serve_two_donated_inputs():
    case = make(17, "y = Exp(h)\n z = Cos(c)", {"h": rand(4), "c": rand(4)}, outputs="y, z")
    zeros = jnp.zeros(4)
    outputs = load(case, donate=["h", "c"])(zeros, zeros)
    assert [y.tolist() for y in outputs.values()] == [[1] * 4] * 2
