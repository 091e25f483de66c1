"""Greedy decoding with onnxruntime, as people write it: each step's present is the next's past."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import onnxruntime


class PlainLoop:
    def __init__(
        self, source: str | bytes, embeddings: np.ndarray | None = None, head_size: int = 0
    ) -> None:
        """`head_size` is for a file that does not tell it."""
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        self._session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
        if self._session.get_outputs()[0].type == "tensor(float16)":
            options.enable_mem_reuse = False  # it mistakes the shapes of the casts that it adds
            self._session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
        self._specs = {spec.name: spec for spec in self._session.get_inputs()}
        self._dtypes = {name: _dtype(spec.type) for name, spec in self._specs.items()}
        self._pasts = [name for name in self._specs if name.startswith("past")]
        self._embeddings, self._source = embeddings, source
        self._empty = self._empty_shapes(head_size)

    def __call__(self, prompts: Any, count: int, **inputs: np.ndarray) -> list[Any]:
        """One prompt, or several of one length, with `count` more tokens."""
        tokens = np.atleast_2d(prompts)
        steps = self.logits(tokens, **inputs)
        chosen = [next(steps)[:, -1].argmax(-1) for _ in range(count)]
        return np.column_stack([tokens, *chosen]).reshape(*np.shape(prompts)[:-1], -1).tolist()

    def logits(self, tokens: np.ndarray, **inputs: np.ndarray) -> Iterator[np.ndarray]:
        """Those of the prompts, and then those of each likeliest token."""
        batch, seen = len(tokens), 0
        cache = {x: np.zeros((batch, *self._empty[x]), self._dtypes[x]) for x in self._pasts}
        while True:
            total = seen + tokens.shape[1]
            feeds = {
                "input_ids": tokens,
                "attention_mask": np.ones((batch, total), np.int64),
                "use_cache_branch": np.array([seen > 0]),
                "num_logits_to_keep": np.array(1),
            }
            if spec := self._specs.get("position_ids"):
                shape = (*spec.shape[:-2], *tokens.shape)
                feeds["position_ids"] = np.broadcast_to(np.arange(seen, total), shape).copy()
            if self._embeddings is not None:
                feeds["inputs_embeds"] = self._embeddings[tokens]
            feeds |= cache | inputs
            changing = [name for name in self._pasts if not (seen and ".encoder." in name)]
            presents = ["present." + name.split(".", 1)[1] for name in changing]
            logits, *kept = self._session.run(
                ["logits", *presents], {x: feeds[x] for x in self._specs}
            )
            yield logits
            cache.update(zip(changing, kept, strict=True))
            tokens, seen = logits[:, -1:].argmax(-1), total

    def _empty_shapes(self, head_size: int) -> dict[str, list[int]]:
        """onnxruntime-genai leaves the size of a head open, and that of a sliding window."""
        shapes = {name: self._specs[name].shape[1:] for name in self._pasts}
        if all(isinstance(shape[-1], int) for shape in shapes.values()):
            return {x: [n if isinstance(n, int) else 0 for n in shapes[x]] for x in shapes}
        if isinstance(self._source, bytes):
            model = onnx.load_from_string(self._source)
        else:
            model = onnx.load(self._source, load_external_data=False)
        widths, size = {}, head_size
        for value in model.graph.value_info:
            if sizes := value.type.tensor_type.shape.dim:
                widths[value.name] = sizes[-1].dim_value
        groups = (node for node in model.graph.node if node.op_type.endswith("Attention"))
        for node in (node for node in groups if node.op_type != "LinearAttention"):
            given = {attribute.name: attribute.i for attribute in node.attribute}
            size = widths.get(node.output[0], 0) // given["num_heads"] or size
            for name in node.input[3:5] if given.get("sliding_window_cache") else ():
                shapes[name] = [given["kv_num_heads"], given["local_window_size"], size]
        for name, shape in shapes.items():
            shapes[name] = [n if isinstance(n, int) else 0 for n in shape[:-1]]
            shapes[name].append(shape[-1] if isinstance(shape[-1], int) else size)
        return shapes


def _dtype(declared: str) -> np.dtype:
    name = declared.removeprefix("tensor(").removesuffix(")")
    return np.dtype("float32" if name == "float" else name)
