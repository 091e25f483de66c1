"""`onnx2jax.InferenceSession`."""

import copy
import inspect
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any

import jax

from onnx2jax.api.loading import load
from onnx2jax.api.model import parts
from onnx2jax.errors import InputError, Onnx2JaxError
from onnx2jax.ir.feeds import suggestion
from onnx2jax.reading.sources import Source
from onnx2jax.session.metadata import Description, ModelMetadata, NodeArg, describe
from onnx2jax.session.providers import (
    CPU,
    Provider,
    ProviderOptions,
    Providers,
    Request,
    checked_request,
    choose_provider,
    is_decided,
)
from onnx2jax.session.results import to_numpy
from onnx2jax.support import forks
from onnx2jax.support.warning import warn

_LOAD_OPTIONS = frozenset(inspect.signature(load).parameters) - {"source"}
_ONNXRUNTIME_OPTIONS = {"disabled_optimizers", "enable_fallback", "read_config_from_model"}


class InferenceSession:
    """A stand-in for `onnxruntime.InferenceSession`. It compiles as `onnx2jax.load` does.

    Args:
        path_or_bytes: Anything that `onnx2jax.load` takes.
        sess_options: onnxruntime's `SessionOptions`. `enable_profiling` and the entry
            "session.disable_cpu_ep_fallback" apply. The rest are ignored, even weights given
            with `add_initializer` or `add_external_initializers`, which cannot be read back.
        providers: Names or `(name, options)` pairs. The first that JAX has a device for is used,
            and otherwise the CPU. The default is JAX's default device.
        provider_options: A dict for each name in `providers`. Only `device_id` has an effect.
        kwargs: Options of `onnx2jax.load`, such as `shapes` and `buckets`.
    """

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: Any = None,
        providers: Providers | None = None,
        provider_options: ProviderOptions | None = None,
        **kwargs: Any,
    ) -> None:
        if isinstance(sess_options, str | list | tuple | Mapping | type):
            raise InputError(
                f"sess_options must be a SessionOptions or None, but it is {sess_options!r}. "
                "Pass providers by keyword, and options as SessionOptions()."
            )
        self._sess_options = sess_options
        self._choice: Provider | Request
        self._place(providers, provider_options)
        _warn_of_ignored(sess_options, kwargs)
        self._loaded = load(path_or_bytes, **{k: kwargs[k] for k in kwargs.keys() & _LOAD_OPTIONS})
        self._names = [spec.name for spec in self._loaded.outputs]
        self._profiling = bool(getattr(sess_options, "enable_profiling", False))
        self._last_feeds: dict[str, Any] | None = None

    def run(
        self,
        output_names: Iterable[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        """The named outputs, or with None all of them, as NumPy arrays, lists and dicts."""
        names, feeds = self._selected(output_names), self._feeds(input_feed)
        if getattr(run_options, "terminate", False):
            raise Onnx2JaxError("the run did not start, because run_options.terminate is set.")
        forks.check()
        with jax.default_device(self._provider.device):
            outputs = self._loaded(feeds)
        if self._profiling:
            self._last_feeds = feeds
        return [to_numpy(outputs[name]) for name in names]

    def run_async(
        self,
        output_names: Iterable[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Run in a new thread, which calls `callback(results, user_data, error)`.

        `error` is a message, and is empty if the run succeeded.
        """
        names, feeds = self._selected(output_names), self._feeds(input_feed)

        def work() -> None:
            try:
                results, message = self.run(names, feeds, run_options), ""
            except Exception as error:  # the caller may be waiting for the callback
                results, message = [], str(error) or repr(error)
            callback(results, user_data, message)

        threading.Thread(target=work).start()

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that a run must give, each with `name`, `type` and `shape`."""
        return list(self._description.inputs)

    def get_outputs(self) -> list[NodeArg]:
        """The outputs, with what shape inference can add to their declared shapes."""
        return list(self._description.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a default in the file."""
        return list(self._description.overridable)

    def get_modelmeta(self) -> ModelMetadata:
        """The file's producer, descriptions, version and `custom_metadata_map`."""
        return copy.deepcopy(self._description.metadata)

    def get_providers(self) -> list[str]:
        """The provider in use, and then the CPU's."""
        return list(self.get_provider_options())

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """The options that each of `get_providers()` was given."""
        options = {self._provider.name: dict(self._provider.options)}
        options.setdefault(CPU, {})
        return options

    def set_providers(
        self, providers: Providers | None = None, provider_options: ProviderOptions | None = None
    ) -> None:
        """Choose the device again, as the constructor does."""
        self._place(providers, provider_options)

    def get_session_options(self) -> Any:
        """The `sess_options` that the session was given, which may be None."""
        return self._sess_options

    def disable_fallback(self) -> None:
        """Does nothing: a run that fails is never tried again on another device."""

    def enable_fallback(self) -> None:
        """Does nothing, like `disable_fallback`."""

    def end_profiling(self) -> str:
        """Profile the last run again, and give the name of its timeline's file.

        The name is empty if there was no run with `sess_options.enable_profiling` set.
        """
        feeds, self._last_feeds, self._profiling = self._last_feeds, None, False
        if feeds is None:
            return ""
        prefix = getattr(self._sess_options, "profile_file_prefix", "onnx2jax_profile")
        path = f"{prefix}_{time.strftime('%Y-%m-%d_%H-%M-%S')}.json"
        with jax.default_device(self._provider.device):
            self._loaded.profile(feeds).save_trace(path)
        return path

    @cached_property
    def _description(self) -> Description:
        return describe(parts(self._loaded)[0].file)

    @property
    def _provider(self) -> Provider:
        if not isinstance(self._choice, Provider):
            self._choice = self._chosen(self._choice)
        return self._choice

    def _place(self, providers: Providers | None, options: ProviderOptions | None) -> None:
        request = checked_request(providers, options)
        self._choice = self._chosen(request) if is_decided(request) else request

    def _chosen(self, request: Request) -> Provider:
        provider = choose_provider(request)
        if provider.name == CPU and _is_set(self._sess_options, "session.disable_cpu_ep_fallback"):
            raise InputError(
                "the session would run on the CPU, which session.disable_cpu_ep_fallback forbids. "
                f"JAX's devices are {jax.devices()}."
            )
        return provider

    def _selected(self, output_names: Iterable[str] | None) -> list[str]:
        if isinstance(output_names, str | Mapping) or not isinstance(output_names, Iterable | None):
            raise InputError(
                "output_names must be a list of names or None, but it is a "
                f"{type(output_names).__name__}. Call run(None, feeds) for all outputs."
            )
        names = [] if output_names is None else list(output_names)
        for name in names:
            if not isinstance(name, str) or name not in self._names:
                hint = suggestion(name, self._names)
                raise InputError(f"unknown output {name!r}.{hint} The model gives {self._names}.")
        return names or self._names

    def _feeds(self, input_feed: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(input_feed, Mapping):
            raise InputError(
                "input_feed must be a dict from input names to values, but it is a "
                f"{type(input_feed).__name__}. get_inputs() has the names."
            )
        # To onnxruntime, None is an input left out, so an initializer keeps its default.
        return {name: value for name, value in input_feed.items() if value is not None}


def _is_set(sess_options: Any, entry: str) -> bool:
    try:
        return bool(sess_options.get_session_config_entry(entry) == "1")
    except (AttributeError, RuntimeError):  # no options, or no such entry
        return False


def _warn_of_ignored(sess_options: Any, kwargs: Mapping[str, Any]) -> None:
    """These are the settings whose user would otherwise wait for an effect."""
    known = _LOAD_OPTIONS | _ONNXRUNTIME_OPTIONS
    for name in kwargs:
        if name not in known:
            warn(f"the argument {name!r} is ignored.{suggestion(name, {*known, 'providers'})}")
    if getattr(sess_options, "has_providers", bool)():
        warn("the providers added to sess_options are ignored. Name them in `providers`.")
    if getattr(sess_options, "optimized_model_filepath", ""):
        warn(
            "optimized_model_filepath is not written. To keep compiled programs, call "
            "onnx2jax.enable_persistent_cache."
        )
