"""Padding named dimensions to a few sizes, so that many lengths share a few programs."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.errors import InputError
from onnx2jax.ir.feeds import suggestion
from onnx2jax.ir.signature import ValueSpec, bind_dimensions

#: From inputs, which may be abstract, to the shape of each output.
OutputShapes = Callable[[Mapping[str, Any]], Mapping[str, tuple[int, ...]]]


class Buckets:
    def __init__(
        self, sizes: Mapping[str, Sequence[int]], specs: Iterable[ValueSpec], shapes: OutputShapes
    ) -> None:
        specs = [spec for spec in specs if spec.kind == "tensor" and spec.shape]
        symbols = {size for spec in specs for size in spec.shape or () if isinstance(size, str)}
        for symbol, choices in sizes.items():
            if symbol not in symbols:
                raise InputError(
                    f"buckets names the unknown dimension {symbol!r}.{suggestion(symbol, symbols)} "
                    f"The model's dimensions are {sorted(symbols)}."
                )
            if not choices or not all(
                isinstance(size, int | np.integer) and size > 0 for size in choices
            ):
                raise InputError(
                    f"the buckets of {symbol!r} must be positive sizes, but are {choices}."
                )
        self._sizes = {symbol: sorted(choices) for symbol, choices in sizes.items()}
        # Only these names must agree between inputs.
        self._specs = [
            replace(spec, shape=tuple(size if size in sizes else None for size in spec.shape or ()))
            for spec in specs
        ]
        self._output_shapes = shapes
        self._axes: dict[tuple[str, int], dict[str, list[int]]] = {}

    def padded(self, feeds: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, tuple[int, int]]]:
        """The inputs with zeros appended, and each padded dimension's size before and after."""
        grown = {}
        for symbol, size in bind_dimensions(self._specs, feeds).items():
            fitting = (
                bucket for bucket in self._sizes[symbol] if isinstance(size, int) and bucket >= size
            )
            if (bucket := next(fitting, size)) != size:
                grown[symbol] = (size, bucket)
        return self._resized(
            feeds, {symbol: after for symbol, (_, after) in grown.items()}, _pad
        ), grown

    def cut(
        self,
        outputs: dict[str, Any],
        padded: Mapping[str, Any],
        grown: Mapping[str, tuple[int, int]],
    ) -> None:
        """Cut the outputs back, in place."""
        for symbol, (size, bucket) in grown.items():
            if (symbol, bucket) not in self._axes:
                self._axes[symbol, bucket] = self._following_axes(symbol, bucket, padded, outputs)
            for name, axes in self._axes[symbol, bucket].items():
                index = tuple(slice(size if a in axes else None) for a in range(outputs[name].ndim))
                outputs[name] = _cut(outputs[name], index)

    def _following_axes(
        self, symbol: str, bucket: int, padded: Mapping[str, Any], outputs: Iterable[str]
    ) -> dict[str, list[int]]:
        """The output axes that have this dimension's size. Declared shapes are too often wrong."""
        full = self._output_shapes(padded)
        shorter = self._output_shapes(self._resized(padded, {symbol: bucket - 1}, _stand_in))
        shortest = self._output_shapes(self._resized(padded, {symbol: -(-bucket // 2)}, _stand_in))
        axes = defaultdict(list)
        for name in outputs:
            known = all(name in shapes for shapes in (full, shorter, shortest))
            columns = (
                zip(full[name], shorter[name], shortest[name], strict=False) if known else [()]
            )
            for axis, sizes in enumerate(columns):
                if sizes == (bucket, bucket - 1, -(-bucket // 2)):
                    axes[name].append(axis)
                elif len(set(sizes)) != 1:
                    raise InputError(
                        f"the shape of output {name!r} does not simply follow {symbol!r}, so its "
                        "padding cannot be cut off. Load the model without buckets for it."
                    )
        return axes

    def _resized(
        self, feeds: Mapping[str, Any], sizes: Mapping[str, int], resize: Callable[..., Any]
    ) -> dict[str, Any]:
        resized = dict(feeds)
        for spec in self._specs:
            if (array := feeds.get(spec.name)) is not None:
                axes = zip(spec.shape or (), array.shape, strict=True)
                shape = tuple(sizes.get(str(symbol), size) for symbol, size in axes)
                resized[spec.name] = array if shape == array.shape else resize(array, shape)
        return resized


def _stand_in(array: Any, shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, array.dtype)


# Concrete arrays are padded and cut in NumPy, since JAX would compile that for each new length.
def _pad(array: Any, shape: tuple[int, ...]) -> Any:
    widths = [(0, after - before) for before, after in zip(array.shape, shape, strict=True)]
    if isinstance(array, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(shape, array.dtype, sharding=array.sharding)
    if isinstance(array, jax.core.Tracer):
        return jnp.pad(array, widths)
    padded = np.pad(np.asarray(array), widths, constant_values="" if array.dtype == object else 0)
    return _placed_like(padded, array) if getattr(array, "committed", False) else padded


def _cut(array: Any, index: tuple[slice, ...]) -> Any:
    if isinstance(array, jax.core.Tracer | np.ndarray) or len(array.devices()) > 1:
        return array[index]
    return _placed_like(np.asarray(array)[index], array)


def _placed_like(values: Any, array: jax.Array) -> jax.Array:
    with jax.core.eval_context(), jax.enable_x64(True):
        placed: jax.Array = jax.device_put(values, array.sharding if array.committed else None)
    return placed
