"""`Decoder`'s pure steps, against onnxruntime's logits."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import onnx2jax
from tests.generation.decoders import POSITIONS, loaded, oracle

TEXT = np.array([[3, 14, 15, 9, 26, 5, 35, 8, 9, 7], [27, 18, 28, 1, 8, 2, 8, 4, 5, 9]])


def logits_of(ids, style="given"):
    return next(oracle(style).logits(np.asarray(ids)))


def assert_close(got, want):
    np.testing.assert_allclose(got, want, atol=2e-5)


@pytest.mark.parametrize("style", ["computed", "merged", "sliding", "trimmed"])
def test_a_cache_is_extended_by_one_token_or_many_and_stays_valid(style):
    decoder, want = onnx2jax.Decoder(loaded(style)), logits_of(TEXT, style)
    logits, cache = decoder.prefill(TEXT[:, :3], capacity=4)
    assert_close(logits, want[:, 2])
    for _ in range(2):
        assert_close(decoder.extend(cache, TEXT[:, 3])[0], want[:, 3])
    logits, longer = decoder.extend(cache, TEXT[:, 3:9])
    assert_close(logits, want[:, 8])
    assert (longer.lengths.tolist(), longer.capacity, cache.capacity) == ([9, 9], 64, 4)
    assert_close(decoder.extend(longer, TEXT[:, 9:])[0], want[:, 9])


def test_a_shared_prompt_forks():
    decoder = onnx2jax.Decoder(loaded())
    cache = decoder.prefill(TEXT[0, :4])[1]
    want = logits_of(np.column_stack([TEXT[[0, 0], :4], TEXT[:, 4:6]]))[:, -1]
    assert_close(decoder.extend(cache, TEXT[:, 4:6])[0], want)
    assert_close(jax.vmap(lambda ids: decoder.extend(cache, ids)[0][0])(TEXT[:, 4:6]), want)


def test_vmap_maps_over_a_cache_and_donating_one_leaves_its_parent():
    decoder, states = onnx2jax.Decoder(loaded("cross")), np.ones((2, 3, 32), np.float32)
    cache = decoder.prefill(TEXT, inputs={"encoder_hidden_states": states})[1]
    want, child = decoder.extend(cache, TEXT[:, 0])
    jax.jit(decoder.extend, donate_argnums=0)(child, TEXT[:, 0])
    assert_close(jax.vmap(decoder.extend)(cache, TEXT[:, 0])[0], want)


@pytest.mark.parametrize("style", ["given", "grouped"])
def test_a_long_cache_goes_through_a_scan(style):
    @jax.jit
    def run(decoder, cache):
        return jax.lax.scan(lambda cache, x: decoder.extend(cache, x)[::-1], cache, TEXT[:, 2:].T)[
            1
        ]

    decoder = onnx2jax.Decoder(loaded(style))
    got = run(decoder, decoder.prefill(TEXT[:, :2], capacity=300)[1])
    assert_close(got.swapaxes(0, 1), logits_of(TEXT, style)[:, 2:])


@pytest.mark.parametrize("style", ["given", "grouped"])
@pytest.mark.parametrize("batch", [1, 2])
def test_a_donated_cache_is_written_in_place_and_never_copied(style, batch):
    decoder = onnx2jax.Decoder(loaded(style))
    cache = decoder.prefill(TEXT[:batch], capacity=4000)[1]
    step = jax.jit(decoder.extend, donate_argnums=0).lower(cache, TEXT[:batch, 0]).compile()
    size, memory = cache.states["past_key_values.0.key"].nbytes, step.memory_analysis()
    assert memory.alias_size_in_bytes >= 2 * size
    assert memory.temp_size_in_bytes < size / 2
    assert not re.search(r"4000,16\]\S* copy\(", step.as_text())


def test_a_full_cache_gives_nan_under_jit_from_then_on():
    decoder = onnx2jax.Decoder(loaded())
    extend, cache = jax.jit(checkify.checkify(decoder.extend)), decoder.prefill(TEXT[:, :3], 4)[1]
    error, (logits, cache) = extend(cache, TEXT[:, 3])
    assert error.get() is None
    assert_close(logits, logits_of(TEXT)[:, 3])
    for ids in (TEXT[:, 4], TEXT[:, 5], TEXT):
        error, (logits, cache) = extend(cache, ids)
        assert np.isnan(logits).all()
        assert "full at its capacity of 4" in error.get()
    with pytest.raises(onnx2jax.InputError, match="poisoned"):
        decoder.extend(cache, TEXT[:, 4])


@pytest.mark.parametrize("style", ["given", "grouped"])
def test_a_direct_call_beyond_the_models_positions_is_refused(style):
    decoder, ids = onnx2jax.Decoder(loaded(style)), np.ones(POSITIONS + 2, int)
    cache = decoder.prefill(ids[:POSITIONS])[1]
    for call in (
        partial(decoder.extend, cache, [1, 1]),
        partial(decoder.prefill, ids),
        partial(decoder.log_probs, ids),
    ):
        with pytest.raises(onnx2jax.Onnx2JaxError, match="102 tokens"):
            call()


def scores_of(ids, style):
    scores = jax.nn.log_softmax(logits_of([ids], style)[0, :-1])
    return np.asarray(scores)[np.arange(len(ids) - 1), ids[1:]].tolist()


@pytest.mark.parametrize(
    ("style", "whole"), [("computed", "computed"), ("pruned", "grouped"), ("kept", "grouped")]
)
def test_log_probs_skip_padding_on_either_side(style, whole):
    decoder, mask = (
        onnx2jax.Decoder(loaded(style)),
        np.array([[0] * 3 + [1] * 7, [1] * 6 + [0] * 4]),
    )
    want = [[0] * 3 + scores_of(TEXT[0, 3:], whole), scores_of(TEXT[1, :6], whole) + [0] * 4]
    assert_close(decoder.log_probs(TEXT, attention_mask=mask), want)
    assert_close(jax.jit(onnx2jax.Decoder.log_probs)(decoder, TEXT, attention_mask=mask), want)


def test_gradients_agree_with_the_models_own_and_through_the_cache():
    model, empty = loaded(), np.zeros((1, 2, 0, 16), np.float32)
    ids, mask = TEXT[:1, :5], np.array([[1] * 5 + [0] * 5])

    def by_the_model(model):
        pasts = {f"past_key_values.0.{part}": empty for part in ("key", "value")}
        feeds = {"input_ids": ids, "attention_mask": ids > 0, "position_ids": np.arange(5)[None]}
        feeds["attention_mask"] = np.ones_like(ids)
        return jax.nn.log_softmax(model(feeds | pasts)["logits"])[0, 3, ids[0, 4]]

    def by_log_probs(decoder, mask):
        return decoder.log_probs(TEXT[:1], attention_mask=mask)[0, 3]

    def by_steps(decoder):
        logits = decoder.extend(decoder.prefill(ids[:, :3], 200)[1], ids[:, 3])[0]
        return jax.nn.log_softmax(logits)[0, ids[0, 4]]

    decoder, want = onnx2jax.Decoder(model), jax.jit(jax.grad(by_the_model))(model).params
    for got in (
        jax.jit(jax.grad(by_log_probs))(decoder, mask),
        jax.jit(jax.grad(by_steps))(decoder),
    ):
        jax.tree.map(assert_close, got.model.params, want)


def test_a_batch_may_be_sharded_over_explicit_axes():
    def run(decoder, ids):
        logits = decoder.extend(decoder.prefill(ids)[1], ids[:, :1])[0]
        return logits, decoder.log_probs(ids), onnx2jax.generate(decoder.model, ids, 3)

    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Explicit,))
    decoder, batch = onnx2jax.Decoder(loaded()), jax.NamedSharding(mesh, jax.P("data"))
    got = jax.jit(run)(decoder, jax.device_put(TEXT, batch))
    jax.tree.map(assert_close, got, run(decoder, TEXT))
    assert all(x.sharding.spec[0] == "data" for x in got)


def test_bad_arguments_are_explained():
    decoder = onnx2jax.Decoder(loaded())
    cache = decoder.prefill(TEXT)[1]
    for call, message in [
        (lambda: decoder.prefill(TEXT, 9), "at least the prompt's length, 10"),
        (lambda: decoder.extend({}, [1]), "must come from prefill"),
        (lambda: decoder.extend(cache, [1, 2, 3]), "holds 2 sequences"),
        (lambda: decoder.extend(cache, [1, 40]), "only 40 tokens"),
        (lambda: decoder.log_probs([1, 40]), "only 40 tokens"),
        (lambda: onnx2jax.Decoder(loaded("cross")).extend(cache, [1, 2]), "not one of this model"),
    ]:
        with pytest.raises(onnx2jax.InputError, match=message):
            call()
    assert jnp.isnan(jax.jit(decoder.log_probs)(np.array([1, -1]))).all()
