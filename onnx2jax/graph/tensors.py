"""Moving tensor data out of a `ModelProto` and into NumPy, mapping external files."""

import math
import mmap
from collections.abc import Iterable, Iterator

import numpy as np
import onnx
import onnx_ir
from onnx import numpy_helper

from onnx2jax import dtypes
from onnx2jax.dtypes import NDArray
from onnx2jax.errors import LoadError
from onnx2jax.graph.sources import Origin

DATA_FIELDS = (
    "raw_data",
    "float_data",
    "double_data",
    "int32_data",
    "int64_data",
    "uint64_data",
    "string_data",
    "external_data",
)


def detach(proto: onnx.ModelProto, origin: Origin) -> list[NDArray]:
    """Take every tensor's data out of `proto`, leaving its index in the list as its location."""
    reader = _Reader(origin)
    for graph in graphs(proto):
        _densify(graph, reader)
        _tensorize_float_constants(graph)
    arrays: list[NDArray] = []
    for tensor in tensors(proto):
        array = reader.read(tensor)
        array.flags.writeable = False
        for field in DATA_FIELDS:
            tensor.ClearField(field)
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=str(len(arrays)))
        arrays.append(array)
    return arrays


def graphs(proto: onnx.ModelProto) -> Iterator[onnx.GraphProto | onnx.FunctionProto]:
    """The main graph, the local functions, and all their subgraphs."""
    pending: list[onnx.GraphProto | onnx.FunctionProto] = [*proto.functions, proto.graph]
    while pending:
        graph = pending.pop()
        yield graph
        for attribute in _attributes(graph):
            pending.extend([attribute.g] if attribute.HasField("g") else attribute.graphs)


def tensors(proto: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    for graph in graphs(proto):
        if isinstance(graph, onnx.GraphProto):
            yield from graph.initializer
        for attribute in _attributes(graph):
            yield from [attribute.t] if attribute.HasField("t") else attribute.tensors


def _attributes(graph: onnx.GraphProto | onnx.FunctionProto) -> Iterable[onnx.AttributeProto]:
    defaults = graph.attribute_proto if isinstance(graph, onnx.FunctionProto) else ()
    return [*defaults, *(attribute for node in graph.node for attribute in node.attribute)]


def _densify(graph: onnx.GraphProto | onnx.FunctionProto, reader: "_Reader") -> None:
    """Replace sparse tensors, which XLA and onnx_ir both lack, with dense ones."""
    if isinstance(graph, onnx.GraphProto):
        graph.initializer.extend(map(reader.dense, graph.sparse_initializer))
        graph.ClearField("sparse_initializer")
    for attribute in _attributes(graph):
        if attribute.HasField("sparse_tensor"):
            name = attribute.name.removeprefix("sparse_")
            dense = reader.dense(attribute.sparse_tensor)
            attribute.CopyFrom(onnx.helper.make_attribute(name, dense))


def _tensorize_float_constants(graph: onnx.GraphProto | onnx.FunctionProto) -> None:
    """A list of floats may be a trainable weight, and only a tensor can be saved anew."""
    for attribute in (
        a for node in graph.node if node.op_type == "Constant" for a in node.attribute
    ):
        if attribute.name == "value_floats" and not attribute.ref_attr_name:
            tensor = numpy_helper.from_array(np.array(attribute.floats, np.float32))
            attribute.CopyFrom(onnx.helper.make_attribute("value", tensor))


class _Reader:
    def __init__(self, origin: Origin) -> None:
        self._origin = origin
        self._files: dict[str, mmap.mmap] = {}

    def read(self, tensor: onnx.TensorProto) -> NDArray:
        try:
            if any(size < 0 for size in tensor.dims):
                raise ValueError("a size is negative")
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                return self._external(tensor)
            return numpy_helper.to_array(tensor)
        except (ValueError, TypeError, KeyError) as error:
            raise LoadError(
                f"{self._origin.label}: the data of tensor {tensor.name!r} does not fit its type "
                f"and its shape {tuple(tensor.dims)}: {error}. Download or export the model again."
            ) from error

    def dense(self, sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
        values, indices = self.read(sparse.values), self.read(sparse.indices)
        dense = np.full(tuple(sparse.dims), "" if dtypes.is_string(values) else 0, values.dtype)
        if indices.ndim == 1:
            dense.flat[indices] = values
        else:
            dense[tuple(indices.T)] = values
        return numpy_helper.from_array(dense, sparse.values.name)

    def _external(self, tensor: onnx.TensorProto) -> NDArray:
        dtype, shape = dtypes.from_onnx(tensor.data_type), tuple(tensor.dims)
        bits = onnx_ir.DataType(tensor.data_type).bitwidth
        size = math.ceil(math.prod(shape) * bits / 8)
        if size == 0:
            return np.zeros(shape, dtype)
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location, offset = entries["location"], int(entries.get("offset", 0))
        if offset < 0 or int(entries.get("length", size)) < size:
            raise ValueError(f"it needs {size} bytes, but its external data is {entries}")
        file = self._map(location)
        if offset + size > len(file):
            raise LoadError(
                f"{self._origin.label}: the data file {location!r} has {len(file)} bytes, but "
                f"tensor {tensor.name!r} ends at {offset + size}. Download or copy it again."
            )
        if bits < 8:  # NumPy keeps one element per byte, so these must be unpacked
            packed = file[offset : offset + size]
            inline = onnx.TensorProto(data_type=tensor.data_type, dims=shape, raw_data=packed)
            return numpy_helper.to_array(inline)
        return np.frombuffer(file, dtype, math.prod(shape), offset).reshape(shape)

    def _map(self, location: str) -> mmap.mmap:
        if location not in self._files:
            path = self._origin.external_file(location)
            try:
                with path.open("rb") as file:
                    self._files[location] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            except (OSError, ValueError) as error:
                raise LoadError(
                    f"{self._origin.label}: cannot read its data file {location!r}: {error}. "
                    "Keep that file beside the model."
                ) from error
        return self._files[location]
