"""Tiny one-layer decoders with random weights, in the styles that exporters write."""

import re
from functools import cache

import numpy as np
from onnx import TensorProto, helper

import onnx2jax
from benchmarks.plain_loop import PlainLoop
from tests.kit import bools, f32, i64, make, rand, rename

VOCABULARY, POSITIONS, WIDTH = 40, 100, 32

_COUNTED = """
    shape = Shape(past_key)
    first = Gather(shape, two)
    ids_shape = Shape(input_ids)
    new = Gather(ids_shape, one)
    end = Add(first, new)
    columns = Range(first, end, one)
"""
_PLACES = {
    "given": "places = Gather(wpe, position_ids)",
    "counted": "counts = Unsqueeze(columns, axis0)\n places = Gather(wpe, counts)",
    "summed": "counts = CumSum(attention_mask, one)\n start = Unsqueeze(first, axis0)\n"
    "tail = Slice(counts, start, far, axis1)\n places = Gather(wpe, tail)",
    "computed": "angles = Cast<to=1>(columns)\n column = Unsqueeze(angles, axis1)\n"
    "phases = Mul(column, frequencies)\n places = Sin(phases)",
}
# Each token sees a window of rows, which a gap in the cache would shift.
_MASKED = """
    words = Gather(wte, input_ids)
    x = Add(words, places)
    projected = MatMul(x, wqkv)
    split = Reshape(projected, heads)
    stacked = Transpose<perm=[0, 2, 1, 3]>(split)
    q, k, v = Split<axis=1, num_outputs=3>(stacked)
    keys = Concat<axis=2>(past_key, k)
    values = Concat<axis=2>(past_value, v)
    turned = Transpose<perm=[0, 1, 3, 2]>(keys)
    scores = MatMul(q, turned)
    all = Range(zero, end, one)
    rows = Unsqueeze(columns, axis1)
    behind = Sub(rows, all)
    causal = GreaterOrEqual(behind, zero)
    near = Less(behind, window)
    seen = And(causal, near)
    real = Cast<to=9>(attention_mask)
    padding = Unsqueeze(real, axes12)
    allowed = And(seen, padding)
    masked = Where(allowed, scores, lowest)
    weights = Softmax(masked)
    mixed = MatMul(weights, values)
    joined = Transpose<perm=[0, 2, 1, 3]>(mixed)
    attended = Reshape(joined, merged)
    hidden = Add(x, attended)
    logits = MatMul(hidden, head)
"""
_GROUPED = """
    x = Gather(wte, input_ids)
    projected = MatMul(x, wqkv)
    lengths = ReduceSum<keepdims=0>(attention_mask, axis1)
    lasts = Sub(lengths, one)
    seqlens = Cast<to=6>(lasts)
    shape = Shape(attention_mask)
    width = Gather(shape, one)
    total = Cast<to=6>(width)
    attended, keys, values = com.microsoft.GroupQueryAttention<
        num_heads=2, kv_num_heads=2, do_rotary=1
    >(projected, "", "", past_key, past_value, seqlens, total, cos, sin)
    hidden = Add(x, attended)
    logits = MatMul(hidden, head)
"""
_LAST_ONLY = "last = Gather<axis=1>(hidden, minus)\n one_row = Unsqueeze(last, axis1)\n"
_KEPT = """negated = Neg(num_logits_to_keep)
    first_kept = Unsqueeze(negated, axis0)
    one_row = Slice(hidden, first_kept, far, axis1)
"""
_TWO_TABLES = """is_long = Greater(width, limit)
    cosines, sines = If<
        then_branch=long () => (float[100, 8] a, float[100, 8] b) {a = Identity(sin) b = Neg(cos)},
        else_branch=short () => (float[100, 8] c, float[100, 8] d) {c = Abs(cos) d = Neg(sin)}
    >(is_long)
    attended,"""
_CROSS = """
    own = Add(x, attended)
    queries = Unsqueeze(own, axis1)
    cross_turned = Transpose<perm=[0, 1, 3, 2]>(cross)
    cross_scores = MatMul(queries, cross_turned)
    cross_weights = Softmax(cross_scores)
    cross_mixed = MatMul(cross_weights, cross)
    found = Squeeze(cross_mixed, axis1)
    hidden = Add(own, found)
"""
_HEAD = "logits = MatMul(hidden, head)"
_GIVEN = _COUNTED + _PLACES["given"] + _MASKED
_TRIMMED = (
    re.sub(r"\b(keys|values)\b", r"all_\1", _GIVEN)
    + "keys = Slice(all_keys, back, far, axis2)\n values = Slice(all_values, back, far, axis2)"
).replace(
    "real = Cast<to=9>(attention_mask)",
    """before = Neg(end)
    start = Unsqueeze(before, axis0)
    tail = Slice(attention_mask, start, far, axis1)
    real = Cast<to=9>(tail)""",
)
_STYLES = {name: _COUNTED + places + _MASKED for name, places in _PLACES.items()} | {
    "merged": _COUNTED + _PLACES["counted"] + _MASKED,
    "cross": _COUNTED + _PLACES["counted"] + _MASKED.replace("hidden = Add(x, attended)", _CROSS),
    "embedded": _GIVEN.replace("Gather(wte, input_ids)", "Identity(inputs_embeds)").replace(
        "Shape(input_ids)", "Shape(inputs_embeds)"
    ),
    "custom": _GIVEN.replace(
        "weights = Softmax(masked)", "p = Softmax(masked) weights = custom.Same(p)"
    ),
    "trimmed": _TRIMMED,
    "halved": _TRIMMED.replace("back, far, axis2", "axis0, far, axis2, axis2"),
    "grouped": _GROUPED,
    "pruned": _GROUPED.replace(_HEAD, _LAST_ONLY + "logits = MatMul(one_row, head)"),
    "kept": _GROUPED.replace(_HEAD, _KEPT + "logits = MatMul(one_row, head)"),
    "two_tables": _GROUPED.replace("attended,", _TWO_TABLES).replace(
        "cos, sin)", "cosines, sines)"
    ),
    "sliding": _GROUPED.replace(
        "do_rotary=1", "do_rotary=1, local_window_size=4, sliding_window_cache=1"
    ),
}
_RESULTS = ("logits", "keys", "values")


