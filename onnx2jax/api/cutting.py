"""The part of a file that the options of `load` ask for."""

from collections.abc import Sequence
from dataclasses import replace

import onnx

from onnx2jax.api.value_types import find_types, is_complete
from onnx2jax.ir import Options, ValueSpec
from onnx2jax.passes.prepare import unchecked_module
from onnx2jax.passes.prepare.bounds import apply_bounds
from onnx2jax.reading.loading import ModelFile
from onnx2jax.reading.selection import select, select_in_proto
from onnx2jax.reading.specs import value_spec
from onnx2jax.support.warning import warn


def cut(file: ModelFile, options: Options) -> ModelFile:
    if options.inputs or options.outputs is not None:
        file = select(file, options.outputs, _input_specs(file, options.inputs))
    return apply_bounds(file, options.bounds)


def cut_proto(proto: onnx.ModelProto, file: ModelFile, options: Options) -> None:
    """The same cut, made in place in the file's `light_proto`, with the types that ONNX wants."""
    if not options.inputs and options.outputs is None:
        return
    inputs, outputs = _input_specs(file, options.inputs), options.outputs or file.graph.outputs
    select_in_proto(proto, outputs, inputs)
    graph = proto.graph
    untyped = {x.name: x for x in graph.output if not is_complete(x.type)}
    # The file's own inputs declare more than inner tensors do, which helps to make up values.
    files = [select(file, outputs, inputs), *([file] if inputs else [])]
    for name, kind in find_types(list(untyped), proto, files).items():
        untyped[name].type.CopyFrom(kind)
    for index, value in reversed(list(enumerate(graph.value_info))):
        if value.name in outputs:  # a stale entry would contradict the output
            del graph.value_info[index]
    chosen = (x for x in graph.input if x.name in options.inputs)
    for role, values in (("inputs", chosen), ("outputs", graph.output)):
        if unknown := [x.name for x in values if not is_complete(x.type)]:
            warn(
                f"the rank of the {role} {unknown} is unknown, so onnx.checker will refuse the "
                "saved model. Declare the types and shapes of the model's inputs."
            )


def _input_specs(file: ModelFile, names: Sequence[str]) -> list[ValueSpec]:
    """A call is held to these, so only sizes that follow for certain are fixed."""
    specs = {spec.name: spec for spec in file.inputs}
    if inner := [name for name in names if name not in specs]:
        before = select(file, inner)
        module = unchecked_module(before, Options())  # what cannot run may be why it is cut off
        for name, found in zip(inner, map(module.type_of, inner), strict=True):
            if found.dtype is not None and found.shape is not None:
                specs[name] = ValueSpec(name, found.dtype, found.shape)
    if unknown := [name for name in inner if name not in specs]:
        for name, kind in find_types(unknown, file.contents.light_proto(), [before]).items():
            spec = value_spec(onnx.ValueInfoProto(name=name, type=kind))
            specs[name] = replace(spec, shape=spec.shape and (None,) * len(spec.shape))
    return [specs[name] for name in names]
