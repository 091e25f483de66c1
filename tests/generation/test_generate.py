"""`generate`, against a plain onnxruntime loop over each prompt alone."""

import gc
import json
import weakref
from functools import cache

import jax
import numpy as np
import pytest

import onnx2jax
from benchmarks import zoo
from benchmarks.generation import PROMPTS, with_onnxruntime
from onnx2jax.api.model import parts
from onnx2jax.cli import main
from onnx2jax.generation.sampling import Sampler
from tests.generation.decoders import POSITIONS, VOCABULARY, decoder

PROMPT, SHORT = [3, 14, 15, 9, 26, 5, 35, 8], [27, 18]


@cache
def loaded(style="given"):
    return onnx2jax.load(decoder(style))


def wanted(prompt, count, style="given"):
    return with_onnxruntime(decoder(style).SerializeToString(), head_size=16)(prompt, count)


@pytest.mark.parametrize("style", ["given", "summed", "merged", "grouped"])
def test_unequal_prompts_continue_as_each_does_alone(style):
    # The longer one fills its cache to the last row.
    got = onnx2jax.generate(loaded(style), [PROMPT, SHORT], 57)
    assert got.dtype == np.int64
    assert got.tolist() == [wanted(PROMPT, 57, style), [0] * 6 + wanted(SHORT, 57, style)]


def test_a_causal_mask_of_fixed_size_can_be_filled():
    model = onnx2jax.load(decoder("given", mask_size=12))
    assert onnx2jax.generate(model, PROMPT, 4).tolist() == wanted(PROMPT, 4)


def test_the_result_has_the_rank_of_the_prompt():
    assert onnx2jax.generate(loaded(), PROMPT).tolist() == wanted(PROMPT, 32)
    assert onnx2jax.generate(loaded(), jax.numpy.array([SHORT]), 1).tolist() == [wanted(SHORT, 1)]
    assert onnx2jax.generate(loaded(), PROMPT, 0).tolist() == PROMPT


def test_a_mask_marks_padding_on_either_side():
    ids, mask = [[-1, *SHORT], [*SHORT, 99]], [[0, 1, 1], [1, 1, 0]]
    got = onnx2jax.generate(loaded(), ids, 5, attention_mask=mask)
    assert got.tolist() == [row + wanted(SHORT, 5)[2:] for row in ids]


def test_sequences_stop_one_by_one_and_stream():
    long, short = wanted(PROMPT, 12)[8:], wanted(SHORT, 12)[2:]
    stops, seen = [long[1], short[6]], []
    got = onnx2jax.generate(
        loaded(), [PROMPT, SHORT], 12, stop_tokens=stops, pad_token=-7, on_token=seen.append
    )
    kept = [row[: np.isin(row, stops).argmax() + 1] for row in (long, short)]
    width = max(map(len, kept))
    assert min(map(len, kept)) < width < 12
    assert got[:, 8:].tolist() == [row + [-7] * (width - len(row)) for row in kept]
    np.testing.assert_array_equal(np.stack(seen, 1), got[:, 8:])


def test_other_lengths_compile_nothing_and_the_model_is_freed():
    model = onnx2jax.load(decoder("counted"))
    for length, count in [(1, 2), (5, 40), (16, 9)]:
        got = onnx2jax.generate(model, [7] * length, count)
        assert got.tolist() == wanted([7] * length, count, "counted")
    assert model.cache_info().misses == 2
    engine = weakref.ref(parts(model)[0].runner)
    del model
    gc.collect()
    assert engine() is None


def test_replaced_params_are_used():
    rolled = loaded().with_params({"head": np.roll(loaded().params["head"], 1, 1)})
    assert onnx2jax.generate(rolled, PROMPT, 1)[-1] == (wanted(PROMPT, 1)[-1] + 1) % VOCABULARY


