"""Rewrites that run once, at load. Each returns a new graph; some add to the constants."""

from typing import Any

from onnx2jax.ir.nodes import Graph
from onnx2jax.ir.options import Options
from onnx2jax.passes.attention import fuse_attention
from onnx2jax.passes.barriers import insert_barriers
from onnx2jax.passes.batch_norm import fold_batch_norms
from onnx2jax.passes.cache_capacity import separate_cache_capacities
from onnx2jax.passes.discarding import mark_discardable
from onnx2jax.passes.dynamic_quantization import fuse_dynamic_products
from onnx2jax.passes.fake_quantization import fuse_quantize_pairs
from onnx2jax.passes.hoisting import hoist_constants
from onnx2jax.passes.precision import multiply_in_bfloat16
from onnx2jax.passes.siblings import merge_sibling_products
from onnx2jax.passes.single_position import skip_unread_positions
from onnx2jax.passes.tables import build_tables


def optimize(graph: Graph, constants: dict[str, Any], options: Options) -> Graph:
    """A faster graph with the same outputs. Its new constants are added to `constants`."""
    graph = build_tables(graph, constants)
    graph = fuse_dynamic_products(fuse_quantize_pairs(graph))
    graph = hoist_constants(mark_discardable(graph), constants, options)
    graph = fold_batch_norms(graph, constants)
    graph = skip_unread_positions(graph, constants)
    graph = merge_sibling_products(graph, constants)
    graph = separate_cache_capacities(graph)
    if options.precision == "bfloat16":
        graph = multiply_in_bfloat16(graph)
    graph = mark_discardable(fuse_attention(graph, constants).pruned())
    return insert_barriers(hoist_constants(graph, constants, options))
