"""The native kernel for an LSTM with the usual activations."""

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.kernels.kernel import Kernel, Packing
from onnx2jax.kernels.native import library, packing
from onnx2jax.kernels.recurrent import Sweep

# Its threads split the batch. A larger step repays splitting the product, as the plain form does.
_LARGEST_STATE = 512


def _supports(sweep: Sweep) -> bool:
    _, batch, _ = sweep.inputs.shape
    h, c = sweep.initial
    fits = h.shape == c.shape == (batch, sweep.inputs.shape[2] // 4)
    fits = fits and (sweep.lengths is None or sweep.lengths.shape == (batch,))
    return library.takes(sweep.inputs, h, c) and fits and h.shape[1] <= _LARGEST_STATE


def _run(sweep: Sweep, w: jax.Array) -> jax.Array:
    lengths = library.absent(np.int32) if sweep.lengths is None else sweep.lengths.astype(np.int32)
    operands = sweep.inputs, w, jnp.stack(sweep.initial), lengths
    result = library.floats((len(sweep.inputs) + 2, *sweep.initial[0].shape))
    return library.call("lstm", operands, [result], [sweep.reverse])


def _panels(sweep: Sweep) -> Packing:
    width = packing.panel_width(sweep.inputs.shape[2])
    return Packing(packing.panels, {"groups": 1, "transposed": False, "width": width})


#: Its weight is (size, 4 * size). The result holds each step's output, and then the last h and c.
LSTM = Kernel("native", _run, _supports, _panels)
