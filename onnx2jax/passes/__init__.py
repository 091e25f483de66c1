"""Rewrites that run once, at load. Each returns a new graph; some add to the constants."""

from typing import Any

from onnx2jax.graph.nodes import Graph
from onnx2jax.passes.batch_norm import fold_batch_norms
from onnx2jax.passes.hoisting import hoist_constants


def optimize(graph: Graph, constants: dict[str, Any]) -> Graph:
    """A faster graph with the same outputs. Its new constants are added to `constants`."""
    graph = hoist_constants(graph, constants)
    graph = fold_batch_norms(graph, constants)
    return hoist_constants(graph.pruned(), constants)
