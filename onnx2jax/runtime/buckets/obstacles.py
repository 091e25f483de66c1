"""Which of a model's dimensions can be padded, found without compiling or running anything."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from onnx2jax.ir import RNG_KEY, Graph, Module, Node
from onnx2jax.lowering import NeedsHost
from onnx2jax.lowering.values import is_host_only
from onnx2jax.padding import Formulas, NoRule
from onnx2jax.padding.call import rules_for
from onnx2jax.runtime.buckets import ladders, programs
from onnx2jax.runtime.buckets.dimensions import names_of
from onnx2jax.runtime.buckets.layout import History, Layout
from onnx2jax.runtime.planning import Planner, Stage
from onnx2jax.runtime.request import Request
from onnx2jax.runtime.target import choose_target
from onnx2jax.runtime.tracing import StandIns, trace_stage

# In less room, a size that a stride has divided is always 1, and so needs no rule.
_LEAST_ROOM = 8


class Obstacle(NamedTuple):
    node: Node | None
    #: Those that it keeps from being padded. Empty in a stage that was not traced.
    dimensions: list[str]
    reason: str


@dataclass
class Survey:
    padded: list[str] = field(default_factory=list)
    obstacles: list[Obstacle] = field(default_factory=list)
    #: Whether shapes alone determine every compiled stage, so that all were traced.
    complete: bool = True


def survey(module: Module, feeds: Mapping[str, Any]) -> Survey | None:
    """For an optimised module and inputs like these. None if it cannot be traced with them."""
    planner = Planner(module.graph, module.constants)
    for example in _examples(module, planner, feeds):
        try:
            with jax.core.eval_context(), jax.enable_x64(True):
                return _under_the_final_plan(module, planner, example)
        except Exception:  # the model may not take these sizes
            continue
    return None


def _examples(
    module: Module, planner: Planner, feeds: Mapping[str, Any]
) -> Iterator[dict[str, Any]]:
    """The feeds, with no axis that is empty or broadcasts. But a model may insist on those."""
    deciding = frozenset[str]().union(*planner.pinnable)

    def example(name: str, x: Any, degenerate: tuple[int, ...]) -> Any:
        if not hasattr(x, "shape") or is_host_only(x):
            return x
        if name in deciding and isinstance(x, np.ndarray):
            return x
        spec = module.signature.specs[name]
        sizes = (2 if n in degenerate and names_of(spec, i) else n for i, n in enumerate(x.shape))
        if not _is_flag(resized := jax.ShapeDtypeStruct(tuple(sizes), x.dtype)):
            return resized
        return x if isinstance(x, np.ndarray) else np.ones(resized.shape, x.dtype)

    key = {RNG_KEY: jax.ShapeDtypeStruct((2, 2), np.uint32)} if module.is_random else {}
    tried = []
    for degenerate in ((0, 1), (1,), ()):
        chosen = {name: example(name, x, degenerate) for name, x in feeds.items()}
        if (shapes := jax.tree.map(np.shape, chosen)) not in tried:
            tried.append(shapes)
            yield chosen | key


def _is_flag(x: Any) -> bool:
    """A direct call specialises on the value of such an input, if it decides a shape."""
    return getattr(x, "size", 0) == 1 and x.dtype.kind in "biu"


def _under_the_final_plan(module: Module, planner: Planner, feeds: Mapping[str, Any]) -> Survey:
    while True:
        groups = (group for group in planner.pinnable if all(_is_flag(feeds[x]) for x in group))
        pinned, found = frozenset[str]().union(*groups), Survey()
        try:
            for stage in planner.plan(pinned):
                if request := _request(module, stage, feeds, pinned):
                    _trace(request, found)
                else:
                    _scan(module, stage.graph, found, on_host=stage.on_host)
            return found
        except NeedsHost as need:
            if (wiser := planner.revised(need)) is None:
                raise
            planner = wiser


def _request(
    module: Module, stage: Stage, feeds: Mapping[str, Any], pinned: frozenset[str]
) -> Request | None:
    """None unless the stage is compiled, and the feeds tell all that it is compiled for."""
    if stage.on_host or not feeds.keys() >= {*stage.graph.inputs}:
        return None
    inputs = {name: feeds[name] for name in stage.graph.inputs}
    fixed = {name: x for name, x in inputs.items() if name in pinned or name in stage.needed}
    if not all(isinstance(x, np.ndarray) for x in fixed.values()):
        return None
    traced = {name: x for name, x in inputs.items() if name not in fixed}
    return Request(module, stage, fixed, traced, choose_target((), traced=False), StandIns())


def _trace(request: Request, found: Survey) -> None:
    """As calls do, give up the dimensions that a node refuses, and try again with the rest."""
    if (layout := Layout.of(request)) is None:
        request.trace(trace_stage)  # it asks for the host, to keep strings and sequences there
        return
    specs = request.module.signature.specs
    names = [
        next(iter(names_of(specs[name], axis)), "") if axis is not None and name in specs else ""
        for name, axis in layout.places
    ]
    history = History().after(layout.numbers)
    places = {place for place, name in enumerate(names) if name}
    for attempt in itertools.count():
        cell = history.cell(places, names, lambda _, size: max(ladders.coarse(size), _LEAST_ROOM))
        dimensions = [names[first] for first, *_ in cell.symbols]
        hints = cell.values(layout.numbers)
        assert hints is not None
        if attempt and not cell.symbols:
            return
        try:
            formulas = programs.drafted(request, layout, cell, hints, 0).trace.formulas
        except NoRule as refusal:
            if not attempt:  # the node may turn out to be a host step, which needs no rule
                request.trace(trace_stage)
            every = range(len(cell.symbols))
            blamed = [symbol for symbol in every if symbol in refusal.symbols] or every
            refused = list(dict.fromkeys(dimensions[symbol] for symbol in blamed))
            if refused:
                found.obstacles.append(Obstacle(refusal.node, refused, str(refusal)))
            places.difference_update(*(cell.symbols[symbol] for symbol in blamed))
        else:
            assert formulas is not None
            free = (
                name for symbol, name in enumerate(dimensions) if not _is_held(formulas, symbol)
            )
            found.padded = list(dict.fromkeys([*found.padded, *free]))
            return


def _is_held(formulas: Formulas, symbol: int) -> bool:
    """Whether a guard allows it one value, as when it must equal a dimension that was given up."""
    guards = (step.operands for step in formulas.steps if step.result is None)
    return any(left == symbol and formulas.constants[right] is not None for left, right in guards)


def _scan(module: Module, graph: Graph, found: Survey, *, on_host: bool) -> None:
    """Note the nodes that have no rule at all, unless their inputs are known not to vary."""
    for node in graph.nodes:
        found.complete &= on_host
        if on_host or rules_for(node):
            for subgraph in node.subgraphs:
                _scan(module, subgraph, found, on_host=False)
        elif not all(_has_fixed_shape(module, name) for name in node.reads):
            found.obstacles.append(Obstacle(node, [], f"{node} has no rule for padding"))


def _has_fixed_shape(module: Module, name: str) -> bool:
    shape = module.type_of(name).shape
    return shape is not None and all(isinstance(size, int) for size in shape)
