"""The native kernel for an LSTM with the usual activations."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from onnx2jax.kernels.kernel import NativeKernel, Packing
from onnx2jax.kernels.native import library, packing
from onnx2jax.kernels.recurrent import RnnDirection

# Its threads split the batch. A larger step repays splitting the product, as the plain form does.
_LARGEST_STATE = 512


def _supports(sweep: RnnDirection) -> bool:
    _, batch, _ = sweep.inputs.shape
    h, c = sweep.initial
    fits = h.shape == c.shape == (batch, sweep.inputs.shape[2] // 4)
    fits = fits and (sweep.lengths is None or sweep.lengths.shape == (batch,))
    return library.takes(sweep.inputs, h, c) and fits and h.shape[1] <= _LARGEST_STATE


def _run(sweep: RnnDirection, w: jax.Array) -> jax.Array:
    @jax.custom_batching.custom_vmap
    def run(w: jax.Array, gates: jax.Array, first: jax.Array, lengths: Any) -> jax.Array:
        operands = gates, w, first, library.absent(np.int32) if lengths is None else lengths.ravel()
        result = library.floats((len(gates) + 2, *first.shape[1:]))
        return library.call("lstm", operands, [result], [sweep.reverse])

    @run.def_vmap
    def _(size: int, _: Any, w: jax.Array, *operands: Any) -> tuple[jax.Array, bool]:
        """The items join the batch, which is the second of three axes. They share the weight."""

        def joined(x: jax.Array) -> jax.Array:
            return lax.collapse(jnp.broadcast_to(x, (size, *x.shape[-3:])).swapaxes(0, 1), 1, 3)

        y = run(w, *jax.tree.map(joined, operands))
        return y.reshape(len(y), size, -1, y.shape[2]).swapaxes(0, 1), True

    lengths = None if sweep.lengths is None else sweep.lengths.astype(np.int32)[None, :, None]
    y: jax.Array = run(w, sweep.inputs, jnp.stack(sweep.initial), lengths)
    return y


def _panels(sweep: RnnDirection) -> Packing:
    width = packing.panel_width(sweep.inputs.shape[2])
    return Packing(packing.PANELS, {"groups": 1, "transposed": False, "width": width})


#: Its weight is (size, 4 * size). The result holds each step's output, and then the last h and c.
LSTM = NativeKernel("native", _run, _supports, _panels)
