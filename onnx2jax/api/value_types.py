"""Types for the inner tensors that a user chose, since ONNX demands an element type and a rank."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import jax
import onnx
from onnx import helper

from onnx2jax import dtypes
from onnx2jax.errors import Onnx2JaxError
from onnx2jax.ir import Options
from onnx2jax.ir.examples import CANDIDATE_SIZES, ExampleSizes, example_feeds
from onnx2jax.passes.prepare import make_module
from onnx2jax.reading import protos
from onnx2jax.reading.loading import ModelFile
from onnx2jax.reading.selection import select
from onnx2jax.runtime.runner import Runner
from onnx2jax.runtime.shapes import infer_shapes


def find_types(
    names: Sequence[str], proto: onnx.ModelProto, files: Sequence[ModelFile]
) -> dict[str, onnx.TypeProto]:
    """From the cheapest source that knows them. Some may stay incomplete.

    `proto` holds its small tensors itself. Each of `files` can compute all the values.
    """
    found = {name: onnx.TypeProto() for name in names}
    pending = set(names)
    sources = _sources(proto, files, pending)
    while pending and (types := next(sources, None)) is not None:
        for name in pending & types.keys():
            if is_complete(types[name]) or not found[name].WhichOneof("value"):
                found[name] = types[name]
            if is_complete(types[name]):
                pending.remove(name)
    return found


def is_complete(kind: onnx.TypeProto) -> bool:
    if kind.HasField("tensor_type"):
        return bool(kind.tensor_type.elem_type) and kind.tensor_type.HasField("shape")
    return kind.WhichOneof("value") is not None


def inferred_by_onnx(proto: onnx.ModelProto) -> dict[str, onnx.TypeProto]:
    """The types of the main graph's values, without trust in those that it declares within."""
    bare = onnx.ModelProto()
    bare.CopyFrom(proto)
    bare.graph.ClearField("value_info")
    graph = protos.inferred(bare)
    values = (*graph.input, *graph.value_info, *graph.output)
    return {x.name: x.type for x in values if x.HasField("type")}


def _sources(
    proto: onnx.ModelProto, files: Sequence[ModelFile], pending: set[str]
) -> Iterator[dict[str, onnx.TypeProto]]:
    graph = proto.graph
    yield {x.name: helper.make_tensor_type_proto(x.data_type, x.dims) for x in graph.initializer}
    yield inferred_by_onnx(proto)
    for run in (False, True):  # only a run tells the rank of what follows a NonZero, say
        for file in files:
            for sizes in CANDIDATE_SIZES:
                yield _example_types(file, sorted(pending), sizes, run)
    yield {x.name: x.type for x in graph.value_info}  # it is often stale, so it is the last resort


def _example_types(
    file: ModelFile, names: list[str], sizes: ExampleSizes, run: bool
) -> dict[str, onnx.TypeProto]:
    """The types for made-up inputs. The sizes depend on those, and so are left open."""
    with suppress(Onnx2JaxError):
        module = make_module(select(file, names), Options())
        feeds = example_feeds(module, sizes)
        if run:
            runner = Runner(module)
            found: Any = runner.run(
                module.signature.checked(feeds), runner.weights, jax.random.key(0)
            )
        else:
            found = infer_shapes(module, feeds)
        return {name: _type_of(found[name]) for name in names if found.get(name) is not None}
    return {}


def _type_of(value: Any) -> onnx.TypeProto:
    if isinstance(value, list) and value and not isinstance(value[0], dict):
        element = helper.make_tensor_type_proto(dtypes.to_onnx(value[0].dtype), None)
        return helper.make_sequence_type_proto(element)
    if isinstance(value, list | dict):
        return onnx.TypeProto()
    return helper.make_tensor_type_proto(dtypes.to_onnx(value.dtype), [None] * len(value.shape))
