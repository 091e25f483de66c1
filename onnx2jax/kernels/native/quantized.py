"""The native kernels that read quantised weights as they are."""

import math
from dataclasses import dataclass

import jax
import numpy as np

from onnx2jax.kernels.kernel import NativeKernel, Packing
from onnx2jax.kernels.layer import Layer
from onnx2jax.kernels.native import layers, library, packing

# The kernel notes the sum, the scale and the zero point of the codes at each position.
_AFTER_CODES = 3


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class IntegerLayer:
    """Its weights are 8-bit codes, a scale and perhaps a zero point, for each output or for all."""

    layer: Layer
    #: The scale and the uint8 zero point of the input. None finds them in each call.
    grid: tuple[float, int] | None
    #: Whether the weights' zero points are the middle of their codes.
    is_symmetric: bool


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BlockLayer:
    """A dense layer with the weights of MatMulNBits."""

    layer: Layer
    bits: int
    block_size: int
    has_zeros: bool


def _run_integers(job: IntegerLayer, w: jax.Array) -> jax.Array:
    layer, (scale, zero) = job.layer, job.grid or (0, 0)
    words = -(-layer.inputs // library.instruction_set().codes_per_word)
    scratch = layer.x.size // layer.inputs * (words + _AFTER_CODES)
    bits = int(np.float32(scale).view(np.int32))
    return layers.run(layer, "integers", w, [bits, zero, not job.is_symmetric], scratch)


def _takes_integers(job: IntegerLayer) -> bool:
    layer = job.layer
    fits = layers.takes(layer) and layer.groups == 1 and layer.dtype in ("i1", "u1")
    # Only the operators of a dynamic layer define their sums to wrap around.
    fits = fits and (job.grid is None or math.prod(layer.shape) // layer.outputs * 255**2 < 2**31)
    return fits and (job.is_symmetric or layer.window is None)


def _pack_integers(job: IntegerLayer) -> Packing:
    options = {
        "transposed": job.layer.transposed,
        "codes_per_word": library.instruction_set().codes_per_word,
        "width": packing.panel_width(job.layer.outputs),
    }
    return Packing(packing.INTEGER_PANELS, options)


def _pack_blocks(job: BlockLayer) -> Packing:
    outputs = job.layer.outputs
    options = {"outputs": outputs, "bits": job.bits, "width": packing.panel_width(outputs)}
    return Packing(packing.BLOCK_PANELS, options)


INTEGERS = NativeKernel("native_int8", _run_integers, _takes_integers, _pack_integers)
BLOCKS = NativeKernel[BlockLayer](
    "native_blocks",
    lambda job, w: layers.run(job.layer, "blocks", w, [job.bits, job.block_size, job.has_zeros]),
    lambda job: (
        layers.takes(job.layer) and job.bits in (4, 8) and job.block_size in range(16, 513, 16)
    ),
    _pack_blocks,
)
