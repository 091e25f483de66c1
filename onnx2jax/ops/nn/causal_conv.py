"""CausalConvWithState: a convolution of each channel over its own past."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from onnx2jax.ir.shape_rules import Shaped
from onnx2jax.kernels.normalization import widened
from onnx2jax.lowering import Context, lowering
from onnx2jax.lowering.registry import flops_rule
from onnx2jax.ops.attributes import require_one_of, with_attributes_of
from onnx2jax.padding import Call, Padded, padding_rule, same
from onnx2jax.padding.values import fixed_along, with_sizes


@lowering("CausalConvWithState", since=27)
def causal_conv_with_state(
    ctx: Context,
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None = None,
    past_state: jax.Array | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> tuple[jax.Array, jax.Array]:
    require_one_of("activation", activation, ("none", "silu", "swish"))
    batch, channels, length = x.shape
    if weight.shape[:-1] != (channels, 1):
        raise ValueError(f"its weight must be ({channels}, 1, taps), but it is {weight.shape}")
    shape = batch, channels, (weight.shape[2] - 1) * dilation
    if past_state is not None and past_state.shape != shape:
        raise ValueError(f"its past_state must be {shape}, but it is {past_state.shape}")
    joined = jnp.concatenate(
        [jnp.zeros(shape, x.dtype) if past_state is None else past_state, x], 2
    )
    y = jnp.zeros_like(widened(x)) + (0 if bias is None else widened(bias)[:, None])
    for tap in range(weight.shape[2]):
        start = tap * dilation
        y += widened(joined[..., start : start + length]) * widened(weight[..., tap])
    y = y if activation == "none" else jax.nn.silu(y)
    end = length if ctx.extent is None else ctx.extent.inputs[0]
    return y.astype(x.dtype), lax.dynamic_slice_in_dim(joined, end, shape[2], 2)


@lowering("CausalConvWithState", domain="com.microsoft")
@with_attributes_of(causal_conv_with_state)
def contrib_causal_conv(
    ctx: Context,
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None = None,
    past_state: jax.Array | None = None,
    *,
    channels_last: int = 0,
    ndim: int = 1,
    state_window: int = 0,
    **attributes: Any,
) -> tuple[jax.Array, jax.Array]:
    require_one_of("ndim", ndim, (1,))
    require_one_of("state_window", state_window, (0,))
    shape = x.shape
    if channels_last:
        x = lax.collapse(x, 2).mT
        past_state = None if past_state is None else lax.collapse(past_state, 2).mT
    y, state = causal_conv_with_state(ctx, x, weight, bias, past_state, **attributes)
    if channels_last:
        return y.mT.reshape(shape), state.mT.reshape(shape[0], state.shape[2], *shape[2:])
    return y, state


@padding_rule("CausalConvWithState", "com.microsoft.CausalConvWithState")
def padded_causal_conv(call: Call) -> Any:
    if call["past_state"] is not None:
        same(call["x"].shape[0], call["past_state"].shape[0])
    x, axis = call.padded(call["x"]), 1 if call["channels_last"] else 2
    x = fixed_along(x, {*range(1, x.ndim)} - {axis})
    past = fixed_along(call["past_state"], range(1, x.ndim))
    y, *state = call.with_extent([x.shape[axis]], ()).run(x=x, past_state=past)
    return Padded.of(y, x.shape), *with_sizes(state, x.shape[:1])


@flops_rule("CausalConvWithState", "com.microsoft.CausalConvWithState")
def causal_conv_flops(x: Shaped) -> Any:
    return x.results * x.shape(1)[-1]
