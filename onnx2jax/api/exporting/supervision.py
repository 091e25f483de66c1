"""Running each node of an export: keeping its sizes simple, and learning what it needs of them."""

from collections.abc import Iterator, Sequence
from typing import Any

from onnx2jax.api.exporting import diagnosis, numbers, operands
from onnx2jax.api.exporting.indices import IndexRanges
from onnx2jax.api.exporting.refusals import Blame
from onnx2jax.errors import Onnx2JaxError
from onnx2jax.ir import Node
from onnx2jax.lowering import Context, NeedsHost, is_known
from onnx2jax.lowering.context import Run
from onnx2jax.sizes.symbolic.constraints import Constraints
from onnx2jax.sizes.symbolic.sizes import Attempt, NeedsFixedSize, Retrace, is_satisfiable
from onnx2jax.support import compat

# JAX's comparisons slow down with the number of bounds.
_MOST_BOUNDS = 24


class Supervisor:
    """It serves one trace. All the traces of an export share `lessons`, of which each takes one."""

    def __init__(self, attempt: Attempt, lessons: Iterator[int]) -> None:
        self.blame = Blame(attempt)
        self._attempt, self._lessons = attempt, lessons
        self._indices = IndexRanges()
        #: How many subgraphs that may never run enclose the current node.
        self._depth = 0

    def __call__(self, node: Node, inputs: list[Any], ctx: Context, run: Run) -> Sequence[Any]:
        with self.blame.watching(node, inputs):
            while True:
                if self._attempt.is_provisional:
                    inputs = operands.simplified(inputs)
                try:
                    outputs = self._outputs(node, inputs, ctx, run)
                    break
                except Retrace as retrace:
                    if self._depth or not self._goes_on(node, inputs, retrace.constraints):
                        raise
        self.blame.note_opaque(node, inputs, outputs, ctx.deciding)
        return outputs

    def _outputs(self, node: Node, inputs: list[Any], ctx: Context, run: Run) -> Sequence[Any]:
        is_open = bool(node.subgraphs) and not (node.is_op("If") and is_known(inputs[0]))
        self._depth += is_open
        try:
            has_sizes = operands.symbolic_sizes(inputs)
            outputs = self._diagnosed(node, inputs, ctx, run) if has_sizes else run(inputs)
        finally:
            self._depth -= is_open
        if not self._depth:
            self._indices.check(node, inputs)
        self._indices.follow(node, inputs)
        return [*map(operands.simplified, outputs)]

    def _diagnosed(self, node: Node, inputs: list[Any], ctx: Context, run: Run) -> Sequence[Any]:
        try:
            return numbers.outputs(node, inputs, ctx, run)
        except (NeedsHost, NeedsFixedSize, Onnx2JaxError):
            raise
        except Exception as error:
            if constraints := diagnosis.cure(self._attempt, node, inputs, run, error):
                raise Retrace(constraints) from None
            if isinstance(error, compat.InconclusiveDimensionOperation):
                raise NeedsFixedSize(str(error).splitlines()[0]) from error
            raise

    def _goes_on(self, node: Node, inputs: list[Any], wanted: Constraints) -> bool:
        """Learn a constraint within this trace if possible, so that one trace can find many."""
        known = self._attempt.constraints
        if next(self._lessons, None) is None or len(wanted.bounds) > _MOST_BOUNDS:
            raise self.blame.refusal(node, inputs, "it needs one constraint too many")
        if wanted.bounds != known.bounds and not is_satisfiable(wanted):
            raise self.blame.refusal(node, inputs, "no sizes suit both it and the nodes before it")
        if node.is_op("If") and not is_known(inputs[0]) and wanted.is_narrower_than(known):
            # The constraint would hold for calls that take the other branch too.
            reason = f"it takes only some sizes, and is in only one branch of {node}"
            raise self.blame.refusal(node, inputs, reason)
        if wanted.revision != known.revision or wanted == known:
            return False
        self._attempt.learn(wanted)
        return True
