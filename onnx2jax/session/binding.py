"""`IOBinding`: inputs and outputs that are set once, and used by many runs."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpy as np

from onnx2jax import dtypes
from onnx2jax.errors import InputError
from onnx2jax.ir.feeds import suggestion
from onnx2jax.session.providers import named_device
from onnx2jax.session.values import (
    OrtValue,
    at_address,
    check_fits,
    is_ort_value,
    placed,
    to_numpy,
    unwrapped,
    wrapped,
)


class IOBinding:
    """What `io_binding()` gives. Bound memory is read and written in each run, not before."""

    def __init__(self, session: Any) -> None:
        self._owner = session
        self._inputs: dict[str, Any] = {}
        #: For each output: the value to write it into, or else the device to leave it on.
        self._targets: dict[str, Any] = {}
        self._results: dict[str, Any] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self.bind_ortvalue_input(name, arr_on_cpu)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        self.bind_ortvalue_input(name, at_address(device_type, element_type, shape, buffer_ptr))

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        known = (*self._owner.get_inputs(), *self._owner.get_overridable_initializers())
        check_name("input", name, [arg.name for arg in known])
        self._inputs[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Without `buffer_ptr`, each run leaves a new value on that device."""
        if buffer_ptr is None:
            self._bind_output(name, named_device(device_type, device_id))
        elif element_type is None or shape is None:
            raise InputError(f"output {name!r} has a buffer_ptr, so give element_type and shape.")
        else:
            memory = at_address(device_type, element_type, shape, buffer_ptr)
            self._bind_output(name, wrapped(memory))

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        if not (is_ort_value(ortvalue) and ortvalue.is_tensor()):
            raise InputError(f"output {name!r} must be bound to an OrtValue that holds a tensor.")
        self._bind_output(name, ortvalue)

    def get_outputs(self) -> list[Any]:
        """The last run's values, in the order in which the outputs were bound."""
        return list(self._results.values())

    def copy_outputs_to_cpu(self) -> list[Any]:
        values = map(unwrapped, self.get_outputs())
        return [x.copy() if isinstance(x, np.ndarray) else to_numpy(x) for x in values]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._targets.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """There is nothing to wait for: inputs are read when a run starts."""

    def synchronize_outputs(self) -> None:
        """There is nothing to wait for: a run returns when its outputs are ready."""

    def _bind_output(self, name: str, target: Any) -> None:
        check_name("output", name, [arg.name for arg in self._owner.get_outputs()])
        self._targets[name] = target
        self._results[name] = target if is_ort_value(target) else wrapped(None)

    def _run(self, compute: Callable[[list[str], dict[str, Any]], list[Any]]) -> None:
        if not self._targets:
            raise InputError("no output is bound. Call bind_output for each one that you need.")
        outputs = jax.block_until_ready(compute([*self._targets], self._inputs))
        results = dict(zip(self._targets, outputs, strict=True))
        given = {name: x for name, x in self._targets.items() if is_ort_value(x)}
        for name, x in given.items():  # so that a misfit leaves every buffer as it was
            dtype = dtypes.from_onnx(x.element_type())
            check_fits(f"the buffer of output {name!r}", dtype, x.shape(), results[name])
        for name, result in results.items():
            if name in given:
                _write(given[name], result)
            else:
                self._results[name] = wrapped(placed(result, self._targets[name]))


def _write(value: Any, result: Any) -> None:
    if isinstance(value, OrtValue):
        value.update_inplace(result)
    elif value.device_name() == "cpu":
        np.copyto(unwrapped(value), result)
    else:
        value.update_inplace(np.asarray(result))


def check_name(kind: str, name: object, known: Collection[str]) -> None:
    if not isinstance(name, str) or name not in known:
        hint = suggestion(name, known)
        raise InputError(f"unknown {kind} {name!r}.{hint} The model has {known}.")
