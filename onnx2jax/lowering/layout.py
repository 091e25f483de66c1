"""Carrying the channels-last layout from one convolution to the next."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from onnx2jax.dtypes import DType
from onnx2jax.lowering.static import Tensor, namespace


@dataclass(frozen=True, eq=False)
class ChannelsLast:
    """An (N, C, ...) tensor that is stored as (N, ..., C). `shape` is the ONNX shape."""

    stored: jax.Array

    @property
    def shape(self) -> tuple[int, ...]:
        batch, *spatial, channels = self.stored.shape
        return (batch, channels, *spatial)

    @property
    def ndim(self) -> int:
        return self.stored.ndim

    @property
    def dtype(self) -> DType:
        return self.stored.dtype

    def restored(self) -> jax.Array:
        return jnp.moveaxis(self.stored, -1, 1)


def to_channels_last(x: Tensor, rank: int) -> Tensor:
    """The storage of `x`, broadcast to `rank`, with axis 1 moved to the end."""
    if isinstance(x, ChannelsLast):
        if x.ndim == rank:
            return x.stored
        x = x.restored()
    if x.ndim == 0:
        return x
    return namespace(x).moveaxis(x.reshape((1,) * (rank - x.ndim) + x.shape), 1, -1)


@dataclass(frozen=True)
class Layout:
    """How some tensors are stored, for operators that can work in either layout."""

    rank: int
    channels_last: bool

    def axis(self, axis: int) -> int:
        """Where a non-negative ONNX axis lies in storage."""
        if not self.channels_last or axis == 0:
            return axis
        return self.rank - 1 if axis == 1 else axis - 1

    def wrap(self, stored: Tensor) -> Tensor:
        return ChannelsLast(stored) if self.channels_last else stored
