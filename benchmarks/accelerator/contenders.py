"""The runtimes, behind one interface. Each imports its library only when it is made."""

import importlib.util
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from benchmarks.accelerator.cases import Case, Feeds, token_feeds

OURS = "onnx2jax"
_CUDA = "CUDAExecutionProvider"
# The others choose a token on the device too. A prompt's logits are 400 MB at a batch of 64.
_CHOOSER = """
<ir_version: 9, opset_import: ["": 11]>
choose (float[batch, length, vocabulary] logits) => (int64[batch, 1] token) <int64[1] end = {-1}> {
    last = Gather<axis=1>(logits, end)
    token = ArgMax<axis=2, keepdims=0>(last)
}"""


class Contender(Protocol):
    def placed(self, feeds: Feeds) -> Feeds:
        """The inputs on the device."""

    def run(self, feeds: Feeds) -> Any:
        """The one output, finished and on the device. The inputs may be on the host."""

    def generate(self, feeds: Feeds, count: int) -> Any:
        """The new tokens of greedy decoding."""

    def on_host(self, result: Any) -> np.ndarray: ...


class Ours:
    def __init__(self, case: Case, precision: str) -> None:
        import onnx2jax

        self.on_host, self._generate = np.asarray, onnx2jax.generate
        option = {"float32": "highest", "TF32": "fast", "bfloat16": "bfloat16"}[precision]
        self._model = onnx2jax.load(case.path, precision=option)

    def placed(self, feeds: Feeds) -> Feeds:
        import jax

        with jax.enable_x64(True):  # or int64 is narrowed, and each timed call widens it again
            return jax.device_put(feeds)

    def run(self, feeds: Feeds) -> Any:
        [output] = self._model(feeds).values()
        return output.block_until_ready()

    def generate(self, feeds: Feeds, count: int) -> np.ndarray:
        return np.asarray(self._generate(self._model, feeds["input_ids"], count))[:, -count:]


class Onnxruntime:
    def __init__(self, case: Case, precision: str) -> None:
        import onnx.parser
        import onnxruntime

        self._session = _session(case.path, precision == "TF32")
        self._chooser = _session(onnx.parser.parse_model(_CHOOSER).SerializeToString(), tf32=False)
        self._device = "cuda" if _CUDA in self._session.get_providers() else "cpu"
        self._value, self._net = onnxruntime.OrtValue.ortvalue_from_numpy, case.architecture
        self._outputs = [spec.name for spec in self._session.get_outputs()]

    def placed(self, feeds: Feeds) -> Feeds:
        return {
            name: self._value(x, self._device, 0) if isinstance(x, np.ndarray) else x
            for name, x in feeds.items()
        }

    def run(self, feeds: Feeds) -> Any:
        return self._call(self._session, feeds)[0]

    def generate(self, feeds: Feeds, count: int) -> np.ndarray:
        tokens, length = [], feeds["input_ids"].shape[1]
        pasts = [name.replace("present", "past_key_values") for name in self._outputs[1:]]
        for seen in range(length, length + count):
            logits, *cache = self._call(self._session, feeds)
            [token] = self._call(self._chooser, {"logits": logits})
            tokens.append(token.numpy())
            feeds = token_feeds(self._net, tokens[-1], seen) | dict(zip(pasts, cache, strict=True))
        return np.column_stack(tokens)

    def on_host(self, result: Any) -> np.ndarray:
        return result if isinstance(result, np.ndarray) else result.numpy()

    def _call(self, session: Any, feeds: Feeds) -> list[Any]:
        binding, feeds = session.io_binding(), self.placed(feeds)
        for name, x in feeds.items():
            binding.bind_ortvalue_input(name, x)
        for spec in session.get_outputs():
            binding.bind_output(spec.name, self._device)
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        return binding.get_outputs()


@cache
def _session(model: Path | bytes, tf32: bool) -> Any:
    import onnxruntime

    if _CUDA not in onnxruntime.get_available_providers():
        return onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    onnxruntime.preload_dlls()
    session = onnxruntime.InferenceSession(model, providers=[(_CUDA, {"use_tf32": int(tf32)})])
    if _CUDA not in session.get_providers():
        raise RuntimeError("its CUDA provider did not load")
    return session


def _pytorch(case: Case, precision: str, *, compiled: bool) -> Contender:
    from benchmarks.accelerator.pytorch import PyTorch

    return PyTorch(case, precision, compiled=compiled)


CONTENDERS: dict[str, Callable[[Case, str], Contender]] = {
    OURS: Ours,
    "PyTorch": partial(_pytorch, compiled=False),
    "torch.compile": partial(_pytorch, compiled=True),
    "onnxruntime": Onnxruntime,
}


def survey() -> tuple[str, str, list[str]]:
    """JAX's platform, a description of it, and the contenders that run on the same device."""
    import jax
    import onnxruntime

    device, names = jax.devices()[0], [OURS]
    versions = [f"jax {jax.__version__}", f"onnxruntime {onnxruntime.__version__}"]
    on_cpu, on_gpu = device.platform == "cpu", device.platform == "gpu"
    if importlib.util.find_spec("torch"):
        import torch

        versions.append(f"torch {torch.__version__}")
        if on_gpu if torch.cuda.is_available() else on_cpu:
            names += ["PyTorch", "torch.compile"]
    if on_gpu if _CUDA in onnxruntime.get_available_providers() else on_cpu:
        names.append("onnxruntime")
    return device.platform, f"{device.device_kind}; {', '.join(versions)}", names
