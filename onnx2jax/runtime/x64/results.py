"""Results leave a transformation in 32 bits, since much of JAX refuses more while x64 is off."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax import dtypes
from onnx2jax.kernels import checks
from onnx2jax.runtime.x64.regions import with_64_bits


def narrowed(name: str, y: jax.Array) -> jax.Array:
    """With the x64 flag on. The ends of a type, which serve as fill values, stay its ends."""
    if not dtypes.is_wide(y.dtype):
        return y
    dtype = dtypes.narrower(y.dtype)
    if dtype.kind == "c":
        return y.astype(dtype)
    info: Any = np.finfo if dtype.kind == "f" else np.iinfo
    low, high = (np.array(x, y.dtype) for x in (info(dtype).min, info(dtype).max))
    is_end = dtypes.is_end(y)
    if dtype.kind == "f":
        return jnp.where(is_end, y.clip(low, high), y).astype(dtype)
    is_kept = is_end | ((y >= low) & (y <= high))
    checks.check(
        is_kept.all(),
        f"a value of the output {name!r} overflows: it does not fit in {dtype}, which results have "
        "while x64 is off. Run the transformation inside `with jax.enable_x64(True):`",
    )
    return jnp.where(is_kept, y.clip(low, high), low).astype(dtype)


@partial(jax.jit, static_argnums=0)
def narrowed_outside_programs(name: str, y: jax.Array) -> jax.Array:
    """With the flag off, for a result that no program has narrowed."""
    result: jax.Array = with_64_bits(partial(narrowed, name), y)
    return result
