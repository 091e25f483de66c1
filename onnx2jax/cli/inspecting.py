"""`onnx2jax inspect`."""

import argparse
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

import jax

from onnx2jax import dtypes
from onnx2jax.api.structure import Structure
from onnx2jax.api.summary import Summary, tree
from onnx2jax.cli import exits
from onnx2jax.cli.console import Progress, Report, paragraph
from onnx2jax.cli.inputs import ChosenSizes, completed_inputs
from onnx2jax.cli.loading import start_loading
from onnx2jax.ir import Limits, Options, ValueSpec
from onnx2jax.kernels.native.library import library
from onnx2jax.passes.prepare import unchecked_module
from onnx2jax.profiling.flops import Shapes, count_flops
from onnx2jax.reading.loading import ModelFile, read_model
from onnx2jax.reading.paths import find_paths
from onnx2jax.support.text import first_few, in_bytes, printable, shortened, table
from onnx2jax.tools.inspection.inventory import (
    Inventory,
    Optimization,
    describe_optimization,
    take_inventory,
)
from onnx2jax.tools.inspection.padding import Padding
from onnx2jax.tools.inspection.tracing import Jit, TraceReport, trace

_WIDTH = 100
_MARGIN = 12
_MOST_SUSPECTS = 5


def inspect(args: argparse.Namespace, progress: Progress) -> Report:
    start_loading(args, progress)
    options = Options(limits=Limits.chosen(dict(args.limit)))
    file = read_model(args.model, options.limits)
    feeds, dimensions = completed_inputs(file, args, jax.ShapeDtypeStruct)
    progress("tracing")
    inventory, traced = take_inventory(file), trace(file, feeds, options)
    runnable: bool | None = not inventory.unsupported
    if runnable and traced.failure:
        runnable = None if dimensions.assumed else False  # a guess that fails proves nothing
    data = {
        "runnable": runnable,
        "inputs": list(map(_as_json, file.required)),
        "outputs": list(map(_as_json, file.outputs)),
        **asdict(inventory),
        "dims": dimensions.sizes,
        "assumed_dims": dimensions.assumed,
        **asdict(traced),
        "native_kernels": not library().absence,
    }
    sections = []
    if args.tree:
        root = tree(file, unchecked_module(file, options), find_paths(file), traced.shapes)
        data["tree"] = root.to_dict()
        sections.append(str(Summary(root)))
    if args.shapes:
        sections.append(_nodes(file, traced.shapes))
    lacking = [name for name in file.graph.inputs if name not in feeds]
    sections += [
        _values("input", file.required, traced.shapes),
        _values("output", file.outputs, traced.shapes),
        _fields(_contents(inventory)),
        _fields(_findings(lacking, inventory, dimensions, traced)),
    ]
    if remark := library().remark:
        sections.append(printable(remark))
    if args.optimized and not inventory.unsupported:
        optimized = describe_optimization(Structure(file, options).runner.optimized)
        data["optimized"] = asdict(optimized)
        sections.append(_optimization(optimized))
    return Report(data, "\n\n".join(sections), exits.NEGATIVE if runnable is False else 0)


def _as_json(spec: ValueSpec) -> dict[str, Any]:
    return {**vars(spec), "dtype": None if spec.dtype is None else dtypes.name(spec.dtype)}


def _optimization(found: Optimization) -> str:
    rows = [
        (" + ".join([x.operator, *x.carries]), x.type, x.result, shortened(", ".join(x.nodes), 200))
        for x in found.nodes
    ]
    fields = [("optimised", _counts(found.op_counts))]
    fields += [
        ("not fused", "{rewrite} at node {node!r}: {reason}".format_map(x)) for x in found.not_fused
    ]
    listing = table(("operator", "type", "result", "from the nodes"), rows, numeric=0)
    return f"{listing}\n\n{_fields(fields)}"


def _counts(counts: dict[str, int]) -> str:
    return f"{sum(counts.values()):,}: " + ", ".join(f"{x}={n}" for x, n in counts.items())


def _shape(name: str, shapes: Shapes) -> str:
    return str(list(shapes[name])) if name in shapes else "unknown"


def _values(title: str, specs: Iterable[ValueSpec], shapes: Shapes) -> str:
    rows = [(x.name, str(x), _shape(x.name, shapes) if x.kind == "tensor" else "") for x in specs]
    return table((title, "declared", "resolved"), rows, numeric=0)


