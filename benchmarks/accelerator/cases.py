"""What is measured: the models at their sizes, their inputs, and the check against the CPU."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.accelerator.architectures import Architecture, Bert, Gpt2, ResNet
from onnx2jax.tools.comparison import peers

Feeds = dict[str, Any]

#: For each precision, the largest error that `Case.error` may give.
TOLERANCES = {"float32": 1e-4, "TF32": 1e-2, "bfloat16": 5e-2}


@dataclass(frozen=True)
class Case:
    title: str
    architecture: Architecture
    path: Path
    batch: int
    #: The sequences' length in each call of the warm-up. The last call is checked.
    lengths: tuple[int, ...] = (0,)
    #: Lengths that are each timed once, and not seen before. Without any, the last call repeats.
    unseen: tuple[int, ...] = ()
    #: How many tokens to generate.
    tokens: int = 0

    def feeds(self, length: int) -> Feeds:
        net, rng = self.architecture, np.random.default_rng(length)
        if isinstance(net, ResNet):
            shape = self.batch, 3, net.pixels, net.pixels
            return {"image": rng.standard_normal(shape, np.float32)}
        feeds = token_feeds(net, rng.integers(0, net.vocabulary, (self.batch, length)))
        if isinstance(net, Bert):
            feeds["attention_mask"][1::2, length // 2 :] = 0
        return feeds

    def error(self, result: np.ndarray) -> float:
        """The worst example's distance from onnxruntime's on the CPU, relative to its norm."""
        if self.tokens:
            return self._shortfall(result)
        want = self._expected().reshape(self.batch, -1)
        distances = np.linalg.norm(result.reshape(want.shape) - want, axis=1)
        return float(np.max(distances / np.linalg.norm(want, axis=1)))

    def _shortfall(self, generated: np.ndarray) -> float:
        """Rounding may break a tie either way, so each token need only be nearly the likeliest."""
        prompts = self.feeds(self.lengths[-1])["input_ids"]
        rows = np.column_stack([prompts, generated])[[0, -1]]
        logits = _on_cpu(self.path)(token_feeds(self.architecture, rows[:, :-1]))[0]
        logits = logits[:, -self.tokens :]
        chosen = np.take_along_axis(logits, generated[[0, -1], :, None], -1)[..., 0]
        return float(np.max(1 - chosen / logits.max(-1)))

    @cache  # noqa: B019
    def _expected(self) -> np.ndarray:
        return _on_cpu(self.path)(self.feeds(self.lengths[-1]))[0]


@cache
def _on_cpu(path: Path) -> peers.PeerModel:
    return peers.open_peer("onnxruntime", str(path), gpu=False)


def token_feeds(net: Any, ids: np.ndarray, seen: int = 0) -> Feeds:
    """For tokens that follow `seen` others. With none, a decoder also gets its empty cache."""
    batch, length = ids.shape
    feeds = {
        "input_ids": ids,
        "position_ids": np.tile(np.arange(seen, seen + length), (batch, 1)),
        "attention_mask": np.ones((batch, seen + length), np.int64),
    }
    if isinstance(net, Gpt2) and not seen:
        empty = np.zeros((batch, net.heads, 0, net.width // net.heads), np.float32)
        feeds |= {f"past_key_values.{slot}": empty for slot in net.slots}
    return feeds


def make_cases(folder: Path, *, small: bool) -> list[Case]:
    tiny = {"vocabulary": 100, "layers": 1, "width": 32, "heads": 2}
    resnet = ResNet((1,), 4, 16) if small else ResNet(), folder / "resnet50.onnx"
    bert = Bert(**tiny) if small else Bert(), folder / "bert.onnx"
    gpt2 = Gpt2(**tiny) if small else Gpt2(), folder / "gpt2.onnx"
    length, tokens = (16, 4) if small else (128, 32)
    lengths = np.random.default_rng(0).permutation(np.arange(length // 2, length) + 1).tolist()
    seen, unseen = tuple(lengths[::2]), tuple(lengths[1::2])
    return [
        *(Case(f"ResNet-50, batch {n}", *resnet, n) for n in (1, 64)),
        *(Case(f"BERT, batch {n}", *bert, n, (length,)) for n in (1, 64)),
        Case("BERT, changing lengths", *bert, 8, seen, unseen),
        *(Case(f"GPT-2, decoding, batch {n}", *gpt2, n, (tokens,), tokens=tokens) for n in (1, 64)),
    ]
