"""The com.microsoft attention operators, against onnxruntime."""

import jax
import numpy as np
import pytest

import onnx2jax
from tests.kit import assert_matches, check, expected, i32, i64, load, node, rand

ATTENTION = "x weights bias mask past added filled"
MULTI_HEAD = "q k v bias mask added past_k past_v filled beams"
GROUPED = (
    "q k v past_k past_v lengths total cos sin positions added sink k_scale v_scale q_norm k_norm "
    "counts"
)
MASKS = {
    "lengths": i32([3, 1]),
    "keys": i32([[1, 0, 1], [0, 1, 1]]),
    "pairs": i32(rand(2, 3, 3) > -0.5) | np.eye(3, dtype=np.int32),
}


def attention(op_type, order, feeds, outputs="y", **attributes):
    """A node whose optional inputs are placed by name."""
    names = [name if name in feeds else '""' for name in order.split()]
    inputs = ", ".join(names[: max(map(names.index, feeds)) + 1])
    options = {"inputs": inputs, "outputs": outputs, "case": {"atol": 1e-5}}
    return node(f"com.microsoft.{op_type}", feeds, **options, **attributes)


def projecting(extra, width=24, **options):
    feeds = {"x": rand(2, 3, 5), "weights": rand(5, width), "bias": rand(width), **extra}
    return attention("Attention", ATTENTION, feeds, num_heads=2, **options)


def multi_head(extra, **options):
    feeds = {name: rand(2, 3, 8, seed=ord(name)) for name in "qkv"} | extra
    feeds = {name: value for name, value in feeds.items() if value is not None}
    return attention("MultiHeadAttention", MULTI_HEAD, feeds, num_heads=2, **options)


@pytest.mark.parametrize(
    ("extra", "attributes"),
    [
        pytest.param({}, {"scale": 0.2}, id="scale"),
        *(pytest.param({"mask": mask}, {}, id=name) for name, mask in MASKS.items()),
        pytest.param({"mask": MASKS["keys"]}, {"mask_filter_value": -1.0}, id="mild-penalty"),
        pytest.param({"mask": MASKS["lengths"]}, {"unidirectional": 1}, id="causal"),
        pytest.param({"added": rand(1, 2, 3, 3)}, {}, id="bias-per-head"),
        pytest.param({"added": rand(2, 1, 3, 3), "mask": MASKS["keys"]}, {}, id="bias-and-mask"),
    ],
)
def test_attention_masks_and_biases(extra, attributes):
    check(projecting(extra, **attributes))


@pytest.mark.parametrize("mask", [i32([3, 2, 1, 0]), i32([[1], [0]])], ids=["spans", "broadcast"])
def test_attention_masks(mask):
    check(projecting({"mask": mask}))


def test_attention_with_narrower_values():
    check(projecting({}, width=20, qkv_hidden_sizes=[8, 8, 4]), jit=True)


@pytest.mark.parametrize("unidirectional", [0, 1])
def test_attention_with_a_past(unidirectional):
    extra = {"past": rand(2, 2, 2, 2, 4), "mask": i32([[1, 1, 1, 1, 1], [1, 0, 1, 1, 1]])}
    check(projecting(extra, outputs="y, present", unidirectional=unidirectional))


def test_attention_in_a_shared_buffer_equals_a_growing_past():
    past, mask = rand(2, 2, 2, 2, 4), i32([[1, 1, 1, 1, 1], [1, 0, 1, 1, 1]])
    y, present = expected(projecting({"past": past, "mask": mask}, outputs="y, present"))

    def buffer(x, fill):
        widths = [(0, 0)] * 3 + [(0, 8 - x.shape[3]), (0, 0)]
        return np.pad(x, widths, constant_values=fill)

    extra = {"past": buffer(past, np.nan), "mask": mask, "filled": i32([2])}
    case = projecting(extra, outputs="y, present", past_present_share_buffer=1)
    case.oracle = [y, buffer(present, 0)]
    check(case)


@pytest.mark.parametrize(
    "extra",
    [
        pytest.param({"k": rand(2, 5, 8), "v": rand(2, 5, 4), "bias": rand(20)}, id="cross"),
        pytest.param(
            {"k": rand(2, 2, 5, 4), "v": rand(2, 2, 5, 4, seed=1), "bias": rand(24)}, id="cached"
        ),
        pytest.param({"mask": MASKS["pairs"], "added": rand(1, 2, 3, 3)}, id="mask-and-bias"),
        pytest.param({"mask": i32([3, 2, 0, 3, 6, 0, 3, 6])}, id="lengths-and-offsets"),
    ],
)
def test_multi_head_attention_inputs(extra):
    check(multi_head(extra, scale=0.3, mask_filter_value=-2.0))


