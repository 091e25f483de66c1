"""What a model's file holds, whether or not it can be run."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass

import onnx2jax.ops  # noqa: F401  (fills the registry)
from onnx2jax import dtypes
from onnx2jax.lowering.registry import bind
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
