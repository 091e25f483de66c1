"""The layers of language models that carry a state of fixed size, and their gates."""

from typing import Any

import jax
import jax.numpy as jnp

from onnx2jax.kernels.normalization import rms_normalize, widened
from onnx2jax.lowering import Context, lowering
from onnx2jax.lowering.registry import padding_rule
from onnx2jax.ops.attributes import choose, require_one_of
from onnx2jax.ops.nn.causal_conv import (
    causal_conv_flops,
    causal_conv_with_state,
    padded_causal_conv,
)
from onnx2jax.ops.nn.linear_attention import (
    linear_attention,
    linear_attention_flops,
    padded_linear_attention,
)
from onnx2jax.padding.call import Call, carried, fixed_along, shared_sizes

_GATES = {"silu": jax.nn.silu, "swish": jax.nn.silu, "sigmoid": jax.nn.sigmoid}


@lowering(
    "LinearAttention",
    domain="com.microsoft",
    padding=padded_linear_attention,
    flops=linear_attention_flops,
)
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


@lowering(
    "CausalConvWithState",
    domain="com.microsoft",
    padding=padded_causal_conv,
    flops=causal_conv_flops,
)
def contrib_causal_conv(
    ctx: Context,
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None = None,
    past_state: jax.Array | None = None,
    *,
    activation: str = "none",
    channels_last: int = 0,
    dilation: int = 1,
    ndim: int = 1,
    state_window: int = 0,
) -> tuple[jax.Array, jax.Array]:
    require_one_of("ndim", ndim, (1,))
    require_one_of("state_window", state_window, (0,))
    shape = x.shape
    if channels_last:
        x = jax.lax.collapse(x, 2).mT
        past_state = None if past_state is None else jax.lax.collapse(past_state, 2).mT
    y, state = causal_conv_with_state(
        ctx, x, weight, bias, past_state, activation=activation, dilation=dilation
    )
    if channels_last:
        return y.mT.reshape(shape), state.mT.reshape(shape[0], state.shape[2], *shape[2:])
    return y, state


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
    shape = shared_sizes(call, names, call[names[0]].ndim)
    return carried(call.run(**{name: fixed_along(call[name], [-1]) for name in names}), shape)