@cache
def loaded(style="given"):
    return onnx2jax.load(decoder(style))


@cache
def oracle(style):
    return PlainLoop(decoder(style).SerializeToString(), head_size=16)


def wanted(prompt, count, style="given"):
    return oracle(style)(prompt, count)


def decoder(style, names=None, mask_size=0, batch="batch", window=5):
    body, results, rows = _STYLES[style], _RESULTS, 1 if batch == "batch" else batch
    past, ids = np.zeros((rows, 2, 0, 16), np.float32), np.zeros((rows, 1), np.int64)
    feeds = dict.fromkeys(("input_ids", "attention_mask", "position_ids"), ids)
    feeds |= {"past_key": past, "past_value": past, "past_cross": np.zeros((1, 1, 0, WIDTH), "f4")}
    feeds |= dict.fromkeys(("inputs_embeds", "encoder_hidden_states"), rand(1, 1, WIDTH))
    feeds |= {"use_cache_branch": bools([True]), "num_logits_to_keep": i64(1)}
    if style in ("merged", "cross"):
        results += ("cross",) * (style == "cross")
        body = _merged(body, results)
    if mask_size:  # as in GPT-2, which cuts its causal mask from a table
        cut = """starts = Unsqueeze(first, axis0)
            ends = Unsqueeze(end, axis0)
            band = Slice(triangle, starts, ends, axis0)
            causal = Slice(band, axis0, ends, axis1)"""
        body = body.replace("causal = GreaterOrEqual(behind, zero)", cut)
    cache = (batch, 2, "past", "size" if "GroupQuery" in body or style == "summed" else 16)
    dims = {"input_ids": (batch, "new"), "position_ids": (batch, "new")}
    dims |= {"attention_mask": (batch, "total"), "past_key": cache, "past_value": cache}
    dims |= {"inputs_embeds": (batch, "new", WIDTH), "past_cross": (batch, 1, "source", WIDTH)}
    dims["encoder_hidden_states"] = (batch, "source", WIDTH)
    constants = _constants() | {"triangle": np.tri(mask_size, dtype=bool), "back": i64([-window])}
    feeds, constants = (
        {x: given[x] for x in given if x in _words(body)} for given in (feeds, constants)
    )
    case = make(18, body, feeds, constants, outputs=", ".join(results), dims=dims)
    for output in case.model.graph.output:
        output.type.CopyFrom(helper.make_tensor_type_proto(TensorProto.FLOAT, None))
    usual = {"keys": "present.0.key", "values": "present.0.value", "cross": "present.0.encoder.key"}
    usual |= {f"past_{part}": f"past_key_values.0.{part}" for part in ("key", "value")}
    usual["past_cross"] = "past_key_values.0.encoder.key"
    return rename(case, usual | (names or {})).model


def _merged(body, results):
    """The branch for prompts ignores the past, and the other one ignores the encoder."""
    fresh = body.replace("Gather(shape, two)", "Identity(zero)").replace(
        "shape = Shape(past_key)", ""
    )
    fresh = re.sub(r"Concat<axis=2>\(past_\w+, ", "Identity(", fresh)
    aliases = "key_alias = Identity(past_key)\n value_alias = Identity(past_value)"
    if "cross" in results:
        aliases += "\n cross_alias = Identity(past_cross)"
        fresh = "cross = Unsqueeze(encoder_hidden_states, axis1)" + fresh
        body = "cross = Identity(cross_alias)" + body

    def branch(name, text):
        text = re.sub(rf"\b({'|'.join(results)})\b", rf"{name}_\1", text)
        text = text.replace("past_key", "key_alias").replace("past_value", "value_alias")
        return f"{name} () => ({', '.join(f'{name}_{result}' for result in results)}) {{{text}}}"

    return f"""
        {aliases}
        {", ".join(results)} = If<
            then_branch={branch("cached", body)}, else_branch={branch("fresh", fresh)}
        >(use_cache_branch)
    """


def _words(text):
    return set(re.findall(r"\w+", text))


def _constants():
    angles = np.arange(POSITIONS)[:, None] * 0.5 ** np.arange(8)
    integers = {"zero": 0, "one": 1, "two": 2, "window": 6, "far": [10**6], "axis0": [0]}
    integers |= {"axis1": [1], "axes12": [1, 2], "heads": [0, 0, 6, 16], "merged": [0, 0, WIDTH]}
    integers |= {"minus": -1, "limit": 16, "axis2": [2]}
    return {name: i64(value) for name, value in integers.items()} | {
        "wte": rand(VOCABULARY, WIDTH),
        "wpe": rand(POSITIONS, WIDTH),
        "wqkv": 0.4 * rand(WIDTH, 3 * WIDTH),
        "head": 0.2 * rand(WIDTH, VOCABULARY, seed=1),
        "frequencies": rand(WIDTH),
        "lowest": f32(-np.inf),
        "cos": f32(np.cos(angles)),
        "sin": f32(np.sin(angles)),
    }
