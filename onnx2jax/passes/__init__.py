"""Passes, each a function from one module to another with the same outputs, and their order."""

from collections.abc import Callable

from onnx2jax.ir import Module
from onnx2jax.passes.fuse import batch_norm, epilogues, layers, quantized, siblings, single_position
from onnx2jax.passes.simplify import (
    activations,
    attention,
    fake_quantization,
    half_squares,
    hoisting,
    identities,
    norms,
    rotary,
    tables,
)
from onnx2jax.passes.tune import barriers, cache_capacity, discarding, precision

PIPELINE: list[Callable[[Module], Module]] = [
    tables.build_tables,
    identities.skip_identities,
    # Ahead of hoisting, which would turn quantised weights into floats.
    fake_quantization.fake_quantization.sharing(),
    quantized.dynamic_dense.sharing(),
    quantized.quantized_layer.sharing(),
    # Simplify.
    hoisting.fold_constants,
    *activations.REWRITES,
    *norms.REWRITES,
    rotary.rotary_embedding,
    attention.attention,
    half_squares.widen_squares,
    discarding.mark_discardable,  # for the nodes that become recipes of weights
    hoisting.hoist_constants,
    # Fuse.
    layers.layer,
    batch_norm.batch_norm,
    single_position.skip_unread_positions,
    epilogues.bias,
    siblings.merge_sibling_products,
    precision.multiply_in_bfloat16,
    epilogues.residual,
    epilogues.activation,
    # Tune.
    cache_capacity.separate_cache_capacities,
    discarding.mark_discardable,
    hoisting.hoist_constants,
    barriers.insert_barriers,
]


def optimize(module: Module) -> Module:
    for run_pass in PIPELINE:
        module = run_pass(module)
    return module
