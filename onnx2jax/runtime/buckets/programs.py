"""Tracing a stage for a cell, and running the result on arrays of their true sizes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np

from onnx2jax.dtypes import NDArray
from onnx2jax.errors import OperatorError
from onnx2jax.ir import Graph, Module
from onnx2jax.ir.limits import LimitExceeded
from onnx2jax.lowering import Context
from onnx2jax.padding import GUARDS_PASSED, SIZES, PaddedInputs, Padder, Solution, TooLarge
from onnx2jax.runtime.buckets import waste
from onnx2jax.runtime.buckets.layout import Cell, Layout, Numbers
from onnx2jax.runtime.planning import Stage
from onnx2jax.runtime.program import Program
from onnx2jax.runtime.request import Request
from onnx2jax.runtime.tracing import Trace, trace_stage
from onnx2jax.support.alignment import aligned_zeros

_ROOM = 1 << 13  # words, which is enough for all but the tables of a large resize


@dataclass(frozen=True)
class Draft:
    """A padded program that has been traced, and not yet compiled."""

    request: Request
    trace: Trace

    def compiled(self) -> Program:
        return self.request.compiled(self.trace)


def drafted(request: Request, layout: Layout, cell: Cell, hints: Numbers, variant: int) -> Draft:
    """`hints` are the symbols' values in a call that the program must serve."""
    symbols = {place: symbol for symbol, places in enumerate(cell.symbols) for place in places}
    columns = iter([(symbols.get(place), limit) for place, limit in enumerate(cell.limits)])
    arrays = {name: _next(columns, x.ndim) for name, x in layout.arrays.items()}
    sized = {name: _next(columns, x.size) for name, x in layout.sized.items()}
    bucket = PaddedInputs(cell.capacities, _varying(arrays), _varying(sized))
    fixed = layout.others | {
        name: np.array(sized[name][1], x.dtype).reshape(x.shape) for name, x in layout.sized.items()
    }
    traced = {name: np.zeros(arrays[name][1], x.dtype) for name, x in layout.arrays.items()}
    graph = request.stage.graph
    graph = Graph(
        (*graph.inputs, SIZES, GUARDS_PASSED), graph.nodes, (*graph.outputs, GUARDS_PASSED)
    )
    stage, room = replace(request.stage, graph=graph, donatable=frozenset()), _ROOM
    while True:
        traced[SIZES] = np.zeros(room, np.int32)
        inputs = {name: request.placed(x) for name, x in traced.items()}
        padded = replace(request, stage=stage, fixed=fixed, traced=inputs)
        try:
            trace = padded.trace(partial(_trace, Padder(bucket, hints)), (bucket, variant))
        except TooLarge:
            if bucket.trimmed:
                raise
            bucket = replace(bucket, trimmed=True)
            continue
        formulas = trace.formulas
        assert formulas is not None
        if not bucket.trimmed and waste.is_wasteful(formulas, waste.SLIGHT, cell.capacities, hints):
            bucket = replace(bucket, trimmed=True)
        elif formulas.used > room:
            room = formulas.used
        else:
            return Draft(padded, trace)


def _trace(
    padder: Padder,
    module: Module,
    stage: Stage,
    known: Mapping[str, Any],
    traced: Mapping[str, Any],
    ctx: Context,
) -> Trace:
    try:
        trace = trace_stage(module, stage, known, traced, ctx, padder.interpret)
    except OperatorError as error:
        if isinstance(error.__cause__, LimitExceeded):
            raise TooLarge("exceeds a limit when it is padded") from error
        raise
    return replace(trace, formulas=padder.formulas)


def run(
    program: Program, request: Request, layout: Layout, cell: Cell, solution: Solution
) -> tuple[dict[str, Any], dict[str, Any]] | None:
    """The computed outputs and the known ones. None if the exact program must answer after all."""
    limits, inputs = iter(cell.limits), []
    for x in layout.arrays.values():
        room = tuple(next(limits) for _ in x.shape)
        inputs.append(x if room == x.shape else _extended(np.asarray(x), room))
    computed = {}
    if program.computed:
        weights = request.weights.arguments(program.weights, request.target.placement)
        outputs = program.run(weights, [*inputs, solution.words])
        outputs[0] = jax.block_until_ready(outputs[0])  # the caller may refill its arrays
        computed = dict(zip(program.computed, outputs, strict=True))
    known = {**program.known, **solution.values}
    if not np.asarray(
        known.pop(GUARDS_PASSED) if GUARDS_PASSED in known else computed.pop(GUARDS_PASSED)
    ):
        return None
    # NumPy pads and cuts, since JAX would compile that for each new size.
    for name, shape in solution.shapes.items():
        if shape != computed[name].shape:
            computed[name] = np.asarray(computed[name])[tuple(map(slice, shape))]
    return computed, known


def _extended(x: NDArray, room: tuple[int, ...]) -> NDArray:
    padded = aligned_zeros(room, x.dtype)
    padded[tuple(map(slice, x.shape))] = x
    return padded


def _next(columns: Iterator[tuple[int | None, int]], count: int) -> tuple[Any, Any]:
    taken = [next(columns) for _ in range(count)]
    return tuple(symbol for symbol, _ in taken), tuple(limit for _, limit in taken)


def _varying(inputs: Mapping[str, tuple[Any, Any]]) -> dict[str, tuple[int | None, ...]]:
    return {name: symbols for name, (symbols, _) in inputs.items() if {*symbols} - {None}}
