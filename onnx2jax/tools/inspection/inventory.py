"""What a model's file holds, whether or not it can be run, and what the passes make of it."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass

import onnx2jax.ops  # noqa: F401  (fills the registry)
from onnx2jax import dtypes
from onnx2jax.ir import Module, Node
from onnx2jax.lowering import INTERNAL
from onnx2jax.lowering.registry import bind
from onnx2jax.passes.fuse.layers import INPUTS
from onnx2jax.reading.loading import ModelFile


@dataclass(frozen=True)
class Unsupported:
    operator: str
    opset: int
    reason: str
    nodes: list[str]


@dataclass(frozen=True)
class Parameters:
    """The numeric constants, as they are stored: a uint8 that packs two weights counts once."""

    count: int
    bytes: int
    by_dtype: dict[str, int]


@dataclass(frozen=True)
class Inventory:
    producer: str
    ir_version: int
    opsets: dict[str, int]
    metadata: dict[str, str]
    #: Commonest first, with the nodes of subgraphs and of local functions.
    op_counts: dict[str, int]
    parameters: Parameters
    unsupported: list[Unsupported]


def take_inventory(file: ModelFile) -> Inventory:
    proto = file.contents.proto()
    return Inventory(
        producer=f"{proto.producer_name} {proto.producer_version}".strip(),
        ir_version=proto.ir_version,
        opsets={str(opset.domain or "ai.onnx"): opset.version for opset in proto.opset_import},
        metadata={str(entry.key): str(entry.value) for entry in proto.metadata_props},
        op_counts=dict(Counter(node.operator for node in file.graph.walk()).most_common()),
        parameters=_parameters(file),
        unsupported=_unsupported(file),
    )


def _parameters(file: ModelFile) -> Parameters:
    # A local function's constants appear once for each call.
    arrays = {id(x): x for x in file.constants.values() if x.dtype != dtypes.STRING}.values()
    counts: Counter[str] = Counter()
    for array in arrays:
        counts[array.dtype.name] += array.size
    size = sum(math.ceil(array.size * dtypes.bits(array.dtype) / 8) for array in arrays)
    return Parameters(counts.total(), size, dict(counts.most_common()))


def _unsupported(file: ModelFile) -> list[Unsupported]:
    groups: dict[tuple[str, int, str], list[str]] = defaultdict(list)
    for node in bind(file.graph).walk():
        if reason := node.complaint:
            groups[node.operator, node.opset, reason].append(node.label)
    return [Unsupported(*problem, nodes) for problem, nodes in groups.items()]


@dataclass(frozen=True)
class OptimizedNode:
    operator: str
    #: What a layer has taken in, such as "bias" and "Relu".
    carries: list[str]
    result: str
    type: str
    #: The file's nodes that it stands for.
    nodes: list[str]


@dataclass(frozen=True)
class Optimization:
    op_counts: dict[str, int]
    nodes: list[OptimizedNode]
    #: The `rewrite`, the `node` at which its pattern ends, and the `reason`.
    not_fused: list[dict[str, str]]


def describe_optimization(module: Module) -> Optimization:
    nodes = [
        OptimizedNode(
            node.operator,
            _carried(node),
            result := next(filter(None, node.outputs)),
            str(module.type_of(result)),
            [source.label for source in node.file_nodes],
        )
        for node in module.graph.walk()
    ]
    counts = dict(Counter(node.operator for node in nodes).most_common())
    return Optimization(counts, nodes, [declined._asdict() for declined in module.declined])


def _carried(node: Node) -> list[str]:
    if not node.is_op(f"{INTERNAL}.Dense", f"{INTERNAL}.Conv"):
        return []
    given = {role for role, name in zip(INPUTS, node.inputs, strict=False) if name}
    words = {"scale": "quantised weights", "bias": "bias"}
    names = {"Add": "residual", "ToGrid": "quantisation"}
    steps = (names.get(step.op_type, step.op_type) for step in node.attribute("steps"))
    return [*(word for role, word in words.items() if role in given), *steps]
