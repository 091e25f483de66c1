"""If."""

from functools import partial

from onnx2jax.errors import OperatorError
from onnx2jax.ir import Graph
from onnx2jax.lowering import Context, NeedsHost, Tensor, Value, is_known, lowering
from onnx2jax.lowering.faults import unless_reached
from onnx2jax.ops.control import flow
from onnx2jax.ops.control.unreached import failure


@lowering("If", raw=("condition",))
def branch(
    ctx: Context,
    condition: Tensor,
    *,
    then_branch: Graph,
    else_branch: Graph,
    fails_late: bool = False,  # set by a pass
) -> tuple[Value, ...]:
    name = ctx.node.inputs[0]
    if ctx.eager or is_known(condition):
        return tuple(ctx.run(then_branch if ctx.known(condition, name).item() else else_branch))
    chosen = ctx.array(condition).reshape(())
    then, otherwise = (partial(_outputs, ctx, graph) for graph in (then_branch, else_branch))
    if fails_late:
        for reached, one, other in ((chosen, then, otherwise), (~chosen, otherwise, then)):
            if error := failure(ctx, one):
                return tuple(unless_reached(reached, error, other()))
    try:
        return tuple(flow.cond(ctx.faults, chosen, then, otherwise))
    except (TypeError, OperatorError) as error:
        # The branches differ in shape, or one of them is not meant for these inputs.
        raise NeedsHost(
            f"has branches that do not agree in shape, and chooses by the value of {name!r}", name
        ) from error


def _outputs(ctx: Context, graph: Graph) -> list[Value]:
    return [ctx.array(output) for output in ctx.run(graph)]
