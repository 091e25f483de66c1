"""What a file declares of an input or an output."""

from dataclasses import replace

import onnx
from onnx import helper

from onnx2jax import dtypes
from onnx2jax.ir import ValueSpec
from onnx2jax.reading import protos

# Exporters write these for "any size". Two of them need not be equal.
_PLACEHOLDERS = {"", "?", "-1", "*", "None"}


def value_spec(value: onnx.ValueInfoProto) -> ValueSpec:
    return _spec(protos.text(value.name), value.type)


def value_info(spec: ValueSpec) -> onnx.ValueInfoProto:
    """The reverse, for anything but a map, whose keys a spec does not describe."""
    element = 0 if spec.dtype is None else dtypes.to_onnx(spec.dtype)
    kind = helper.make_tensor_type_proto(element, spec.shape)
    kind = helper.make_sequence_type_proto(kind) if spec.kind == "sequence" else kind
    kind = helper.make_optional_type_proto(kind) if spec.optional else kind
    return helper.make_value_info(spec.name, kind)


def _spec(name: str, proto: onnx.TypeProto) -> ValueSpec:
    match proto.WhichOneof("value"):
        case "optional_type":
            return replace(_spec(name, proto.optional_type.elem_type), optional=True)
        case "sequence_type":
            return replace(_spec(name, proto.sequence_type.elem_type), kind="sequence")
        case "map_type":
            return replace(_spec(name, proto.map_type.value_type), kind="map")
    tensor = proto.sparse_tensor_type if proto.HasField("sparse_tensor_type") else proto.tensor_type
    dtype = dtypes.from_onnx(tensor.elem_type) if tensor.elem_type else None
    shape = tuple(map(_size, tensor.shape.dim)) if tensor.HasField("shape") else None
    return ValueSpec(name, dtype, shape)


def _size(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    return None if dim.dim_param in _PLACEHOLDERS else protos.text(dim.dim_param)
