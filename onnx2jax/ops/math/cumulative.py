"""Running sums and products along an axis."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from onnx2jax import dtypes
from onnx2jax.dtypes import NDArray
from onnx2jax.kernels.normalization import widened
from onnx2jax.lowering import Array, lowering, namespace, normalize_axis
from onnx2jax.ops.tensor.slicing import cut
from onnx2jax.padding import Call, padding_rule
from onnx2jax.padding.call import carried


def _register(op_type: str, since: int, function: str, identity: int, **traits: Any) -> None:
    @lowering(op_type, since=since, folds=True, static=("axis",), keeps="shape", **traits)
    def running(x: Array, axis: NDArray, *, exclusive: int = 0, reverse: int = 0) -> Array:
        xp, along = namespace(x), normalize_axis(axis.item(), x.ndim)
        y = (xp.flip(x, along) if reverse else x).astype(dtypes.accumulator(x.dtype))
        if exclusive:
            widths = [(int(i == along), 0) for i in range(x.ndim)]
            y = cut(xp.pad(y, widths, constant_values=identity), along, 0, x.shape[along])
        y = getattr(xp, function)(y, along, dtype=y.dtype).astype(x.dtype)
        return xp.flip(y, along) if reverse else y


_register("CumSum", 11, "cumsum", 0)
_register("CumProd", 26, "cumprod", 1, gradient="mixing")


@lowering("LogCumSumExp", since=29)
def log_cum_sum_exp(x: jax.Array, *, axis: int = 0) -> jax.Array:
    axis = normalize_axis(axis, x.ndim)
    sums: jax.Array = lax.associative_scan(jnp.logaddexp, widened(x), axis=axis)
    return sums.astype(x.dtype)


@padding_rule("CumSum", "CumProd", "LogCumSumExp")
def padded_along_axis(call: Call) -> Any:
    x = call.lifted(call["x"])
    x = x.masked(int(call.node.is_op("CumProd")), call.axes("axis", x.ndim))
    return carried(call.run(x=x), x.shape)
