"""Weights and adapters that were added to onnxruntime's options, which cannot be read back.

`patch_onnxruntime` calls the functions in `RECORDERS` after the methods of those names.
"""

import posixpath
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnx2jax.errors import InputError, Onnx2JaxError
from onnx2jax.ir.feeds import suggestion
from onnx2jax.ir.limits import Limits
from onnx2jax.reading import protos, sources, tensors
from onnx2jax.reading.external import Origin, find_beside
from onnx2jax.session.values import check_fits, unwrapped

_FOLDER = "session.model_external_initializers_file_folder_path"


@dataclass
class _Weights:
    values: dict[str, Any] = field(default_factory=dict)
    #: The names that the model must have. Other values may be meant for another model.
    required: set[str] = field(default_factory=set)
    files: dict[str, memoryview] = field(default_factory=dict)


_weights: WeakKeyDictionary[Any, _Weights] = WeakKeyDictionary()
_with_adapters: WeakSet[Any] = WeakSet()


def _add_initializer(options: Any, name: str, value: Any) -> None:
    _weights.setdefault(options, _Weights()).values[name] = value


def _add_external(options: Any, names: Sequence[str], values: Sequence[Any]) -> None:
    added = _weights.setdefault(options, _Weights())
    added.values.update(zip(names, values, strict=True))
    added.required.update(names)


def _add_files(options: Any, names: Sequence[str], buffers: Any, lengths: Sequence[int]) -> None:
    files = _weights.setdefault(options, _Weights()).files
    for name, buffer, length in zip(names, buffers, lengths, strict=True):
        files[posixpath.normpath(name)] = memoryview(buffer).cast("B")[:length]


RECORDERS: dict[tuple[str, str], Callable[..., None]] = {
    ("SessionOptions", "add_initializer"): _add_initializer,
    ("SessionOptions", "add_external_initializers"): _add_external,
    ("SessionOptions", "add_external_initializers_from_files_in_memory"): _add_files,
    ("RunOptions", "add_active_adapter"): lambda options, adapter: _with_adapters.add(options),
}


def config_entry(sess_options: Any, key: str) -> str:
    try:
        return str(sess_options.get_session_config_entry(key))
    except (AttributeError, RuntimeError):  # no options, or no such entry
        return ""


def refuse_adapters(run_options: Any) -> None:
    if isinstance(run_options, Hashable) and run_options in _with_adapters:
        raise Onnx2JaxError(
            "run_options has an active adapter, which onnx2jax cannot apply. Pass the adapter's "
            "parameters as inputs: AdapterFormat.read_adapter(path).get_parameters() has them."
        )


def with_added_weights(source: sources.Source, sess_options: Any, limits: Any) -> sources.Source:
    """The source itself, or a model in which the weights of `sess_options` replace its own."""
    is_recorded = isinstance(sess_options, Hashable) and sess_options in _weights
    if not ((folder := config_entry(sess_options, _FOLDER)) or is_recorded):
        return source
    added = _weights[sess_options] if is_recorded else _Weights()
    proto, origin, cut = sources.read(source)
    find = partial(find_beside, Path(folder, "model")) if folder else origin.find_beside
    origin = _Supplied(origin.label, find, added=added)
    arrays = tensors.detach(proto, origin, cut, Limits.chosen(limits or {}))
    for tensor in protos.tensors(proto):
        _fill(tensor, tensors.attached(tensor, arrays))
    names = _replace(proto, added.values)
    if unknown := added.required - names:
        raise InputError(
            f"add_external_initializers was given {min(unknown)!r}, but {origin.label} has no "
            f"such initializer.{suggestion(min(unknown), names)}"
        )
    return proto


@dataclass(frozen=True)
class _Supplied(Origin):
    """The files that added weights stand for need not exist."""

    added: _Weights = field(default_factory=_Weights)

    def view(self, location: str, offset: int, size: int, tensor: str) -> memoryview:
        if tensor in self.added.values:
            return np.zeros(size, np.uint8).data
        if (file := self.added.files.get(posixpath.normpath(location))) is not None:
            return file[offset : offset + size]
        return super().view(location, offset, size, tensor)


def _replace(proto: onnx.ModelProto, values: Mapping[str, Any]) -> set[str]:
    """Gives the names of all the model's weights. To onnxruntime, a Constant is one too."""
    names: set[str] = set()
    for graph, _ in protos.graphs(proto):
        if not isinstance(graph, onnx.GraphProto):
            continue
        held = {tensor.name: tensor for tensor in graph.initializer}
        for node in graph.node:
            if node.op_type == "Constant" and {*node.output} & values.keys():
                held[node.output[0]] = _as_tensor(node.attribute[0])
        for name in held.keys() & values.keys():
            array, own = unwrapped(values[name]), numpy_helper.to_array(held[name])
            check_fits(f"the initializer {name!r}", own.dtype, own.shape, array)
            _fill(held[name], np.asarray(array))
        names |= held.keys()
    return names


def _as_tensor(attribute: onnx.AttributeProto) -> onnx.TensorProto:
    if not attribute.HasField("t"):
        dtype = np.float32 if attribute.name == "value_float" else None
        array = np.array(helper.get_attribute_value(attribute), dtype)
        attribute.CopyFrom(helper.make_attribute("value", numpy_helper.from_array(array)))
    return attribute.t


def _fill(tensor: onnx.TensorProto, array: Any) -> None:
    tensor.CopyFrom(numpy_helper.from_array(array, protos.text(tensor.name)))
