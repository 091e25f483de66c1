"""Classical models whose tables a pass has built."""

from typing import Any

import jax

from onnx2jax.dtypes import NDArray
from onnx2jax.lowering import INTERNAL, Context, lowering
from onnx2jax.ops.ml.prepared import Prepared, applied


@lowering("Prepared", domain=INTERNAL)
def apply_with_tables(ctx: Context, x: jax.Array, *tables: jax.Array, structure: Any) -> Any:
    return applied(ctx, jax.tree.unflatten(structure, tables), x)


@lowering("PreparedOnHost", domain=INTERNAL, folds=True, host=True, static=("x",))
def apply_on_host(x: NDArray, *, function: Prepared) -> Any:
    return function(x)
