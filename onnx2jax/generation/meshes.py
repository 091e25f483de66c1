"""Generating under a transformation on a mesh with explicit axes."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from onnx2jax.api.model import parts
from onnx2jax.runtime.sharding import explicit_mesh, on_auto_axes
from onnx2jax.runtime.target import is_tracing


def on_any_mesh(function: Callable[..., Any], decoder: Any, ids: Any, *others: Any) -> Any:
    """`function(decoder, ids, *others)`, whose results are then sharded as the ids' batch is."""
    if not is_tracing():
        return function(decoder, ids, *others)
    # Flattening a model would put a second copy of its params on the device.
    weights = parts(decoder.model)[1]
    own = decoder if weights.traced or weights.placed else None
    leaves, structure = jax.tree.flatten((own, ids, others))
    arrays = {place: x for place, x in enumerate(leaves) if isinstance(x, jax.Array)}
    if (mesh := explicit_mesh(arrays)) is None:
        return function(decoder, ids, *others)

    def inner(arrays: dict[int, Any]) -> Any:
        own, ids, others = jax.tree.unflatten(
            structure, map(arrays.get, range(len(leaves)), leaves)
        )
        return function(own or decoder, ids, *others)

    batch = jax.typeof(ids).sharding.spec[:1] if getattr(ids, "ndim", 0) == 2 else ()
    return on_auto_axes(inner, mesh, NamedSharding(mesh, PartitionSpec(*batch)), arrays)
