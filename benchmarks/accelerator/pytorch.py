"""The same models in PyTorch, eager or compiled."""

from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from torch import Tensor
from torch.nn import functional

from benchmarks.accelerator.cases import Case, Feeds


class Layers:
    """As `writing.Writer`'s, whose sizes it ignores."""

    add, relu, gelu = map(staticmethod, (torch.add, functional.relu, functional.gelu))

    def __init__(self, weights: dict[str, Tensor]) -> None:
        self._weights = weights

    def conv(self, name: str, x: Tensor, inputs: int, outputs: int, size: int, stride: int) -> Any:
        return functional.conv2d(x, *self._pair(name), stride, size // 2)

    def dense(self, name: str, x: Tensor, inputs: int, outputs: int) -> Tensor:
        weight, bias = self._pair(name)
        return functional.linear(x, weight.T, bias)

    def embed(self, name: str, ids: Tensor, rows: int, width: int) -> Tensor:
        return functional.embedding(ids, self._weights[f"{name}.weight"])

    def norm(self, name: str, x: Tensor, width: int) -> Tensor:
        return functional.layer_norm(x, (width,), *self._pair(name))

    def max_pool(self, x: Tensor) -> Tensor:
        return functional.max_pool2d(x, 3, 2, 1)

    def mean_pool(self, x: Tensor) -> Tensor:
        return x.mean((2, 3))

    def padding_mask(self, mask: Tensor) -> Tensor:
        return mask.bool()[:, None, None]

    def causal_mask(self, mask: Tensor, ids: Tensor) -> None:
        """The prompts have no padding, and without a mask PyTorch takes its fastest kernel."""

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, heads: int, features: int, mask: Any, past: Any
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        q, k, v = (x.unflatten(2, (heads, features)).transpose(1, 2) for x in (q, k, v))
        if past:
            k, v = torch.cat([past[0], k], 2), torch.cat([past[1], v], 2)
        causal = bool(past and q.shape[2] > 1)
        y = functional.scaled_dot_product_attention(q, k, v, mask, is_causal=causal)
        return y.transpose(1, 2).flatten(2), (k, v)

    def _pair(self, name: str) -> tuple[Tensor, Tensor]:
        return self._weights[f"{name}.weight"], self._weights[f"{name}.bias"]


@cache
def _layers(path: Path, dtype: torch.dtype) -> Layers:
    """A CUDA graph copies its inputs in each call, unless they are parameters."""
    stored = onnx.load(path).graph.initializer
    weights = {x.name: _placed(numpy_helper.to_array(x).copy(), dtype) for x in stored}
    return Layers({name: torch.nn.Parameter(x, requires_grad=False) for name, x in weights.items()})


def _placed(array: Any, dtype: torch.dtype) -> Tensor:
    x = torch.as_tensor(array, device="cuda" if torch.cuda.is_available() else "cpu")
    x = x.to(dtype) if x.is_floating_point() else x
    return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x


class PyTorch:
    def __init__(self, case: Case, precision: str, *, compiled: bool) -> None:
        self._dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
        self._tf32 = precision == "TF32"
        self._eager = self._run = partial(case.architecture, _layers(case.path, self._dtype))
        if compiled:
            torch._dynamo.config.recompile_limit = 64  # noqa: SLF001
            changing = case.unseen or case.tokens
            options = {} if changing else {"dynamic": False, "mode": "reduce-overhead"}
            self._run = torch.compile(self._eager, fullgraph=True, **options)
        torch.backends.cudnn.benchmark = True

    def placed(self, feeds: Feeds) -> Feeds:
        return {name: _placed(x, self._dtype) for name, x in feeds.items()}

    def run(self, feeds: Feeds) -> Tensor:
        [output] = self._call(self._run, self.placed(feeds)).values()
        if output.is_cuda:
            torch.cuda.synchronize()
        return output

    def generate(self, feeds: Feeds, count: int) -> Tensor:
        """The prompt runs eagerly, which saves a compile."""
        feeds, tokens = self.placed(feeds), []
        for step in range(count):
            outputs = self._call(self._run if step else self._eager, feeds)
            tokens.append(outputs.pop("logits")[:, -1:].argmax(-1))
            feeds |= {name.replace("present", "past_key_values"): x for name, x in outputs.items()}
            feeds |= {"input_ids": tokens[-1], "position_ids": feeds["position_ids"][:, -1:] + 1}
        return torch.cat(tokens, 1).cpu()

    def on_host(self, result: Tensor) -> np.ndarray:
        return (result.float() if result.is_floating_point() else result).cpu().numpy()

    def _call(self, function: Any, feeds: Feeds) -> Feeds:
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = self._tf32
        with torch.no_grad():
            return function(feeds)
