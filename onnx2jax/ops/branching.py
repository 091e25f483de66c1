"""If."""

from typing import Any

from jax import lax

from onnx2jax.errors import OperatorError
from onnx2jax.graph.nodes import Graph
from onnx2jax.lowering import Context, NeedsHost, Tensor, is_known, lowering


@lowering("If", raw=("condition",))
def branch(
    ctx: Context, condition: Tensor, *, then_branch: Graph, else_branch: Graph
) -> tuple[Any, ...]:
    name = ctx.node.inputs[0]
    if ctx.eager or is_known(condition):
        return tuple(ctx.run(then_branch if ctx.known(condition, name).item() else else_branch))
    chosen = ctx.array(condition).reshape(())
    try:
        outputs = lax.cond(
            chosen, lambda: ctx.array(ctx.run(then_branch)), lambda: ctx.array(ctx.run(else_branch))
        )
    except (TypeError, OperatorError) as error:
        # The branches differ in shape, or one of them is not meant for these inputs.
        raise NeedsHost(
            f"has branches that do not agree in shape, and chooses by the value of {name!r}", name
        ) from error
    return tuple(outputs)
