"""The layout of what `inspect` finds."""

import textwrap
from collections.abc import Container, Iterator
from typing import Any

from onnx2jax.cli.arrays import dtype_name
from onnx2jax.cli.console import paragraph
from onnx2jax.cli.inputs import ChosenSizes
from onnx2jax.ir import ValueSpec
from onnx2jax.profiling.flops import Shapes, count_flops
from onnx2jax.reading.loading import ModelFile
from onnx2jax.support.text import first_few, in_bytes, printable, shortened, table
from onnx2jax.tools.inspection.inventory import Inventory
from onnx2jax.tools.inspection.optimization import Optimization
from onnx2jax.tools.inspection.padding import Padding
from onnx2jax.tools.inspection.tracing import Jit, TraceReport

_WIDTH = 100
_MARGIN = 12
_MOST_SUSPECTS = 5


def signature(file: ModelFile) -> dict[str, list[dict[str, Any]]]:
    def described(spec: ValueSpec) -> dict[str, Any]:
        dtype = None if spec.dtype is None else dtype_name(spec.dtype)
        return {**vars(spec), "dtype": dtype}

    return {
        "inputs": list(map(described, _required(file))),
        "outputs": list(map(described, file.outputs)),
    }


def describe(
    file: ModelFile,
    fed: Container[str],
    inventory: Inventory,
    dimensions: ChosenSizes,
    trace: TraceReport,
    *,
    with_nodes: bool,
) -> str:
    lacking = [name for name in file.graph.inputs if name not in fed]
    sections = [_nodes(file, trace.shapes)] if with_nodes else []
    sections += [
        _values("input", _required(file), trace.shapes),
        _values("output", list(file.outputs), trace.shapes),
        "\n".join(_field(*item) for item in _contents(inventory)),
        "\n".join(_field(*item) for item in _findings(lacking, inventory, dimensions, trace)),
    ]
    return "\n\n".join(sections)


def optimization(found: Optimization) -> str:
    rows = [
        (" + ".join([x.operator, *x.carries]), x.type, x.result, shortened(", ".join(x.nodes), 200))
        for x in found.nodes
    ]
    fields = [("optimised", _counts(found.op_counts))]
    fields += [
        ("not fused", "{rewrite} at node {node!r}: {reason}".format_map(x)) for x in found.not_fused
    ]
    listing = table(("operator", "type", "result", "from the nodes"), rows, numeric=0)
    return "\n".join([listing, "", *(_field(*item) for item in fields)])


def _counts(counts: dict[str, int]) -> str:
    return f"{sum(counts.values()):,}: " + ", ".join(f"{x}={n}" for x, n in counts.items())


def _required(file: ModelFile) -> list[ValueSpec]:
    return [spec for spec in file.inputs if spec.name in file.graph.inputs]


def _shape(name: str, shapes: Shapes) -> str:
    return str(list(shapes[name])) if name in shapes else "unknown"


def _values(title: str, specs: list[ValueSpec], shapes: Shapes) -> str:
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
