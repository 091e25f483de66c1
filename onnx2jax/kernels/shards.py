"""Within `shard_map`, an array's type says over which of the mesh's axes it may differ."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import lax


def varying(aval: Any) -> frozenset[str]:
    return frozenset(aval.manual_axis_type.varying)


def varying_alike(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Each typed as differing wherever any of them does, as a primitive's operands must be."""
    own = [varying(jax.typeof(x)) for x in arrays]
    union = frozenset[str]().union(*own)
    pairs = zip(arrays, own, strict=True)
    return [
        x if axes == union else lax.pcast(x, (*union - axes,), to="varying") for x, axes in pairs
    ]
