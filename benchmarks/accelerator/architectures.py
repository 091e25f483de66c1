"""ResNet-50, BERT and GPT-2, each written once.

`net` supplies the layers: a `writing.Writer` turns them into an ONNX file with random weights, and
a `pytorch.Layers` runs them with that file's weights.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Tensors = Mapping[str, Any]


@dataclass(frozen=True)
class ResNet:
    blocks: tuple[int, ...] = (3, 4, 6, 3)
    width: int = 64
    pixels: int = 224

    def inputs(self) -> Tensors:
        return {"image": ("float32", "batch", 3, self.pixels, self.pixels)}

    def __call__(self, net: Any, inputs: Tensors) -> Tensors:
        channels = self.width
        x = net.max_pool(net.relu(net.conv("stem", inputs["image"], 3, channels, 7, 2)))
        for stage, count in enumerate(self.blocks):
            inner = self.width << stage
            for block in range(count):
                name, stride = f"{stage}.{block}", 2 if stage and not block else 1
                y = net.relu(net.conv(f"{name}.in", x, channels, inner, 1, 1))
                y = net.relu(net.conv(f"{name}.middle", y, inner, inner, 3, stride))
                y = net.conv(f"{name}.out", y, inner, 4 * inner, 1, 1)
                if not block:
                    x = net.conv(f"{name}.shortcut", x, channels, 4 * inner, 1, stride)
                x, channels = net.relu(net.add(x, y)), 4 * inner
        return {"logits": net.dense("head", net.mean_pool(x), channels, 1000)}


@dataclass(frozen=True)
class Transformer:
    vocabulary: int
    layers: int = 12
    width: int = 768
    heads: int = 12
    positions: int = 512

    def embedded(self, net: Any, inputs: Tensors) -> Any:
        words = net.embed("words", inputs["input_ids"], self.vocabulary, self.width)
        places = net.embed("places", inputs["position_ids"], self.positions, self.width)
        return net.add(words, places)

    def attended(self, net: Any, name: str, x: Any, mask: Any, past: Any = None) -> tuple[Any, Any]:
        """The result, and the keys and values so far."""
        width = self.width
        q, k, v = (net.dense(f"{name}.{part}", x, width, width) for part in "qkv")
        y, present = net.attention(q, k, v, self.heads, width // self.heads, mask, past)
        return net.dense(f"{name}.mix", y, width, width), present

    def fed_forward(self, net: Any, name: str, x: Any) -> Any:
        inner = net.gelu(net.dense(f"{name}.up", x, self.width, 4 * self.width))
        return net.dense(f"{name}.down", inner, 4 * self.width, self.width)


@dataclass(frozen=True)
class Bert(Transformer):
    vocabulary: int = 30522

    def inputs(self) -> Tensors:
        names = ("input_ids", "position_ids", "attention_mask")
        return dict.fromkeys(names, ("int64", "batch", "length"))

    def __call__(self, net: Any, inputs: Tensors) -> Tensors:
        mask = net.padding_mask(inputs["attention_mask"])
        x = net.norm("norm", self.embedded(net, inputs), self.width)
        for name in map(str, range(self.layers)):
            y, _ = self.attended(net, name, x, mask)
            x = net.norm(f"{name}.first", net.add(x, y), self.width)
            x = net.norm(f"{name}.second", net.add(x, self.fed_forward(net, name, x)), self.width)
        return {"hidden": x}


@dataclass(frozen=True)
class Gpt2(Transformer):
    vocabulary: int = 50257

    @property
    def slots(self) -> list[str]:
        return [f"{layer}.{part}" for layer in range(self.layers) for part in ("key", "value")]

    def inputs(self) -> Tensors:
        new = dict.fromkeys(("input_ids", "position_ids"), ("int64", "batch", "new"))
        past = ("float32", "batch", self.heads, "past", self.width // self.heads)
        pasts = {f"past_key_values.{slot}": past for slot in self.slots}
        return new | {"attention_mask": ("int64", "batch", "total")} | pasts

    def __call__(self, net: Any, inputs: Tensors) -> Tensors:
        mask = net.causal_mask(inputs["attention_mask"], inputs["input_ids"])
        x, cache = self.embedded(net, inputs), {}
        for name in map(str, range(self.layers)):
            past = [inputs[f"past_key_values.{name}.{part}"] for part in ("key", "value")]
            normed = net.norm(f"{name}.first", x, self.width)
            y, (keys, values) = self.attended(net, name, normed, mask, past)
            cache.update({f"present.{name}.key": keys, f"present.{name}.value": values})
            x = net.add(x, y)
            x = net.add(x, self.fed_forward(net, name, net.norm(f"{name}.second", x, self.width)))
        logits = net.dense("head", net.norm("norm", x, self.width), self.width, self.vocabulary)
        return {"logits": logits, **cache}


Architecture = ResNet | Bert | Gpt2
