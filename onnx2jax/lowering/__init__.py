"""What an operator is written against: the registry, the context and the kinds of value."""

from onnx2jax.ir import Weight
from onnx2jax.lowering.context import Context, NeedsHost
from onnx2jax.lowering.layout import ChannelsLast
from onnx2jax.lowering.registry import INTERNAL, lowering
from onnx2jax.lowering.static import Tensor, dims, is_known, namespace, normalize_axis

__all__ = [
    "INTERNAL",
    "ChannelsLast",
    "Context",
    "NeedsHost",
    "Tensor",
    "Weight",
    "dims",
    "is_known",
    "lowering",
    "namespace",
    "normalize_axis",
]
