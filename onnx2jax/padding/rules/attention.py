"""Attention. A padded key scores minus infinity, which no mask of the model's own can undercut."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from onnx2jax.padding.call import Call, carried, fixed_along, rule
from onnx2jax.padding.rules.products import factors
from onnx2jax.padding.sizes import (
    Dim,
    NoRule,
    Size,
    agree,
    capacity,
    fixed,
    require,
    same,
    traced,
)
from onnx2jax.padding.values import (
    Padded,
    Shape,
    broadcast,
    fitted,
    masked,
    varying_sizes,
    vector,
)


@rule("onnx2jax.Attention")
def spelled_out(call: Call) -> Any:
    q, k, scores = factors(call["query"], call["transposed_key"])
    others = {
        name: x for name in ("scale", "mask", "fill", "bias") if (x := call[name]) is not None
    }
    v = call["value"]
    *batch, queries, keys = broadcast(scores, *(x.shape for x in others.values()))
    batch, keys = [*broadcast(batch, v.shape[:-2])], same(keys, v.shape[-2])
    scores = (*batch, queries, keys)
    q = fitted(q, (*batch, queries, q.shape[-1]))
    k = masked(fitted(k, (*batch, k.shape[-2], keys)), 0, [-1])
    v = masked(fitted(v, (*batch, keys, v.shape[-1])), 0, [-2])
    others = {name: masked(fitted(x, scores), 1, [-1]) for name, x in others.items()}
    others["bias"] = _without_padding(call, others.get("bias"), keys, q.dtype)
    [y] = call.run(query=q, transposed_key=k, value=v, **others)
    return Padded.of(y, (*batch, queries, v.shape[-1]))


def _without_padding(call: Call, bias: Any, keys: Dim, dtype: Any) -> Any:
    """The bias, or one of zeros, with minus infinity for each padded key."""
    if not isinstance(keys, Size):
        return bias
    require(keys > 0)
    given = jnp.zeros((), dtype) if bias is None else call.lifted(bias).array
    return jnp.where(jnp.arange(capacity(keys), dtype=np.int32) < traced(keys), given, -np.inf)


@rule("Attention")
def standard(call: Call) -> Any:
    if call["nonpad_kv_seqlen"] is not None or any(call.node.outputs[3:]):
        raise NoRule("has no rule for padding in this form", varying_sizes(call.inputs))
    q, k, v, start = call["q"], call["k"], call["v"], 0
    if packed := q.ndim == 3:
        q = _split_heads(call, q, call["q_num_heads"])
        k, v = (_split_heads(call, x, call["kv_num_heads"]) for x in (k, v))
    if call["past_key"] is not None or call["past_value"] is not None:
        start = call["past_key"].shape[2]
        k = call.op("Concat", call["past_key"], k, axis=2)
        v = call.op("Concat", call["past_value"], v, axis=2)
    batch, keys = same(same(q.shape[0], k.shape[0]), v.shape[0]), same(k.shape[2], v.shape[2])
    q, k, v = (
        fixed_along(Padded.of(call.lifted(x).data, (batch, x.shape[1], size, x.shape[3])), [1, 3])
        for x, size in ((q, q.shape[2]), (k, keys), (v, keys))
    )
    places = jnp.arange(capacity(keys), dtype=np.int32)
    ahead = places - jnp.arange(q.data.shape[2], dtype=np.int32)[:, None] - traced(start)
    allowed = places < traced(keys)
    for limit, sign in (
        (0 if call["is_causal"] else -1, 1),
        (call["right_window_size"], 1),
        (call["left_window_size"], -1),
    ):
        allowed = allowed & (sign * ahead <= limit) if limit >= 0 else allowed
    if (mask := call["attn_mask"]) is not None:
        same(mask.shape[-1], keys)
        mask = call.lifted(fitted(mask, _scores(mask, (*q.shape[:3], keys)))).array
        allowed = mask & allowed if mask.dtype == bool else jnp.where(allowed, mask, -np.inf)
    seen: dict[str, Any] = {"is_causal": 0, "left_window_size": -1, "right_window_size": -1}
    seen |= dict.fromkeys(("past_key", "past_value"))
    y = call.run(q=q, k=k.masked(0, [2]), v=v.masked(0, [2]), attn_mask=allowed, **seen)[0]
    y = Padded.of(y, (*q.shape[:3], v.shape[3]))
    if packed:
        y = call.op("Transpose", y, perm=(0, 2, 1, 3))
        y = call.op("Reshape", y, vector([0, 0, q.shape[1] * v.shape[3]]))
    return y, k, v


def _split_heads(call: Call, x: Any, heads: int) -> Any:
    split = call.op("Reshape", x, vector([0, 0, heads, fixed(x.shape[2]) // heads]))
    return call.op("Transpose", split, perm=(0, 2, 1, 3))


def _scores(bias: Any, scores: Shape) -> Shape:
    """`scores`, which the bias must broadcast to."""
    for size, wider in zip(scores, broadcast(scores, bias.shape), strict=True):
        same(size, wider)
    return scores


@rule("com.microsoft.Attention", "com.microsoft.MultiHeadAttention")
def multi_head(call: Call) -> Any:
    projects = call.node.op_type == "Attention"
    names, mask_name = (
        (["x"], "mask_index") if projects else (["query", "key", "value"], "key_padding_mask")
    )
    tensors, mask, bias = [*map(call.__getitem__, names)], call[mask_name], call["attention_bias"]
    has_past = any(call[name] is not None for name in ("past", "past_key", "past_value"))
    if has_past or any(call.node.outputs[1:]) or any(x is None or x.ndim != 3 for x in tensors):
        raise NoRule("has no rule for padding in this form", varying_sizes(call.inputs))
    batch, queries, _ = tensors[0].shape
    keys = tensors[-1].shape[1]
    for x in tensors[1:]:
        batch, keys = same(batch, x.shape[0]), same(keys, x.shape[1])
    if call.node.attributes.get("unidirectional") and not agree(queries, keys):
        require(queries != 1 if isinstance(queries, Size) else True)  # one query sees every key
    changes = {
        name: Padded.of(call.lifted(x).data, (batch, size, fixed(x.shape[2]))).masked(0, [1])
        for name, x, size in zip(names, tensors, (queries, keys, keys), strict=False)
    }
    if mask is not None and (mask.ndim > 1 or isinstance(batch, Size)):
        shape = [(batch,), (batch, keys), (batch, queries, keys)][mask.ndim - 1]
        changes[mask_name] = Padded.of(call.lifted(mask).data, map(same, shape, mask.shape))
        changes[mask_name] = changes[mask_name].with_room([*map(capacity, shape)])
    if bias is not None:
        bias = fitted(bias, _scores(bias, (batch, call["num_heads"], queries, keys)))
    bias = _without_padding(call, bias, keys, tensors[0].dtype)
    return carried(call.run(attention_bias=bias, **changes)[:1], (batch, queries))


@rule("onnx2jax.Rotary")
def rotary(call: Call) -> Any:
    names = "x", "cos", "sin"
    shape = broadcast(*(call[name].shape for name in names))
    fixed(shape[-1])
    return carried(call.run(**{name: fitted(call[name], shape) for name in names}), shape)


@rule("RotaryEmbedding", "com.microsoft.RotaryEmbedding")
def rotary_embedding(call: Call) -> Any:
    x, ids = call.lifted(call["x"]), call["position_ids"]
    x = fixed_along(x, [1, 3] if x.ndim == 4 else [2])
    rows, changes = (x.shape[0], x.shape[-2]), {}
    if ids is None:
        for name in ("cos", "sin"):
            table = fixed_along(call[name], [-1])
            shape = _scores(table, (*rows, table.shape[-1]))
            changes[name] = fitted(table, shape)
    elif ids.ndim == 2:
        changes["position_ids"] = fitted(ids, _scores(ids, rows))
    return carried(call.run(x=x, **changes), x.shape)


@rule("com.microsoft.EmbedLayerNormalization", "com.microsoft.QEmbedLayerNormalization")
def embedding(call: Call) -> Any:
    ids, table = call.lifted(call["input_ids"]), call["position_embedding"]
    changes: dict[str, Any] = {"input_ids": ids}
    for name in ("segment_ids", "mask", "position_ids"):
        if (x := call[name]) is not None:
            changes[name] = masked(fitted(x, _scores(x, ids.shape)), 0)
    if call["position_ids"] is None:
        require(ids.shape[1] <= table.shape[0])
        if (room := ids.data.shape[1]) > table.shape[0]:
            changes["position_embedding"] = call.lifted(table).with_room((room, table.shape[1]))
    return carried(call.run(**changes), ids.shape)
