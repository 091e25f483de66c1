"""The other runtimes, each set up for its best float32 latency."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

#: From inputs by name to outputs in graph order.
Runner: TypeAlias = Callable[[Mapping[str, Any]], list[Any]]


def _onnxruntime(ort: Any, path: str, gpu: bool) -> Runner:
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.add_session_config_entry("session.x64quantprecision", "1")  # or int8 may saturate
    fastest_first = ort.get_available_providers() if gpu else ["CPUExecutionProvider"]
    session = ort.InferenceSession(path, options, [p for p in fastest_first if "Azure" not in p])
    return lambda feeds: list(session.run(None, feeds))


def _openvino(openvino: Any, path: str, gpu: bool) -> Runner:
    core = openvino.Core()
    device = "GPU" if gpu and "GPU" in core.available_devices else "CPU"
    hints = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    request = core.compile_model(path, device, hints).create_infer_request()
    return lambda feeds: list(request.infer(dict(feeds), share_inputs=True).to_tuple())


_OPENERS = {"onnxruntime": _onnxruntime, "openvino": _openvino}


def installed() -> list[str]:
    return [name for name in _OPENERS if importlib.util.find_spec(name)]


def import_peer(name: str) -> Any:
    """Both report home by default. This turns that off."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    return importlib.import_module(name)


def open_peer(name: str, path: str, *, gpu: bool) -> Runner:
    return _OPENERS[name](import_peer(name), path, gpu)
