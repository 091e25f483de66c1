"""Giving a file's constants other shapes."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any

import jax
import numpy as np
import onnx

from onnx2jax import dtypes
from onnx2jax.api import selecting
from onnx2jax.api.cutting import cut
from onnx2jax.api.misfits import Shapes, check_fit, reading
from onnx2jax.api.structure import Structure
from onnx2jax.api.trials import TRIAL_SIZES, made_up_feeds
from onnx2jax.dtypes import NDArray
from onnx2jax.errors import InputError, Onnx2JaxError, OperatorError
from onnx2jax.ir import Module
from onnx2jax.passes.prepare import make_module
from onnx2jax.reading import protos, tensors
from onnx2jax.reading.loading import Contents, ModelFile, parse_model
from onnx2jax.runtime.shapes import infer_shapes


def resize(structure: Structure, given: Mapping[str, Any]) -> Structure:
    """The new values go into the file's contents, so that saving and pickling need no help."""
    old, options = structure.whole, structure.module.options
    arrays = {name: _checked(name, value, structure) for name, value in given.items()}
    new = parse_model(_with_arrays(old, arrays), options.limits)
    module = make_module(cut(new, options), options)
    if module.params.keys() != structure.module.params.keys():  # the default goes by sizes too
        options = replace(options, params=tuple(structure.module.params))
    try:
        before, after = _tried(structure, new)
    except OperatorError as misfit:
        changes = (f"{x!r} from {old.constants[x].shape} to {arrays[x].shape}" for x in arrays)
        raise InputError(
            f"the shapes do not fit together after resizing {', '.join(changes)}: {misfit}. "
            "Resize all the tensors that share a size in one call."
        ) from misfit
    proto = new.contents.proto()
    for output in (x for x in proto.graph.output if x.name in module.graph.outputs):
        if arrays.keys() & replace(module.graph, outputs=(output.name,)).pruned().captures:
            _follow(output, before.get(output.name), after.get(output.name), module)
    contents = replace(new.contents, skeleton=proto.SerializeToString())
    return Structure(parse_model(contents, options.limits), options).patched(
        structure.runner.patches
    )


def _checked(name: str, value: Any, structure: Structure) -> NDArray:
    constants = structure.module.constants
    if name not in constants or name not in structure.whole.constants:
        hint = selecting.hint(name, constants, structure.paths)
        raise InputError(f"unknown param {name!r}.{hint} Model.select finds the names by path.")
    if isinstance(value, jax.core.Tracer):
        raise InputError(
            f"the new {name!r} is being traced. Resize outside jax.jit and jax.grad, and then use "
            "with_params or apply."
        )
    old = structure.whole.constants[name]
    is_array = isinstance(value, jax.Array | np.ndarray)
    is_alike = is_array and (
        dtypes.is_float(value.dtype) if dtypes.is_float(old.dtype) else value.dtype == old.dtype
    )
    if not is_alike or value.ndim != old.ndim:
        found = f"{value.dtype}{list(value.shape)}" if is_array else type(value).__name__
        raise InputError(
            f"the new {name!r} must be an array of the kind and the rank of the old one, "
            f"{old.dtype}{list(old.shape)}, but it is {found}."
        )
    array = np.array(value, old.dtype, order="C")
    array.flags.writeable = False
    return array


def _with_arrays(file: ModelFile, given: Mapping[str, NDArray]) -> Contents:
    stored = set(map(id, file.contents.arrays))
    if listed := [name for name in given if id(file.constants[name]) not in stored]:
        raise InputError(
            f"{listed[0]!r} cannot be resized, because the file holds it as a list of numbers and "
            "not as a tensor. Make it an initializer."
        )
    new = {id(file.constants[name]): array for name, array in given.items()}
    proto, arrays = file.contents.proto(), tuple(new.get(id(x), x) for x in file.contents.arrays)
    for tensor in protos.tensors(proto):
        tensor.dims[:] = tensors.attached(tensor, arrays).shape
    for graph, _ in protos.graphs(proto):
        _forget_sizes(graph.value_info)
    changed = set(given)
    for node in file.graph.nodes:
        if not changed.isdisjoint(node.reads):
            changed.update(node.outputs)
    for graph in _subgraphs(x for x in proto.graph.node if not changed.isdisjoint(x.output)):
        _forget_sizes([*graph.input, *graph.output])
    for value in (x for x in proto.graph.input if x.name in given):  # it has a default
        for dim, size in zip(
            value.type.tensor_type.shape.dim, given[value.name].shape, strict=False
        ):
            dim.dim_value = size
    return Contents(proto.SerializeToString(), arrays)


def _subgraphs(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.GraphProto]:
    for graph in (x.g for node in nodes for x in node.attribute if x.HasField("g")):
        yield graph
        yield from _subgraphs(graph.node)


def _forget_sizes(values: Iterable[onnx.ValueInfoProto]) -> None:
    for value in values:
        for kind in (value.type, value.type.sequence_type.elem_type):
            for dim in kind.tensor_type.shape.dim:
                dim.Clear()


def _tried(structure: Structure, resized: ModelFile) -> tuple[Shapes, Shapes]:
    """All shapes before and after, for inputs that suit both. Empty if none suit the old one."""
    misfits = []
    for (old, new), sizes in product(_modules(structure, resized), TRIAL_SIZES):
        try:
            before = _shapes(old, feeds := made_up_feeds(old, sizes))
        except Onnx2JaxError:
            continue
        try:
            after = _shapes(new, feeds)
        except OperatorError as error:  # other sizes may suit, as for a shorter table of positions
            failed = (node for node in new.graph.walk() if str(error).startswith(str(node)))
            misfits.append(str(error).rstrip(".") + "".join(reading(x, new) for x in failed))
            continue
        check_fit(new, before, after)
        return before, after
    if misfits:
        raise OperatorError(misfits[0])
    return {}, {}


def _modules(structure: Structure, resized: ModelFile) -> Iterator[tuple[Module, Module]]:
    options = structure.module.options
    yield structure.module, make_module(cut(resized, options), options)
    if options.inputs:  # they declare too little to make up values for, unlike the file's own
        options = replace(options, inputs=(), donate=())
        with suppress(Onnx2JaxError):
            old, new = (make_module(cut(x, options), options) for x in (structure.whole, resized))
            yield old, new


def _shapes(module: Module, feeds: Mapping[str, Any]) -> Shapes:
    return {name: found.shape for name, found in infer_shapes(module, feeds).items()}


def _follow(
    output: onnx.ValueInfoProto,
    before: tuple[int, ...] | None,
    after: tuple[int, ...] | None,
    module: Module,
) -> None:
    """Declare an output's new sizes. Those that cannot be found are left open."""
    dims, certain = output.type.tensor_type.shape.dim, module.type_of(output.name).shape
    if dims and after is not None and len(after) != len(dims):  # a Squeeze has met a size of 1
        del dims[:]
        dims.extend(onnx.TensorShapeProto.Dimension() for _ in after)
        return
    for axis, dim in enumerate(dims):
        is_fixed = dim.HasField("dim_value")
        may_differ = before[axis : axis + 1] != (after[axis],) if before and after else is_fixed
        if may_differ:
            dim.Clear()
            sizes = after if is_fixed and after else certain
            if sizes and len(sizes) == len(dims) and (size := sizes[axis]) is not None:
                dim.dim_value = size
