"""Tiny one-layer decoders with random weights, in the styles that exporters write."""

import re

import numpy as np
from onnx import TensorProto, helper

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
_RESULTS = ("logits", "keys", "values")


def decoder(style, names=None, mask_size=0):
    """`style` is "grouped", "merged", or how the model finds its positions."""
    past = np.zeros((1, 2, 0, 16), np.float32)
    feeds = {"input_ids": i64([[0]]), "attention_mask": i64([[1]])}
    feeds |= {"past_key": past, "past_value": past}
    if style == "given":
        feeds["position_ids"] = i64([[0]])
    if style == "merged":
        feeds["use_cache_branch"] = bools([True])
        body = _merged(_COUNTED + _PLACES["counted"] + _MASKED)
    else:
        body = _GROUPED if style == "grouped" else _COUNTED + _PLACES[style] + _MASKED
    if mask_size:  # as in GPT-2, which cuts its causal mask from a table
        cut = """starts = Unsqueeze(first, axis0)
            ends = Unsqueeze(end, axis0)
            band = Slice(triangle, starts, ends, axis0)
            causal = Slice(band, axis0, ends, axis1)"""
        body = body.replace("causal = GreaterOrEqual(behind, zero)", cut)
    cache = ("batch", 2, "past", "size" if style == "grouped" else 16)
    dims = {"input_ids": ("batch", "new"), "position_ids": ("batch", "new")}
    dims |= {"attention_mask": ("batch", "total"), "past_key": cache, "past_value": cache}
    constants = _constants() | {"triangle": np.tri(mask_size, dtype=bool)}
    constants = {name: value for name, value in constants.items() if name in _words(body)}
    case = make(18, body, feeds, constants, outputs=", ".join(_RESULTS), dims=dims)
    for output in case.model.graph.output:
        output.type.CopyFrom(helper.make_tensor_type_proto(TensorProto.FLOAT, None))
    usual = {"keys": "present.0.key", "values": "present.0.value"}
    usual |= {f"past_{part}": f"past_key_values.0.{part}" for part in ("key", "value")}
    return rename(case, usual | (names or {})).model


def _merged(body):
    """The branch for prompts ignores the past."""
    fresh = body.replace("Gather(shape, two)", "Identity(zero)").replace(
        "shape = Shape(past_key)", ""
    )
    fresh = re.sub(r"Concat<axis=2>\(past_\w+, ", "Identity(", fresh)

    def branch(name, text):
        text = re.sub(rf"\b({'|'.join(_RESULTS)})\b", rf"{name}_\1", text)
        text = text.replace("past_key", "key_alias").replace("past_value", "value_alias")
        return f"{name} () => ({', '.join(f'{name}_{result}' for result in _RESULTS)}) {{{text}}}"

    return f"""
        key_alias = Identity(past_key)
        value_alias = Identity(past_value)
        logits, keys, values = If<
            then_branch={branch("cached", body)}, else_branch={branch("fresh", fresh)}
        >(use_cache_branch)
    """


def _words(text):
    return set(re.findall(r"\w+", text))


def _constants():
    angles = np.arange(POSITIONS)[:, None] * 0.5 ** np.arange(8)
    integers = {"zero": 0, "one": 1, "two": 2, "window": 6, "far": [10**6], "axis0": [0]}
    integers |= {"axis1": [1], "axes12": [1, 2], "heads": [0, 0, 6, 16], "merged": [0, 0, WIDTH]}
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
