"""Layers of language models other than attention: mixtures of experts, and those with a state."""

from typing import Any

from onnx2jax.padding.call import Call, carried, fixed_along, rule
from onnx2jax.padding.rules.common import no_rule
from onnx2jax.padding.rules.reshaping import reshaped
from onnx2jax.padding.values import Padded, product, same_shape
from onnx2jax.sizes.expressions import same


@rule("com.microsoft.MoE", "com.microsoft.QMoE")
def mixture_of_experts(call: Call) -> Any:
    routers = [name for name in ("router_probs", "router_weights") if call[name] is not None]
    count = product(call["x"].shape[:-1])
    for name in routers:
        count = same(count, call[name].shape[0])
    x = fixed_along(call.lifted(call["x"]), [-1])
    changes = {name: fixed_along(call.lifted(call[name]), [1]).masked(1) for name in routers}
    [y] = call.run(x=reshaped(x, [count, x.shape[-1]]), **changes)
    return reshaped(Padded.of(y, (count, x.shape[-1])), x.shape)


@rule("LinearAttention", "com.microsoft.LinearAttention")
def linear_attention(call: Call) -> Any:
    """A padded token has a key of zero and does not decay the state, and so it leaves it alone."""
    if any(call.node.outputs[2:]):
        raise no_rule(call, "in the states of its steps")
    names = [name for name in ("query", "key", "value", "decay", "beta") if call[name] is not None]
    batch, length = _common(call, names, 2)
    if call["past_state"] is not None:
        batch = same(batch, call["past_state"].shape[0])
    changes = {name: fixed_along(call.lifted(call[name]), [2]).masked(0, [1]) for name in names}
    y, *state = call.run(past_state=fixed_along(call["past_state"], [1, 2, 3]), **changes)
    return *carried([y], (batch, length)), *carried(state, (batch,))


@rule("CausalConvWithState", "com.microsoft.CausalConvWithState")
def causal_convolution(call: Call) -> Any:
    if call["past_state"] is not None:
        same(call["x"].shape[0], call["past_state"].shape[0])
    x, axis = call.lifted(call["x"]), 1 if call["channels_last"] else 2
    x = fixed_along(x, {*range(1, x.ndim)} - {axis})
    past = fixed_along(call["past_state"], range(1, x.ndim))
    y, *state = call.sized([x.shape[axis]], ()).run(x=x, past_state=past)
    return Padded.of(y, x.shape), *carried(state, x.shape[:1])


@rule("com.microsoft.LinearAttentionGate", "com.microsoft.GatedRMSNorm")
def gate(call: Call) -> Any:
    names = [name for name in ("a", "b", "x", "gate") if call[name] is not None]
    shape = _common(call, names, call[names[0]].ndim)
    return carried(call.run(**{name: fixed_along(call[name], [-1]) for name in names}), shape)


def _common(call: Call, names: list[str], count: int) -> tuple[Any, ...]:
    """The first sizes, which these inputs must share."""
    shape = call[names[0]].shape[:count]
    for name in names[1:]:
        shape = same_shape(shape, call[name].shape[:count])
    return tuple(shape)
