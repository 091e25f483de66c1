"""Types for the outputs that a user chose, since ONNX demands an element type and a rank."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import jax
import numpy as np
import onnx
from onnx import helper

from onnx2jax import dtypes
from onnx2jax.api.structure import Structure
from onnx2jax.errors import Onnx2JaxError
from onnx2jax.ir import Options, ValueSpec
from onnx2jax.reading import protos
from onnx2jax.reading.loading import ModelFile
from onnx2jax.runtime.shapes import infer_shapes
from onnx2jax.support.warning import warn

# The batch, other dynamic axes, and those of a `past` input. Sizes of 1 come last, because a
# Squeeze without axes would drop them.
_TRIAL_SIZES = (
    (2, 32, 32),
    (2, 224, 224),
    (2, 2, 0),
    (2, 2, 2),
    (1, 32, 0),
    (1, 224, 0),
    (1, 1, 0),
)


def declare_outputs(proto: onnx.ModelProto, file: ModelFile) -> None:
    """Complete the outputs' types in place, from the cheapest source that knows them."""
    pending = {x.name: x for x in proto.graph.output if not _is_complete(x.type)}
    sources = _sources(proto, file, pending)
    while pending and (types := next(sources, None)) is not None:
        for name in pending.keys() & types.keys():
            if _is_complete(types[name]) or not pending[name].HasField("type"):
                pending[name].type.CopyFrom(types[name])
            if _is_complete(types[name]):
                del pending[name]
    chosen = {x.name for x in proto.graph.output}
    for index, value in reversed(list(enumerate(proto.graph.value_info))):
        if value.name in chosen:  # a stale entry would contradict the output
            del proto.graph.value_info[index]
    if pending:
        warn(
            f"the rank of the outputs {list(pending)} is unknown, so onnx.checker will refuse the "
            "saved model. Declare the types and shapes of the model's inputs."
        )


def _is_complete(kind: onnx.TypeProto) -> bool:
    if kind.HasField("tensor_type"):
        return bool(kind.tensor_type.elem_type) and kind.tensor_type.HasField("shape")
    return kind.WhichOneof("value") is not None


def _sources(
    proto: onnx.ModelProto, file: ModelFile, pending: dict[str, Any]
) -> Iterator[dict[str, onnx.TypeProto]]:
    graph = proto.graph
    yield {x.name: helper.make_tensor_type_proto(x.data_type, x.dims) for x in graph.initializer}
    bare = onnx.ModelProto()
    bare.CopyFrom(proto)
    bare.graph.ClearField("value_info")  # it is often stale, so it is the last resort
    yield {x.name: x.type for x in protos.inferred(bare).output if x.HasField("type")}
    for run in (False, True):  # only a run tells the rank of what follows a NonZero, say
        for sizes in _TRIAL_SIZES:
            yield _tried(file, tuple(pending), sizes, run)
    yield {x.name: x.type for x in graph.value_info}


def _tried(
    file: ModelFile, names: tuple[str, ...], sizes: tuple[int, int, int], run: bool
) -> dict[str, onnx.TypeProto]:
    """The types for made-up inputs. The sizes depend on those, and so are left open."""
    with suppress(Onnx2JaxError):
        runner = Structure(file, Options(outputs=names)).runner
        signature = runner.module.signature
        feeds = {spec.name: _made_up(spec, sizes) for spec in signature.required}
        if run:
            found: Any = runner.call(feeds, runner.weights, jax.random.key(0))
        else:
            found = infer_shapes(runner.module, signature.checked(feeds))
        return {name: _type_of(found[name]) for name in names if found.get(name) is not None}
    return {}


def _made_up(spec: ValueSpec, sizes: tuple[int, int, int]) -> Any:
    if spec.kind == "map":
        return {}
    if spec.shape is None or spec.dtype is None:
        raise Onnx2JaxError(f"the input {spec.name!r} has no declared rank")
    batch, other = sizes[0], sizes[2] if spec.name.startswith("past") else sizes[1]
    shape = [
        size if isinstance(size, int) else other if axis else batch
        for axis, size in enumerate(spec.shape)
    ]
    array = np.full(shape, "a" if spec.dtype == dtypes.STRING else 1, spec.dtype)
    return array if spec.kind == "tensor" else [array, array]


def _type_of(value: Any) -> onnx.TypeProto:
    if isinstance(value, list) and value and not isinstance(value[0], dict):
        element = helper.make_tensor_type_proto(dtypes.to_onnx(value[0].dtype), None)
        return helper.make_sequence_type_proto(element)
    if isinstance(value, list | dict):
        return onnx.TypeProto()
    return helper.make_tensor_type_proto(dtypes.to_onnx(value.dtype), [None] * len(value.shape))
