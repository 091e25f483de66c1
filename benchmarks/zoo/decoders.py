"""Tiny language models with random weights, as today's exporters write them."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.zoo.exports import torch_export
from benchmarks.zoo.feeds import cache_names
from benchmarks.zoo.sources import OPTIMUM, Export

VOCABULARY = 96
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.3,  # with the usual 0.02, the context hardly changes a token
    "tie_word_embeddings": False,  # or a model would repeat its last token
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_WINDOWS = {
    "head_dim": 16,
    "sliding_window": 8,
    "layer_types": ["sliding_attention", "full_attention"],
}
_LONG = {"type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
_FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {"sliding_window": 12},
    "qwen2": {},
    "qwen3": {"head_dim": 16},
    "gemma": {"head_dim": 16},
    "gemma2": _WINDOWS,
    "gemma3_text": _WINDOWS,
    "phi3": {"original_max_position_embeddings": 64, "rope_scaling": _LONG},
    "phi": {"num_key_value_heads": 4},
    "gpt_oss": _WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "lfm2_moe": {
        "layer_types": ["conv", "full_attention"],
        "moe_intermediate_size": 64,
        "num_dense_layers": 1,
        "num_experts": 4,
        "num_experts_per_tok": 2,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "qwen3_5_text": {
        "head_dim": 32,
        "layer_types": ["linear_attention", "full_attention"],
        "rope_parameters": {"rope_theta": 1e4, "mrope_section": [2, 1, 1], "rope_type": "default"},
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
}


def _random(family: str, **settings: Any) -> Any:
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **_SIZES | _FAMILIES[family] | settings)
    if family == "qwen3_5_text":  # its checkpoints have a vision tower too
        vision = {"depth": 1, "hidden_size": 32, "num_heads": 2, "out_hidden_size": 64}
        config = transformers.Qwen3_5Config(text_config=config.to_dict(), vision_config=vision)
        return transformers.AutoModelForImageTextToText.from_config(config).eval()
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


@contextmanager
def _checkpoint(family: str, out: Path) -> Iterator[tuple[str, str]]:
    """A folder with the source model, and one whose ONNX files then move to `out`'s."""
    import tokenizers
    import transformers

    with tempfile.TemporaryDirectory() as source, tempfile.TemporaryDirectory() as exported:
        _random(family).save_pretrained(source)
        words = tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, "w0")
        tokenizer = tokenizers.Tokenizer(words)
        transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(source)
        yield source, exported
        for file in Path(exported).glob("model.onnx*"):
            shutil.move(file, out.parent)


def by_genai(family: str, precision: str = "fp32", **options: Any) -> Export:
    def write(out: Path) -> None:
        from onnxruntime_genai.models import builder

        with _checkpoint(family, out) as (source, exported):
            given = [f"{key}={value}" for key, value in ({"hf_token": "false"} | options).items()]
            arguments = "", source, exported, precision, "cpu", source
            builder.create_model(*arguments, **builder.parse_extra_options(*arguments, given))

    return Export(write)


def by_optimum(family: str, **options: Any) -> Export:
    def write(out: Path) -> None:
        from optimum.exporters.onnx import main_export

        with _checkpoint(family, out) as (source, exported):
            main_export(
                source, exported, "text-generation-with-past", do_validation=False, **options
            )

    return Export(write, environment=OPTIMUM)


def by_dynamo(
    family: str, opset: int, *, positions: bool = True, keeps: bool = False, trims: bool = False
) -> Export:
    """`keeps` adds the input `num_logits_to_keep`, as exports for transformers.js have.

    With `trims` the graph cuts the cache down to its sliding window.
    """

    def write(out: Path) -> None:
        import torch
        from transformers import DynamicCache

        model = _random(family)
        if hasattr(
            model.config, "num_local_experts"
        ):  # the default, a grouped product, has no export
            model.set_experts_implementation("batched_mm")
        example = {"input_ids": np.full((2, 3), 5), "attention_mask": np.ones((2, 10), np.int64)}
        axes = {"input_ids": {0: "batch", 1: "new"}, "attention_mask": {0: "batch", 1: "total"}}
        if positions:
            example["position_ids"] = np.tile(np.arange(7, 10), (2, 1))
            axes["position_ids"] = axes["input_ids"]
        if keeps:
            example["num_logits_to_keep"], axes["num_logits_to_keep"] = np.array(2), {}
        for name in cache_names("past_key_values", 2):
            example[name] = np.zeros((2, 2, 7, 16), np.float32)
            axes[name] = {0: "batch", 2: "past"}

        def step(*inputs: Any) -> tuple[Any, ...]:
            given = dict(zip(example, inputs[:-4], strict=False))
            cache = DynamicCache(config=model.config if trims else None)
            cache.update(*inputs[-4:-2], 0)
            cache.update(*inputs[-2:], 1)
            kept = given.pop("num_logits_to_keep", None)
            hidden = model.model(**given, past_key_values=cache).last_hidden_state
            if kept is not None:
                hidden = hidden[:, torch.arange(-kept, 0)]
            presents = (x for layer in cache.layers for x in (layer.keys, layer.values))
            return model.lm_head(hidden), *presents

        outputs = ["logits", *cache_names("present", 2)]
        torch_export(out, model, example, axes, outputs, opset=opset, dynamo=True, call=step)

    return Export(write)


DECODERS: dict[str, Export] = {
    "llama.genai": by_genai("llama", "int4", accuracy_level=0, prune_lm_head="true"),
    "llama_fp16.genai": by_genai("llama", "fp16"),
    "llama_embeds.genai": by_genai("llama", exclude_embeds="true"),
    "qwen3.genai": by_genai("qwen3"),
    "gemma2.genai": by_genai("gemma2"),
    "phi3.genai": by_genai("phi3"),
    "gpt_oss.genai": by_genai("gpt_oss"),
    "lfm2_moe.genai": by_genai("lfm2_moe", "int4", accuracy_level=0, qmoe_block_size=32),
    "lfm2.genai": by_genai("lfm2"),
    "qwen3_5.genai": by_genai("qwen3_5_text", exclude_embeds="false"),
    "llama.optimum": by_optimum("llama"),
    "qwen2.optimum": by_optimum("qwen2"),
    "gemma.optimum": by_optimum("gemma"),
    "gemma2.optimum": by_optimum("gemma2"),
    "phi.optimum": by_optimum("phi"),
    "gpt_oss.optimum": by_optimum("gpt_oss"),
    "llama.dynamo": by_dynamo("llama", 23),
    "qwen3.dynamo": by_dynamo("qwen3", 18, keeps=True),
    "gemma3.dynamo": by_dynamo("gemma3_text", 18, positions=False),
    "mistral.dynamo": by_dynamo("mistral", 18, trims=True),
    "mixtral.dynamo": by_dynamo("mixtral", 18),
    "phi3.dynamo": by_dynamo("phi3", 18),
}
