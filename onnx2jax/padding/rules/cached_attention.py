"""The attention operators of onnxruntime, whose keys and values may follow those of a past.

Their lowerings can append to a buffer that is partly filled, and a padded past is just that.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np

from onnx2jax.ops.contrib.attention import NEGATIVE_LENGTH
from onnx2jax.padding.call import Call, carried, fixed_along, rule
from onnx2jax.padding.rules.attention import without_padding, zero_without
from onnx2jax.padding.rules.common import broadcasts_to, check_lengths, no_rule
from onnx2jax.padding.values import Padded, masked, product, replaced, vector
from onnx2jax.sizes.expressions import (
    Dim,
    Size,
    agree,
    capacity,
    fixed,
    hint,
    is_proved,
    larger,
    note_product,
    same,
    simplified,
    traced,
)

_INPUTS, _PASTS = ("query", "key", "value"), ("past_key", "past_value")


@rule("com.microsoft.Attention", "com.microsoft.QAttention")
def with_projection(call: Call) -> Any:
    if call["do_rotary"] or call["past_present_share_buffer"]:
        raise no_rule(call, "in this form")
    if call.node.op_type == "QAttention":
        names = "x", "w", "x_scale", "w_scale", "x_zero", "w_zero", "bias"
        x = call.op("com.microsoft.MatMulIntegerToFloat", *(call[name] for name in names))
    else:
        x = call.op("onnx2jax.Dense", call["x"], call["weights"], call["bias"])
    total = fixed(x.shape[-1])
    first, second, _ = call["qkv_hidden_sizes"] or [total // 3] * 3
    inputs = call.ops("Split", [x, vector([first, second, total - first - second])], 3, {"axis": 2})
    inputs += None, call["mask_index"], call["attention_bias"]
    if call["past"] is not None:
        same(call["past"].shape[0], 2)
        inputs += (call.op("Gather", call["past"], np.array(index)) for index in range(2))
    shared = "num_heads", "mask_filter_value", "scale", "unidirectional"
    attributes = {name: call[name] for name in shared}
    y, *present = call.ops("com.microsoft.MultiHeadAttention", inputs, 3, attributes)
    if not any(call.node.outputs[1:]):
        return y
    return y, call.op("ConcatFromSequence", present, axis=0, new_axis=1)


@rule("com.microsoft.MultiHeadAttention")
def multi_head(call: Call) -> Any:
    if call["past_sequence_length"] is not None or call["cache_indirection"] is not None:
        raise no_rule(call, "with a shared buffer")
    inputs, pasts = _given(call, _INPUTS), _given(call, _PASTS)
    batch = _common_size(call, [*inputs, *pasts], batch=True)
    queries, new = _common_size(call, inputs[:1]), _common_size(call, inputs[1:] or inputs)
    start = _common_size(call, pasts) if pasts else 0
    # A single query sees every key, which the lowering can tell only if it has no padding.
    may_see_all = call["unidirectional"] and not agree(queries, new)
    if may_see_all and not is_proved(queries) and queries == 1:
        queries = same(queries, 1)
    _check_masks(call, (batch, call["num_heads"], queries, start + new))
    keys = simplified(start + new)
    changes = {name: _cleared(call, name) for name in (*inputs, *pasts)}
    if pasts and isinstance(keys, Size):
        for name in pasts:
            room = replaced(changes[name].data.shape, 2, capacity(keys))
            changes[name] = changes[name].with_room(room)
        changes["past_sequence_length"] = jnp.asarray(traced(start), np.int32)
    elif pasts:
        fixed(start)
    bias = without_padding(call, call["attention_bias"], keys, call["query"].dtype)
    changes |= {"attention_bias": bias, "key_padding_mask": call["key_padding_mask"]}
    call = call.unchecked()  # the padding of the new keys may reach past the buffer
    y, *others = call.run(**changes)
    if may_see_all and is_proved(queries):
        y = jnp.where(traced(queries) == 1, call.run(unidirectional=0, **changes)[0], y)
    y = zero_without(keys, y)
    return _results([y, *others], batch, queries, keys)


def _check_masks(call: Call, scores: tuple[Dim, ...]) -> None:
    batch, _, queries, keys = scores
    if (bias := call["attention_bias"]) is not None:
        broadcasts_to(bias.shape, scores)
    if (mask := call["key_padding_mask"]) is None:
        return
    if mask.ndim > 1:
        broadcasts_to(mask.shape[:-1], (batch, queries)[: mask.ndim - 1])
        same(mask.shape[-1], keys)
        return
    call.context.refuse(call.lifted(mask).masked(0).array < 0, NEGATIVE_LENGTH)
    if hint(mask.shape[0]) == hint(batch):
        same(mask.shape[0], batch)
    else:
        fixed(batch)  # it holds several numbers for each row, one kind after the other


@rule("onnx2jax.CacheCapacity")
def cache_capacity(call: Call) -> Any:
    rows = larger(call.dims("total")[0], 0 if call["past"] is None else call["past"].shape[2])
    return Padded.of(jnp.zeros((capacity(rows), 0), np.int32), (rows, 0))


@rule("onnx2jax.GroupQueryAttention")
def group_query(call: Call) -> Any:
    inputs, pasts = _given(call, _INPUTS), _given(call, _PASTS)
    by_row = _given(call, ("seqlens_k", "query_seqlens"))
    batch, queries = _common_size(call, [*inputs, *pasts], batch=True), _common_size(call, inputs)
    for name in by_row:
        same(product(call[name].shape[1:]), 1)
        batch = same(batch, product(call[name].shape[:1]))
    if call["position_ids"] is not None:
        broadcasts_to(call["position_ids"].shape, (batch, queries))
    if call["attention_bias"] is not None:
        broadcasts_to(call["attention_bias"].shape[:-1], (batch, call["num_heads"], queries))
    changes = {name: _cleared(call, name) for name in inputs}
    changes |= {name: call[name] if call["in_place"] else _cleared(call, name) for name in pasts}
    changes["attention_bias"] = masked(call["attention_bias"], 0, [-1])
    changes["total_sequence_length"] = total = call["total_sequence_length"]
    changes |= _positions(call, simplified(queries))
    if call["sliding_window_cache"]:
        keys = fixed(total.shape[2]) if pasts else 0
    else:
        check_lengths(call, changes["seqlens_k"] + 1, keys := total.shape[0])
    return _results(call.run(**changes), batch, queries, keys)


def _positions(call: Call, queries: Dim) -> dict[str, Any]:
    """The inputs that place the new rows, which the lowering would work out from their room."""
    last = call.lifted(call["seqlens_k"]).masked(-1).array.reshape(-1, 1)
    ids, counts = call["position_ids"], masked(call["query_seqlens"], 0)
    if counts is None:
        counts = jnp.minimum(last + 1, traced(queries))
        if ids is not None:  # for a first prompt, they count up from the very first
            ids, steps = call.lifted(ids).array, jnp.arange(capacity(queries), dtype=np.int32)
            ids = jnp.where((last + 1 != counts).any(), ids, ids[0, 0] + steps)
    return {"seqlens_k": last, "query_seqlens": counts, "position_ids": ids}


def _given(call: Call, names: tuple[str, ...]) -> list[str]:
    return [name for name in names if call[name] is not None]


def _positions_axis(x: Any) -> int:
    return 2 if x.ndim == 4 else 1


def _common_size(call: Call, names: list[str], *, batch: bool = False) -> Dim:
    """The number of positions that these inputs must all have, or else of rows."""
    tensors = [call[name] for name in names]
    size, *others = (x.shape[0 if batch else _positions_axis(x)] for x in tensors)
    for other in others:
        size = same(size, other)
    return size


def _cleared(call: Call, name: str) -> Any:
    """The input, with zeros at its padded positions."""
    x = call.lifted(call[name])
    axis = _positions_axis(x)
    return fixed_along(x, {*range(1, x.ndim)} - {axis}).masked(0, [axis])


def _results(outputs: list[Any], batch: Dim, queries: Dim, keys: Dim) -> tuple[Any, ...]:
    """From the result, the present keys and values, and the scores."""
    note_product(batch, queries, keys, 2 * outputs[0].shape[-1])
    shapes = (batch, queries), (batch, 0, keys), (batch, 0, keys), (batch, 0, queries, keys)
    return tuple(carried([y], shape)[0] for y, shape in zip(outputs, shapes, strict=False))
