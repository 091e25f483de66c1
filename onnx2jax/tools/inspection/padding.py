"""Whether one program can serve many sizes of a model's dynamic dimensions."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from onnx2jax import passes
from onnx2jax.api.structure import Structure
from onnx2jax.ir import Node
from onnx2jax.ir.inference import with_inputs
from onnx2jax.runtime.buckets.checking import check_padding


@dataclass(frozen=True)
class Obstacle:
    node: str | None
    operator: str | None
    #: Those that it keeps from being padded. Empty in a stage that cannot be traced.
    dims: list[str]
    reason: str


@dataclass(frozen=True)
class Padding:
    #: Whether no dimension needs a program for each size. None if that is unknown.
    possible: bool | None = None
    #: Those that are padded in the stages that were traced.
    dims: list[str] = field(default_factory=list)
    obstacles: list[Obstacle] = field(default_factory=list)
    #: Of the stages: "all", "some" if others depend on values, or "none" if the trace failed.
    traced: str = "none"


def describe_padding(structure: Structure, feeds: Mapping[str, Any]) -> Padding:
    module = structure.runner.optimized
    if overridden := structure.module.defaults.intersection(feeds):
        module = passes.optimize(with_inputs(structure.module, overridden))
    if (found := check_padding(module, feeds)) is None:
        return Padding()
    is_refused = any(dims for _, dims in found.obstacles)
    possible = not is_refused if is_refused or found.complete else None
    named = [_in_the_file(*obstacle, dims) for obstacle, dims in found.obstacles]
    return Padding(possible, found.padded, named, "all" if found.complete else "some")


def _in_the_file(node: Node | None, reason: str, dims: list[str]) -> Obstacle:
    if node is None:
        return Obstacle(None, None, dims, reason)
    # A fused node has the name of the one that it is built around. The reason lists them all.
    source = next((x for x in node.file_nodes if x.op_type == node.op_type), node.file_nodes[0])
    return Obstacle(source.label, source.operator, dims, reason)
