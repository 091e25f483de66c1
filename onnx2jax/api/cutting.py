"""The part of a file that the options of `load` ask for, with types for its inputs and outputs."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import jax
import onnx
from onnx import helper

from onnx2jax import dtypes
from onnx2jax.errors import Onnx2JaxError, warn
from onnx2jax.ir import Options, ValueSpec
from onnx2jax.ir.examples import CANDIDATE_SIZES, ExampleSizes, example_feeds
from onnx2jax.passes.prepare import make_module, unchecked_module
from onnx2jax.passes.prepare.bounds import apply_bounds
from onnx2jax.reading import protos
from onnx2jax.reading.extracting import extract, extract_in_proto
from onnx2jax.reading.loading import ModelFile
from onnx2jax.reading.protos import value_spec
from onnx2jax.runtime.runner import Runner
from onnx2jax.runtime.shapes import infer_shapes


def cut(file: ModelFile, options: Options) -> ModelFile:
    if options.inputs or options.outputs is not None:
        file = extract(file, options.outputs, _input_specs(file, options.inputs))
    return apply_bounds(file, options.bounds)


def cut_proto(proto: onnx.ModelProto, file: ModelFile, options: Options) -> None:
    """The same cut, made in place in the file's `light_proto`, with the types that ONNX wants."""
    if not options.inputs and options.outputs is None:
        return
    inputs, outputs = _input_specs(file, options.inputs), options.outputs or file.graph.outputs
    extract_in_proto(proto, outputs, inputs)
    graph = proto.graph
    untyped = {x.name: x for x in graph.output if not _is_complete(x.type)}
    # The file's own inputs declare more than inner tensors do, which helps to make up values.
    files = [extract(file, outputs, inputs), *([file] if inputs else [])]
    for name, kind in _find_types(list(untyped), proto, files).items():
        untyped[name].type.CopyFrom(kind)
    for index, value in reversed(list(enumerate(graph.value_info))):
        if value.name in outputs:  # a stale entry would contradict the output
            del graph.value_info[index]
    chosen = (x for x in graph.input if x.name in options.inputs)
    for role, values in (("inputs", chosen), ("outputs", graph.output)):
        if unknown := [x.name for x in values if not _is_complete(x.type)]:
            warn(
                f"the rank of the {role} {unknown} is unknown, so onnx.checker will refuse the "
                "saved model. Declare the types and shapes of the model's inputs."
            )


def _input_specs(file: ModelFile, names: Sequence[str]) -> list[ValueSpec]:
    """A call is held to these, so only sizes that follow for certain are fixed."""
    specs = {spec.name: spec for spec in file.inputs}
    if inner := [name for name in names if name not in specs]:
        before = extract(file, inner)
        module = unchecked_module(before, Options())  # what cannot run may be why it is cut off
        for name, found in zip(inner, map(module.type_of, inner), strict=True):
            if found.dtype is not None and found.shape is not None:
                specs[name] = ValueSpec(name, found.dtype, found.shape)
    if unknown := [name for name in inner if name not in specs]:
        for name, kind in _find_types(unknown, file.contents.light_proto(), [before]).items():
            spec = value_spec(onnx.ValueInfoProto(name=name, type=kind))
            specs[name] = replace(spec, shape=spec.shape and (None,) * len(spec.shape))
    return [specs[name] for name in names]


def _find_types(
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
            if _is_complete(types[name]) or not found[name].WhichOneof("value"):
                found[name] = types[name]
            if _is_complete(types[name]):
                pending.remove(name)
    return found


def _is_complete(kind: onnx.TypeProto) -> bool:
    """ONNX demands an element type and a rank."""
    if kind.HasField("tensor_type"):
        return bool(kind.tensor_type.elem_type) and kind.tensor_type.HasField("shape")
    return kind.WhichOneof("value") is not None


def _sources(
    proto: onnx.ModelProto, files: Sequence[ModelFile], pending: set[str]
) -> Iterator[dict[str, onnx.TypeProto]]:
    graph = proto.graph
    yield {x.name: helper.make_tensor_type_proto(x.data_type, x.dims) for x in graph.initializer}
    yield protos.inferred_types(proto)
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
        module = make_module(extract(file, names), Options())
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
