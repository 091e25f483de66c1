"""LinearAttention, a recurrence over one matrix for each head, and the gates around it."""

from typing import Any

import jax
import jax.numpy as jnp

from onnx2jax.ir.shape_rules import Shaped
from onnx2jax.kernels import loops
from onnx2jax.kernels.normalization import rms_normalize, widened
from onnx2jax.lowering import Context, lowering
from onnx2jax.lowering.registry import flops_rule
from onnx2jax.ops.attributes import choose, require_one_of
from onnx2jax.padding import Call, padding_rule, same
from onnx2jax.padding.values import fixed_along, with_sizes

_GATES = {"silu": jax.nn.silu, "swish": jax.nn.silu, "sigmoid": jax.nn.sigmoid}


@lowering("LinearAttention", since=27)
def linear_attention(
    ctx: Context,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    past_state: jax.Array | None = None,
    decay: jax.Array | None = None,
    beta: jax.Array | None = None,
    *,
    kv_num_heads: int,
    q_num_heads: int,
    chunk_size: int = 64,
    scale: float = 0.0,
    update_rule: str = "gated_delta",
    v_num_heads: int = 0,
) -> tuple[jax.Array, ...]:
    require_one_of("update_rule", update_rule, ("linear", "gated", "delta", "gated_delta"))
    for name, given, rule in (("decay", decay, "gated"), ("beta", beta, "delta")):
        if (given is None) == (rule in update_rule):
            verb = "needs" if given is None else "takes no"
            raise ValueError(f"the update rule {update_rule!r} {verb} {name}")
    heads = v_num_heads or kv_num_heads  # of the state
    outputs = v_num_heads or q_num_heads
    if outputs % kv_num_heads or v_num_heads < 0 or (v_num_heads and q_num_heads != kv_num_heads):
        raise ValueError(
            f"{q_num_heads} query, {kv_num_heads} key and {heads} value heads do not pair up"
        )
    batch, length, _ = query.shape
    q = jnp.repeat(_by_step(query, q_num_heads), outputs // q_num_heads, axis=2)
    k = jnp.repeat(_by_step(key, kv_num_heads), heads // kv_num_heads, axis=2)
    v = _by_step(value, heads)
    features = k.shape[-1]
    q = q.reshape(length, batch, heads, outputs // heads, features) * (scale or features**-0.5)
    retention = None if decay is None else jnp.exp(_by_step(decay, heads))
    rate = None if beta is None else _by_step(beta, beta.shape[-1])
    state_dtype = (query if past_state is None else past_state).dtype

    def step(state: jax.Array, token: Any) -> tuple[jax.Array, Any]:
        q, k, v, retention, rate = token
        if retention is not None:
            state *= retention[..., None]
        if rate is not None:
            v = rate * (v - jnp.einsum("bhk,bhkv->bhv", k, state))
        state += k[..., None] * v[..., None, :]
        return state, (q @ state, state.astype(state_dtype) if ctx.wants(2) else None)

    empty = jnp.zeros((batch, heads, features, v.shape[-1]), v.dtype)
    initial = empty if past_state is None else past_state.astype(v.dtype)
    final, (y, states) = loops.scan(step, initial, (q, k, v, retention, rate))
    y = y.swapaxes(0, 1).reshape(batch, length, outputs * v.shape[-1]).astype(query.dtype)
    return y, final.astype(state_dtype), *([] if states is None else [states.swapaxes(0, 1)])


@lowering("LinearAttention", domain="com.microsoft")
def contrib_linear_attention(
    ctx: Context,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    past_state: jax.Array | None = None,
    decay: jax.Array | None = None,
    beta: jax.Array | None = None,
    *,
    kv_num_heads: int,
    q_num_heads: int,
    chunk_size: int = 64,
    scale: float = 0.0,
    state_window: int = 0,
    update_rule: str = "gated_delta",
) -> tuple[jax.Array, ...]:
    """Unlike ONNX's, it may have fewer heads of queries, or of keys, than of values."""
    require_one_of("state_window", state_window, (0,))
    features = query.shape[-1] // q_num_heads

    def for_each_value_head(x: jax.Array) -> jax.Array:
        heads = x.reshape(*x.shape[:2], x.shape[2] // features, features)
        repeated = heads.repeat(max(kv_num_heads // heads.shape[2], 1), 2)
        return jax.lax.collapse(repeated, 2)

    return linear_attention(
        ctx,
        for_each_value_head(query),
        for_each_value_head(key),
        value,
        past_state,
        decay,
        beta,
        kv_num_heads=kv_num_heads,
        q_num_heads=max(q_num_heads, kv_num_heads),
        scale=scale,
        update_rule=update_rule,
    )


def _by_step(x: jax.Array, heads: int) -> jax.Array:
    """(batch, time, heads * features) as (time, batch, heads, features)."""
    batch, length, width = x.shape
    return widened(x).reshape(batch, length, heads, width // heads).swapaxes(0, 1)


@padding_rule("LinearAttention", "com.microsoft.LinearAttention")
def padded_linear_attention(call: Call) -> Any:
    """A padded token has a key of zero and does not decay the state, and so it leaves it alone."""
    if any(call.node.outputs[2:]):
        raise call.no_rule("in the states of its steps")
    names = [name for name in ("query", "key", "value", "decay", "beta") if call[name] is not None]
    batch, length = call.shared_sizes(names, 2)
    if call["past_state"] is not None:
        batch = same(batch, call["past_state"].shape[0])
    changes = {name: fixed_along(call.padded(call[name]), [2]).masked(0, [1]) for name in names}
    y, *state = call.run(past_state=fixed_along(call["past_state"], [1, 2, 3]), **changes)
    return *with_sizes([y], (batch, length)), *with_sizes(state, (batch,))


@flops_rule("LinearAttention", "com.microsoft.LinearAttention")
def linear_attention_flops(x: Shaped) -> Any:
    """Each step writes the state and reads it for the queries. A delta rule reads it once more."""
    features = x.shape(1)[-1] // x.node.attributes["kv_num_heads"]
    passes = 1 + ("delta" in x.node.attributes.get("update_rule", "gated_delta"))
    return features * (passes * x.size(2) + x.results)


@lowering("LinearAttentionGate", domain="com.microsoft")
def linear_attention_gate(
    a: jax.Array, dt_bias: jax.Array, decay_scale: jax.Array, b: jax.Array | None = None
) -> tuple[jax.Array, ...]:
    decay = (decay_scale * jax.nn.softplus(widened(a) + dt_bias)).astype(a.dtype)
    return (decay,) if b is None else (decay, jax.nn.sigmoid(widened(b)).astype(b.dtype))


@lowering("GatedRMSNorm", domain="com.microsoft")
def gated_rms_norm(
    x: jax.Array,
    scale: jax.Array,
    gate: jax.Array,
    *,
    activation: str = "silu",
    epsilon: float = 1e-5,
) -> jax.Array:
    groups = x.reshape(*x.shape[:-1], x.shape[-1] // scale.size, scale.size)
    y = (rms_normalize(groups, (-1,), epsilon) * widened(scale)).reshape(x.shape)
    return jnp.asarray(y * choose("activation", activation, _GATES)(widened(gate)), x.dtype)


@padding_rule("com.microsoft.LinearAttentionGate", "com.microsoft.GatedRMSNorm")
def padded_gate(call: Call) -> Any:
    names = [name for name in ("a", "b", "x", "gate") if call[name] is not None]
    shape = call.shared_sizes(names, call[names[0]].ndim)
    return with_sizes(call.run(**{name: fixed_along(call[name], [-1]) for name in names}), shape)