def beam_step(beams, **extra):
    """One step of a search with two sequences of three beams, and three rows in the cache."""
    extra |= {name: rand(6, 1, 8, seed=ord(name)) for name in "qkv"}
    extra |= {"past_k": rand(6, 2, 6, 4), "past_v": rand(6, 2, 6, 4, seed=1)}
    return multi_head(extra | {"filled": i32([3]), "beams": beams}, outputs="y, keys, values")


@pytest.mark.parametrize("extra", [{}, {"bias": rand(24), "added": rand(1, 2, 1, 4)}])
def test_multi_head_attention_reads_the_cache_through_its_beams(extra):
    case = beam_step(i32(np.random.RandomState(0).randint(0, 3, (2, 3, 6))), **extra)
    want, (y, *caches) = expected(case), load(case)(case.feeds).values()
    assert_matches(case, y, want[0])
    # The rows that are written stay with their own beams. Those after them mean nothing.
    for cache, name in zip(caches, "kv", strict=True):
        assert_matches(case, cache[:, :, :3], case.feeds[f"past_{name}"][:, :, :3])


def test_unidirectional_attention_with_more_keys_than_queries():
    """Query i sees keys 0 to i, so the last keys count for nothing."""
    k, v = rand(2, 5, 8), rand(2, 5, 8, seed=1)
    case = multi_head({"k": k, "v": v}, unidirectional=1)
    case.oracle = expected(multi_head({"k": k[:, :3], "v": v[:, :3]}, unidirectional=1))
    check(case)


def test_rotary_tables_wider_than_the_rotated_part():
    def rotary(width):
        feeds = {"x": rand(1, 2, 3, 8), "at": i64([[2, 0, 3]])}
        tables = {"cos": rand(4, 4)[:, :width], "sin": rand(4, 4, seed=1)[:, :width]}
        options = {"num_heads": 2, "rotary_embedding_dim": 4}
        return node("com.microsoft.RotaryEmbedding", feeds, tables, **options)

    case = rotary(4)
    case.oracle = expected(rotary(2))
    check(case)


@pytest.mark.parametrize("unidirectional", [0, 1])
def test_multi_head_attention_with_a_past(unidirectional):
    extra = {"past_k": rand(2, 2, 4, 4), "past_v": rand(2, 2, 4, 4, seed=1), "bias": rand(24)}
    extra["added"] = rand(2, 2, 3, 7)
    check(
        multi_head(
            extra, outputs="y, keys, values, float[2,2,3,7] scores", unidirectional=unidirectional
        )
    )


@pytest.mark.parametrize("names", ["qkv", "kv"])
def test_packed_inputs_equal_separate_ones(names):
    separate = multi_head({})
    packed = np.stack([separate.feeds[name].reshape(2, 3, 2, 4) for name in names], 3)
    case = multi_head(dict.fromkeys(names) | {names[0]: packed})
    case.oracle = expected(separate)
    check(case)


def grouped(lengths, new, past, extra=None, *, packed=False, outputs="y, keys, values", **options):
    """`lengths` count the past and the new tokens. `past` is the size of the buffer, if any."""
    batch = len(lengths)
    feeds = {"q": rand(batch, new, 128 if packed else 64)}
    if not packed:
        feeds |= {name: rand(batch, new, 32, seed=ord(name)) for name in "kv"}
    if past is not None:
        feeds |= {f"past_{name}": rand(batch, 2, past, 16, seed=ord(name)) for name in "kv"}
    feeds |= {"lengths": i32(lengths) - 1, "total": i32(max(lengths)), **(extra or {})}
    heads = {"num_heads": 4, "kv_num_heads": 2}
    return attention("GroupQueryAttention", GROUPED, feeds, outputs, **heads, **options)


ANGLES = {"cos": rand(12, 8), "sin": rand(12, 8, seed=1)}
STEPS = {
    "prompt": ([3, 3], 3, None),
    "prompt-empty-past": ([3], 3, 0),
    "prompt-buffer": ([3, 3], 3, 8),
    "token-growing": ([5, 3], 1, 4),
    "token-buffer": ([5, 3], 1, 8),
    "chunk-growing": ([7], 3, 4),
    "chunk-buffer": ([5], 3, 8),
}


