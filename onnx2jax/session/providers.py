"""From onnxruntime's execution providers to a JAX device."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax

from onnx2jax.errors import InputError
from onnx2jax.warning import warn

Providers: TypeAlias = Sequence[str | tuple[str, Mapping[Any, Any]]]
ProviderOptions: TypeAlias = Sequence[Mapping[Any, Any]]

CPU = "CPUExecutionProvider"
_BACKENDS = {
    CPU: "cpu",
    "CUDAExecutionProvider": "cuda",
    "ROCMExecutionProvider": "rocm",
    "TPUExecutionProvider": "tpu",
    "TensorrtExecutionProvider": "cuda",
    "NvTensorRTRTXExecutionProvider": "cuda",
    "MIGraphXExecutionProvider": "rocm",
}
# It leads `get_available_providers()` in onnxruntime's usual build, and runs no ONNX operator.
_INERT = "AzureExecutionProvider"


class Provider(NamedTuple):
    name: str
    options: dict[str, str]
    device: Any


def choose_provider(providers: Providers | None, options: ProviderOptions | None) -> Provider:
    """The first provider that JAX has a device for, or else the CPU."""
    requested = _pairs(providers, options)
    if not requested:
        return _default()
    skipped = []
    for name, settings in (*requested, (CPU, {})):
        if name in _BACKENDS and (device := find_device(_BACKENDS[name], _index(name, settings))):
            break
        if name != _INERT:
            skipped.append(name + (f" {settings['device_id']}" if "device_id" in settings else ""))
    else:
        raise InputError(f"JAX has no device for any of {skipped}. It has {jax.devices()}.")
    if skipped:
        warn(f"JAX has no device for {', '.join(skipped)}, so the session runs on {name}.")
    return Provider(name, {str(key): str(value) for key, value in settings.items()}, device)


def find_device(backend: str, index: int) -> Any:
    """This process's device of that number, or None."""
    try:
        return jax.local_devices(backend=backend)[index]
    except (RuntimeError, IndexError):
        return None


def _default() -> Provider:
    device = jax.config.jax_default_device
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    for name, backend in _BACKENDS.items():
        if find_device(backend, 0) and device in jax.local_devices(backend=backend):
            return Provider(name, {}, device)
    return Provider(f"{device.platform.upper()}ExecutionProvider", {}, device)


def _index(name: str, settings: Mapping[Any, Any]) -> int:
    given = settings.get("device_id", 0)
    if name == CPU:  # scripts often hand every provider the GPU's options
        return 0
    if not str(given).isdecimal():
        raise InputError(f"device_id must be 0 or more, but for {name} it is {given!r}.")
    return int(given)


def _pairs(providers: Any, options: Any) -> list[tuple[str, Mapping[Any, Any]]]:
    if providers is None:
        return []
    providers = [providers] if isinstance(providers, str) else providers
    if not isinstance(providers, Sequence):
        raise InputError(f"providers must be a list, but it is {providers!r}.")
    pairs: list[Any]
    if options is None:
        pairs = [(item, {}) if isinstance(item, str) else item for item in providers]
    elif isinstance(options, Sequence) and len(options) == len(providers):
        pairs = list(zip(providers, options, strict=True))
    else:
        raise InputError(
            f"provider_options must be a list with a dict for each of the {len(providers)} "
            f"providers, but it is {options!r}."
        )
    for pair in pairs:
        match pair:
            case (str(), Mapping()):
                continue
        raise InputError(
            f"{pair!r} is not a provider's name with a dict of options. Give names and "
            "(name, options) pairs, or give only names, with provider_options."
        )
    return pairs