def test_sampling_follows_the_key():
    def sample(seed, **options):
        return onnx2jax.generate(loaded(), PROMPT, rng_key=jax.random.key(seed), **options).tolist()

    assert sample(0) == sample(0) != sample(1)
    for options in [{"temperature": 0}, {"temperature": 1e-6}, {"top_k": 1, "top_p": 0.5}]:
        assert sample(0, **options) == wanted(PROMPT, 32)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "weights"),
    [
        (None, None, None, [1, 4, 2, 3]),
        (0.5, 9, None, [1, 16, 4, 9]),
        (None, 3, None, [0, 4, 2, 3]),
        (None, None, 0.75, [0, 4, 2, 3]),
        (None, 3, 0.75, [0, 4, 0, 3]),
    ],
)
def test_samples_have_the_right_distribution(temperature, top_k, top_p, weights):
    logits = np.tile(np.log(np.float32([1, 4, 2, 3])), (4000, 1, 1))
    tokens = Sampler(temperature, top_k, top_p, jax.random.key(0)).choose(logits, 0)
    shares = np.bincount(tokens, minlength=4) / len(tokens)
    np.testing.assert_allclose(shares, np.divide(weights, sum(weights)), rtol=0.25)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_ids": "hello"}, "it is text"),
        ({"input_ids": [1.5]}, "must be integers"),
        ({"input_ids": [[1], []]}, "prompt is empty"),
        ({"input_ids": [-1]}, "holds -1"),
        ({"input_ids": [VOCABULARY]}, "only 40 tokens"),
        ({"attention_mask": [1]}, "shape of input_ids"),
        ({"max_new_tokens": -1}, "max_new_tokens"),
        ({"max_new_tokens": POSITIONS}, "NaN after 101 tokens"),
        ({"temperature": 0.7}, "needs a key"),
        ({"temperature": -1}, "temperature"),
        ({"top_k": 0}, "top_k"),
        ({"top_p": 1.5}, "top_p"),
        ({"rng_key": 0}, "rng_key"),
        ({"stop_tokens": "."}, "stop_tokens"),
    ],
)
def test_bad_arguments_are_explained(arguments, message):
    with pytest.raises(onnx2jax.InputError, match=message):
        onnx2jax.generate(loaded(), **{"input_ids": PROMPT, **arguments})


@pytest.mark.parametrize(
    ("style", "names", "message"),
    [
        ("given", {"attention_mask": "m"}, "lacks the input 'attention_mask'.*its input 'm'"),
        ("given", {"past_key": "a", "past_value": "b"}, "lacks inputs named 'past_key_values"),
        ("given", {"logits": "y", "keys": "z"}, "lacks the output 'logits', 'present.0.key'"),
        ("computed", {}, "lacks the input 'position_ids'"),
    ],
)
def test_a_model_that_does_not_fit_is_explained(style, names, message):
    with pytest.raises(onnx2jax.InputError, match=message):
        onnx2jax.generate(onnx2jax.load(decoder(style, names)), PROMPT)


def test_the_command_line(tmp_path, capsys):
    model = tmp_path / "model.onnx"
    model.write_bytes(decoder("grouped").SerializeToString())
    command = ["generate", str(model), "w27 w18", "-n", "4"]
    assert main(command) == 2
    assert "--tokenizer" in capsys.readouterr().err

    vocabulary = {f"w{token}": token for token in range(VOCABULARY)}
    description = {"model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "w0"}}
    description["pre_tokenizer"] = {"type": "Whitespace"}
    (tmp_path / "tokenizer.json").write_text(json.dumps({"version": "1.0", **description}))
    tokens = wanted(SHORT, 4, "grouped")
    assert main(command) == 0
    assert capsys.readouterr().out == " ".join(f"w{token}" for token in tokens) + "\n"
    assert main([*command, "--json", "--top-k", "1", "--stop", f"w{tokens[2]}"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["tokens"], result["text"]) == ([tokens[2]], f" w{tokens[2]}")


@pytest.mark.zoo
@pytest.mark.parametrize(("name", "count"), [("distilgpt2_kv", 48), ("smollm2_q4", 4)])
def test_real_models_give_onnxruntimes_tokens(name, count):
    path = str(zoo.path(name))
    got = onnx2jax.generate(onnx2jax.load(path), PROMPTS[name], count)
    assert got.tolist() == with_onnxruntime(path)(PROMPTS[name], count)