@pytest.mark.parametrize(("lengths", "new"), [([7], 7), ([3, 9], 1), ([11], 3), ([6, 12], 1)])
def test_sliding_window_cache(lengths, new):
    bias = {"added": rand(1, 4, new, max(lengths))}
    window = {"local_window_size": 3, "sliding_window_cache": 1}
    case = grouped(lengths, new, 5, ANGLES | bias, do_rotary=1, **window)
    (y, *got), (wanted_y, *want) = load(case)(case.feeds).values(), expected(case)
    np.testing.assert_allclose(y, wanted_y, atol=1e-5)
    for row, length in enumerate(lengths):
        held = length - 3 * max(-((5 - length) // 3), 0)  # the other rows are unspecified
        for ours, theirs in zip(got, want, strict=True):
            np.testing.assert_allclose(ours[row, :, :held], theirs[row, :, :held], atol=1e-5)


@pytest.mark.parametrize("step", STEPS)
def test_group_query_attention(step):
    check(grouped(*STEPS[step], ANGLES, do_rotary=1))


@pytest.mark.parametrize(
    ("extra", "options"),
    [
        pytest.param({}, {"packed": True, "scale": 0.7}, id="packed"),
        pytest.param(ANGLES, {"do_rotary": 1, "rotary_interleaved": 1}, id="interleaved"),
        pytest.param({}, {"local_window_size": 2}, id="window"),
        pytest.param({}, {"causal": 0}, id="bidirectional"),
        pytest.param({}, {"smooth_softmax": 1}, id="smooth"),
        pytest.param({"sink": rand(4)}, {"softcap": 0.3}, id="sink"),
    ],
)
def test_group_query_attention_options(extra, options):
    check(grouped(*STEPS["chunk-buffer"], extra, **options))


@pytest.mark.parametrize(
    ("step", "extra", "options"),
    [
        ("token-buffer", {"added": rand(2, 1, 1, 5)}, {"softcap": 0.3}),
        ("chunk-growing", {"added": rand(1, 4, 3, 7)}, {}),
        ("token-buffer", {**ANGLES, "positions": i64([[9], [1]])}, {"do_rotary": 1}),
        ("chunk-buffer", {**ANGLES, "positions": i64([[9, 1, 4]])}, {"do_rotary": 1}),
        ("prompt", {**ANGLES, "positions": i64([[2, 7, 4], [5, 6, 7]])}, {"do_rotary": 1}),
        ("chunk-growing", {}, {"qk_output": 1, "outputs": "y, keys, values, scores"}),
        ("chunk-growing", {}, {"qk_output": 2, "outputs": "y, keys, values, scores"}),
    ],
)
def test_group_query_attention_inputs(step, extra, options):
    check(grouped(*STEPS[step], extra, **options))


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(grouped([3, 2], 3, None, ANGLES, do_rotary=1), id="prompt"),
        pytest.param(
            grouped([6, 4], 3, 8, {**ANGLES, "counts": i32([3, 2])}, do_rotary=1), id="chunk"
        ),
    ],
)
def test_right_padding_leaves_the_valid_rows_alone(case):
    def valid(y, keys, values):
        return [y[0], y[1, :2], *(x[1, :, : case.feeds["lengths"][1] + 1] for x in (keys, values))]

    assert_matches(case, valid(*load(case)(case.feeds).values()), valid(*expected(case)))


def test_norm_weights_equal_normalising_first():
    weights = {"q_norm": rand(16), "k_norm": rand(16, seed=1)}
    case = grouped([5], 1, 4, weights, k_norm_epsilon=0.5)
    normalised = {}
    for name, epsilon in {"q": 1e-6, "k": 0.5}.items():
        x = case.feeds[name].reshape(-1, 16)
        x = x / np.sqrt(np.mean(x * x, -1, keepdims=True) + epsilon) * weights[f"{name}_norm"]
        normalised[name] = x.reshape(1, 1, -1)
    case.oracle = expected(grouped([5], 1, 4, normalised))
    check(case)


def test_decoding_into_a_buffer_compiles_once():
    model = load(grouped([3], 1, 8))
    for length in range(3, 8):
        case = grouped([length], 1, 8)
        assert_matches(case, list(model(case.feeds).values()), expected(case))
    assert model.cache_info().misses == 1


def test_group_query_attention_under_jit_and_grad():
    case = grouped([5, 3], 1, 8, {"sink": rand(4)})
    model = load(case)

    def output(q, lengths):
        return model({**case.feeds, "q": q, "lengths": lengths})["y"]

    inputs = case.feeds["q"], case.feeds["lengths"]
    assert_matches(case, jax.jit(output)(*inputs), expected(case)[0])
    assert np.isfinite(jax.grad(lambda *inputs: output(*inputs).sum())(*inputs)).all()
    assert model.resolved_shapes(case.feeds)["keys"] == (2, 2, 8, 16)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (projecting({}, do_rotary=1), "do_rotary"),
        (projecting({"mask": np.ones((2, 1, 4, 4), np.int32)}), "mask of shape"),
        (beam_step(np.zeros((3, 1, 6), np.int32)), "cache_indirection must be"),
        (grouped([5], 1, 8, k_quant_type="PER_TENSOR"), "quantised"),
        (grouped([5], 1, 8, sliding_window_cache=1), "at least local_window_size rows"),
    ],
)
def test_unsupported_forms_are_refused(case, message):
    with pytest.raises(onnx2jax.OperatorError, match=message):
        load(case)(case.feeds)
