"""The sizes in the values that pass between nodes: in their shapes, or as their elements."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from onnx2jax.lowering import ChannelsLast, is_symbolic
from onnx2jax.lowering.values import Ratio, shape_tensor
from onnx2jax.sizes import symbolic
from onnx2jax.sizes.expressions import Dim


def holds_ratios(value: Any) -> bool:
    return is_symbolic(value) and isinstance(value.flat[0], Ratio)


def all_sizes(value: Any) -> Iterator[Dim]:
    if isinstance(value, list):
        for item in value:
            yield from all_sizes(item)
    elif is_symbolic(value):
        for x in value.flat:
            yield from (x.numerator, x.denominator) if isinstance(x, Ratio) else (x,)
    else:
        yield from getattr(value, "shape", ())


def symbolic_sizes(value: Any) -> list[Dim]:
    return list(dict.fromkeys(filter(jax.export.is_symbolic_dim, all_sizes(value))))


def simplified(value: Any) -> Any:
    """The same value, with each size in its normal form."""
    return _mapped(value, symbolic.simplified, symbolic.with_simplified_shape)


def resized(value: Any, changes: Mapping[Dim, Dim]) -> Any:
    """A value of the same kind, with other sizes."""

    def change(size: Dim) -> Dim:
        return changes.get(size, size)

    return _mapped(value, change, lambda x: jnp.zeros([*map(change, x.shape)], x.dtype))


def _mapped(
    value: Any, on_size: Callable[[Dim], Dim], on_array: Callable[[jax.Array], jax.Array]
) -> Any:
    if isinstance(value, list):
        return [_mapped(item, on_size, on_array) for item in value]
    if isinstance(value, ChannelsLast):
        return ChannelsLast(on_array(value.stored))
    if is_symbolic(value) and not holds_ratios(value):
        return shape_tensor([*map(on_size, value.flat)]).reshape(value.shape)
    return on_array(value) if isinstance(value, jax.Array) else value