def _nodes(file: ModelFile, shapes: Shapes) -> str:
    rows = []
    for node in file.graph.walk():
        flops = count_flops(node, shapes) if any(x in shapes for x in node.outputs) else 0
        for name in filter(None, node.outputs):
            rows.append((f"{flops:,}" if flops else "", node.operator, _shape(name, shapes), name))
            flops = 0
    return table(("FLOPs", "operator", "shape", "result"), rows, numeric=1)


def _fields(fields: Iterable[tuple[str, str]]) -> str:
    return "\n".join(_field(*item) for item in fields)


def _field(name: str, text: str) -> str:
    lines = textwrap.wrap(
        paragraph(text), _WIDTH - _MARGIN, break_long_words=False, break_on_hyphens=False
    )
    return name.ljust(_MARGIN) + f"\n{'':{_MARGIN}}".join(lines)


def _contents(inventory: Inventory) -> Iterator[tuple[str, str]]:
    yield "producer", f"{inventory.producer or 'unknown'}, IR version {inventory.ir_version}"
    yield "opsets", ", ".join(f"{domain} {opset}" for domain, opset in inventory.opsets.items())
    for key, value in inventory.metadata.items():
        yield "metadata", printable(f"{key}: {shortened(value, 60)}")
    yield "nodes", _counts(inventory.op_counts)
    stored = inventory.parameters
    kinds = ", ".join(f"{count:,} {dtype}" for dtype, count in stored.by_dtype.items())
    size = f"{stored.count:,} in {in_bytes(stored.bytes)}"
    yield "parameters", f"{size}: {kinds}" if kinds else size


def _findings(
    lacking: list[str], inventory: Inventory, dimensions: ChosenSizes, trace: TraceReport
) -> Iterator[tuple[str, str]]:
    for name in lacking:
        yield "not traced", f"input {name!r} cannot be made up; give it with --input or --value"
    chosen = [f"{x}={size}" for x, size in dimensions.sizes.items() if x not in dimensions.assumed]
    if chosen:
        yield "dimensions", ", ".join(chosen)
    if dimensions.assumed:
        yield "assumed", f"{dimensions.assumptions()}; choose with --dim"
    if trace.flops or trace.flops_complete:
        bound = "" if trace.flops_complete else "at least "
        yield "FLOPs", f"{bound}{trace.flops:,} in matrix products and convolutions"
    else:
        yield "FLOPs", "unknown"
    for x in inventory.unsupported:
        nodes = first_few(x.nodes, 1)
        yield "unsupported", f"{x.operator} (opset {x.opset}) {x.reason}: node {nodes}"
    if inventory.unsupported:
        yield "runs", "no. Implement what is unsupported with onnx2jax.register_op."
    else:
        yield "unsupported", "none"
    if trace.failure:
        inputs = "the assumed sizes" if dimensions.assumed else "these inputs"
        yield "runs", f"not with {inputs}: {trace.failure}"
    yield "jit", _jit(trace.jit)
    if trace.padding:
        yield from (("padding", printable(line)) for line in _padding(trace.padding))


def _jit(jit: Jit) -> str:
    if jit.possible is None:
        return "unknown, since the model cannot be traced to its end"
    return "yes" if jit.possible else f"no: {jit.reason}"


def _padding(found: Padding) -> Iterator[str]:
    if found.traced == "none":
        yield "unknown, since the model cannot be traced to its end with these inputs"
        return
    if found.dims:
        where = "" if found.traced == "all" else ", in the first stage"
        yield f"yes for {', '.join(found.dims)}{where}"
    elif found.possible:
        yield "not needed, since no compiled stage takes more than one shape"
    yield from (f"no for {', '.join(x.dims)}: {x.reason}" for x in found.obstacles if x.dims)
    suspects = [x.reason for x in found.obstacles if not x.dims]
    for reason in suspects[:_MOST_SUSPECTS]:
        yield f"perhaps not in a later stage: {reason}"
    if len(suspects) > _MOST_SUSPECTS:
        yield f"and {len(suspects) - _MOST_SUSPECTS} more such nodes, which --json lists"
    if found.traced == "some" and not suspects:
        yield "likely in the later stages: they cannot be traced, but no node lacks a rule"
