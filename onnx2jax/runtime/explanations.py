"""Telling the user what to do about a node that needs values where there are only shapes."""

from onnx2jax.errors import DynamicShapeError
from onnx2jax.lowering import NeedsHost
from onnx2jax.passes.bounds import BOUNDABLE, takes_bound
from onnx2jax.runtime.dependencies import OPAQUE
from onnx2jax.runtime.planning import Planner


def dynamic_shape_error(need: NeedsHost, planner: Planner) -> DynamicShapeError:
    node = need.nodes[0]
    read = [need.value] if need.value else need.nodes[-1].reads
    sources = sorted(
        {source for name in read for source in planner.sources.get(name, ())} - {OPAQUE}
    )
    inputs = ", ".join(map(repr, sources)) or "the inputs that decide it"
    if takes_bound(node) and node is need.nodes[-1] and planner.is_main:
        bound = f"Or give the node an upper bound, with load(..., bounds={{{node.label!r}: size}})."
    else:
        bound = f"An upper bound suits only {', '.join(BOUNDABLE)}, outside subgraphs."
    return DynamicShapeError(
        f"{node} {need.reason}, so it needs actual values. Here they are only traced, as in "
        "jax.jit and Model.freeze, or given as a jax.ShapeDtypeStruct. Call the model directly, "
        f"prune the node with load(..., outputs=[...]), or pin {inputs} by passing a concrete "
        f"NumPy value. {bound}"
    )
