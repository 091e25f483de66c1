"""Attention. A padded key scores minus infinity, which no mask of the model's own can undercut."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.dtypes import DType
from onnx2jax.padding.call import Call, carried, fixed_along, rule
from onnx2jax.padding.rules.broadcasting import (
    stretched_by_labels,
)
from onnx2jax.padding.rules.common import broadcasts_to, check_lengths
from onnx2jax.padding.rules.products import factors, product_shape
from onnx2jax.padding.rules.slicing import with_margins
from onnx2jax.padding.values import Padded, broadcast, masked, same_shape, vector
from onnx2jax.sizes.expressions import (
    Dim,
    Size,
    agree,
    capacity,
    fixed,
    is_proved,
    larger,
    note_product,
    require,
    same,
    simplified,
    traced,
)


@rule("onnx2jax.Attention")
def spelled_out(call: Call) -> Any:
    names = [name for name in ("scale", "mask", "fill", "bias") if call[name] is not None]
    call = _stretched(call)
    scores = product_shape(call["query"], call["transposed_key"])
    *batch, queries, keys = broadcast(scores, *(call[name].shape for name in names))
    *others, length, width = call["value"].shape
    shape, keys = (*broadcast(batch, others), queries, width), same(keys, length)
    q, k = factors(call["query"], call["transposed_key"])
    k, v = masked(k, 0, [-1]), masked(call["value"], 0, [-2])
    changes = {name: masked(call[name], 1, [-1]) for name in names}
    if call["hide"] and is_proved(keys):  # with no keys, the first padded one takes the weight
        changes["mask"] = masked(call["mask"], 0, [-1])
    changes["bias"] = without_padding(call, changes.get("bias"), keys, q.dtype)
    call = call.sized((), scores)
    [y] = call.run(query=q, transposed_key=k, value=v, **changes)
    return Padded.of(zero_without(keys, y), shape)


def zero_without(keys: Dim, y: Any) -> Any:
    """Attention over no keys gives zeros."""
    return jnp.where(traced(keys) > 0, y, 0) if is_proved(keys) else y


def _stretched(call: Call) -> Call:
    """The axes of the scores have their places from the end as labels."""
    labels: dict[int, list[int]] = {}
    for index, x in enumerate(call.inputs):
        if x is not None:
            labels[index] = [*range(-x.ndim, 0)]
    query, key, value = labels[0], labels[1], labels[2]
    query[-1], key[-2], value[-2:] = 0, 1, (2, 3)  # these never broadcast
    return stretched_by_labels(call, labels)


def without_padding(call: Call, bias: Any, keys: Dim, dtype: DType) -> Any:
    """The bias, or one of zeros, with minus infinity for each padded key."""
    if not isinstance(keys, Size):
        return bias
    # With no keys the first stays in, so that the softmax is finite for the gradient.
    kept = larger(keys, 1) if is_proved(keys) else keys
    require(kept > 0)
    given = jnp.zeros((), dtype) if bias is None else call.lifted(bias).array
    return jnp.where(jnp.arange(capacity(keys), dtype=np.int32) < traced(kept), given, -np.inf)


@rule("Attention")
def standard(call: Call) -> Any:
    q, k, v, past = call["q"], call["k"], call["v"], call["past_key"]
    if packed := q.ndim == 3:
        q = _split_heads(call, q, call["q_num_heads"])
        k, v = (_split_heads(call, x, call["kv_num_heads"]) for x in (k, v))
    require((past is None) == (call["past_value"] is None))
    if past is not None:
        k, v = call.op("Concat", past, k, axis=2), call.op("Concat", call["past_value"], v, axis=2)
    batch, keys = same(same(q.shape[0], k.shape[0]), v.shape[0]), same(k.shape[2], v.shape[2])
    scores = batch, q.shape[1], q.shape[2], keys
    note_product(*scores, q.shape[3] + v.shape[3])
    mask = _allowed(call, scores)
    q, k, v = (fixed_along(call.lifted(x), [1, 3]) for x in (q, k, v))
    # The mask now says all that these did.
    said = {"is_causal": 0, "left_window_size": -1, "right_window_size": -1}
    unused = dict.fromkeys(("past_key", "past_value", "nonpad_kv_seqlen"))
    call = call.sized([keys], ()) if 2 in k.padded_axes else call
    y, *others = call.run(q=q, k=k, v=v, attn_mask=mask, **said, **unused)
    y = Padded.of(y, (*q.shape[:3], v.shape[3]))
    if packed:
        y = call.op("Transpose", y, perm=(0, 2, 1, 3))
        y = call.op("Reshape", y, vector([0, 0, q.shape[1] * v.shape[3]]))
    return y, k, v, *carried(others[2:], scores)


def _allowed(call: Call, scores: tuple[Dim, ...]) -> jax.Array:
    """One mask, or one bias, for the model's own, for its windows and for the padding."""
    batch, _, queries, keys = scores
    if call["nonpad_kv_seqlen"] is not None:
        same_shape(call["nonpad_kv_seqlen"].shape, [batch])
        check_lengths(call, call["nonpad_kv_seqlen"], keys)
    if (mask := call["attn_mask"]) is not None and mask.ndim:
        broadcasts_to(mask.shape[:-1], scores[:-1])
        mask = call.lifted(call["attn_mask"])
        if not agree(mask.shape[-1], keys):  # it forbids the keys that it stops short of
            require(mask.shape[-1] <= keys)
            fill = False if mask.dtype == bool else -np.inf
            mask = with_margins(mask, mask.ndim - 1, 0, keys - mask.shape[-1], fill)
    places, start = jnp.arange(capacity(simplified(keys)), dtype=np.int32), traced(0)
    allowed = places < traced(keys)
    if call["nonpad_kv_seqlen"] is not None:
        lengths = call.lifted(call["nonpad_kv_seqlen"]).array.reshape(-1, 1, 1, 1)
        allowed, start = allowed & (places < lengths), lengths - traced(queries)
    if call["past_key"] is not None:
        start = traced(call["past_key"].shape[2])
    ahead = places - jnp.arange(capacity(simplified(queries)), dtype=np.int32)[:, None] - start
    if call["is_causal"]:
        allowed &= ahead <= 0
    if call["right_window_size"] >= 0:
        allowed &= ahead <= call["right_window_size"]
    if call["left_window_size"] >= 0:
        allowed &= ahead >= -call["left_window_size"]
    if mask is None:
        return jnp.asarray(allowed)
    given = call.lifted(mask).array
    return jnp.asarray(
        given & allowed if given.dtype == bool else jnp.where(allowed, given, -np.inf)
    )


def _split_heads(call: Call, x: Any, heads: int) -> Any:
    split = call.op("Reshape", x, vector([0, 0, heads, fixed(x.shape[2]) // heads]))
    return call.op("Transpose", split, perm=(0, 2, 1, 3))
