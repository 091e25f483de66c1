"""Finding the first node at which onnx2jax and onnxruntime part.

Exposing an inner value stops whatever fusion would have consumed it. onnxruntime runs without its
fusions throughout, so its values stay the same. Ours may not, so there are three searches.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from onnx2jax.errors import Onnx2JaxError
from onnx2jax.ir import Node
from onnx2jax.runtime.shapes import infer_shapes
from onnx2jax.tools.comparison.agreement import Tolerance, compare
from onnx2jax.tools.comparison.pair import Pair

#: "node": it differs on onnxruntime's own inputs. "accumulation": it does not, but differs on
#: ours, which are within the tolerance. "fusion": it differs only while inner values stay hidden.
Cause = Literal["node", "accumulation", "fusion"]

_NODES_AT_ONCE = 256  # an early fault is found without compiling the rest
_ALONE = " <alone>"


@dataclass(frozen=True)
class Divergence:
    node: str
    operator: str
    output: str
    cause: Cause
    difference: str


def first_divergence(
    pair: Pair, outputs: Sequence[str], tolerance: Tolerance, progress: Callable[[str], None]
) -> Divergence | None:
    """Among the nodes that `outputs` depend on. None if the mismatch does not come back."""
    progress("reading onnxruntime's inner values")
    nodes = _ancestors(pair, outputs)
    theirs = pair.theirs([*_visible(pair, nodes), *pair.random_values])
    search = _Search(pair, theirs, tolerance, progress)
    nodes = [node for node in nodes if search.results([node])]
    found = search.alone(nodes) or search.together(nodes) or search.hidden(nodes, outputs)
    if found is None:
        return None
    node, divergence = found
    if node.operator != "If" or divergence.cause != "node":
        return divergence
    condition = {**pair.structure.file.constants, **pair.feeds, **theirs}[node.inputs[0]]
    try:
        inner = pair.within_branch(node, bool(condition.item()))
        return first_divergence(inner, inner.graph.outputs, tolerance, progress) or divergence
    except (Onnx2JaxError, ValueError):  # a branch's names may clash with those around it
        return divergence


def _ancestors(pair: Pair, names: Iterable[str]) -> list[Node]:
    """The nodes that compute these values. What feeds a random node only is left out."""
    live, found = set(names).difference(pair.random_values), []
    for node in reversed(pair.graph.nodes):
        if not live.isdisjoint(node.outputs):
            live.update(name for name in node.reads if name not in pair.random_values)
            found.append(node)
    return found[::-1]


def _visible(pair: Pair, nodes: Iterable[Node]) -> list[str]:
    """The results that onnxruntime can hand over: it has no arrays for bfloat16 and the like."""
    findings = infer_shapes(pair.structure.module, pair.feeds)
    hidden = {name for name, found in findings.items() if found.dtype.isbuiltin == 2}
    return [name for node in nodes for name in node.outputs if name and name not in hidden]


@dataclass(frozen=True)
class _Search:
    pair: Pair
    theirs: Mapping[str, Any]
    tolerance: Tolerance
    progress: Callable[[str], None]

    def results(self, nodes: Iterable[Node]) -> list[str]:
        return [name for node in nodes for name in node.outputs if name in self.theirs]

    def alone(self, nodes: Sequence[Node]) -> tuple[Node, Divergence] | None:
        """Each node reads onnxruntime's values, so that no error carries over to the next."""
        renamed = [
            replace(node, outputs=tuple(x + _ALONE * (x in self.theirs) for x in node.outputs))
            for node in self.pair.graph.nodes
        ]
        for start in range(0, len(nodes), _NODES_AT_ONCE):
            self.progress(f"running each node alone, from {start + 1} of {len(nodes)}")
            batch = nodes[start : start + _NODES_AT_ONCE]
            ours = self.pair.ours([x + _ALONE for x in self.results(batch)], self.theirs, renamed)
            ours = {name.removesuffix(_ALONE): value for name, value in ours.items()}
            if found := self._first(batch, ours, "node"):
                return found
        return None

    def together(self, nodes: Sequence[Node]) -> tuple[Node, Divergence] | None:
        self.progress("running the nodes together, with their results exposed")
        return self._first(nodes, self._ours(nodes), "accumulation")

    def hidden(self, nodes: list[Node], outputs: Sequence[str]) -> tuple[Node, Divergence] | None:
        """Bisects by cutting the model short after one node, which keeps the fusions before it."""
        last = [node for node in nodes if not set(outputs).isdisjoint(node.outputs)][:1]
        found = self._first(last, self._ours(last), "fusion")
        suspects = nodes
        while found:
            before = set(_ancestors(self.pair, found[0].reads))
            if not (suspects := [node for node in suspects if node in before]):
                break
            self.progress(f"bisecting {len(suspects)} nodes")
            middle = suspects[len(suspects) // 2]
            if earlier := self._first([middle], self._ours([middle]), "fusion"):
                found = earlier
            else:
                cleared = set(_ancestors(self.pair, middle.outputs))
                suspects = [node for node in suspects if node not in cleared]
        return found

    def _ours(self, nodes: Sequence[Node]) -> dict[str, Any]:
        draws = {name: self.theirs[name] for name in self.pair.random_values}
        return self.pair.ours(self.results(nodes), draws) if nodes else {}

    def _first(
        self, nodes: Iterable[Node], ours: Mapping[str, Any], cause: Cause
    ) -> tuple[Node, Divergence] | None:
        for node in nodes:
            for name in self.results([node]):
                if difference := compare(ours[name], self.theirs[name], self.tolerance).difference:
                    return node, Divergence(node.label, node.operator, name, cause, difference)
        return None
