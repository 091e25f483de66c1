"""`onnx2jax generate`."""

import argparse
import re
import secrets
import time
from typing import Any

import jax
import numpy as np

from onnx2jax import generation
from onnx2jax.cli import exits
from onnx2jax.cli.console import Progress, Report
from onnx2jax.cli.loading import load_model
from onnx2jax.cli.tokenizer_files import TokenizerFiles
from onnx2jax.support.text import printable


def generate(args: argparse.Namespace, progress: Progress) -> Report:
    exits.require("tokenizers", "generate")
    model, files = load_model(args, progress), TokenizerFiles(args.model, args.tokenizer)
    prompt = files.chat(args.prompt) if args.chat else files.prompt(args.prompt)
    stops = [files.token(text, "--stop") for text in args.stop]
    ends = files.end_tokens() if args.chat or args.stop_at_eos else []
    options = {"temperature": args.temperature, "top_k": args.top_k, "top_p": args.top_p}
    if any(value is not None for value in options.values()):
        seed = secrets.randbits(32) if args.seed is None else args.seed
        options["rng_key"] = jax.random.key(seed % 2**32)
    options |= {"repetition_penalty": args.repetition_penalty, "stop_tokens": [*stops, *ends]}
    text, echo = _TextStream(files.tokenizer, prompt, ends), "" if args.chat else args.prompt

    def show(tokens: Any) -> None:
        times.append(time.perf_counter())
        shown = text.add(int(tokens[0]))
        if not args.json:
            progress.end()
            print(_safe_to_print(echo * (len(text.tokens) == 1) + shown), end="", flush=True)

    progress("compiling and generating")
    times = [time.perf_counter()]
    generation.generate(model, prompt, args.max_new_tokens, on_token=show, **options)
    seconds = time.perf_counter() - times[0]
    # The first two steps compile.
    gaps = np.diff(times[2:] if len(times) > 3 else times)
    rate = 1 / float(np.median(gaps)) if gaps.size else 0.0
    data = {"prompt_tokens": prompt, "tokens": text.tokens, "text": text.decoded()}
    rest = _safe_to_print(text.decoded()[text.shown :] if text.tokens else echo)
    timing = f"{len(text.tokens)} tokens at {rate:.1f} tokens/s; {seconds:.1f} s with compiling"
    return Report({**data, "seconds": seconds, "tokens_per_second": rate}, rest, remark=timing)


def _safe_to_print(text: str) -> str:
    """Control characters are spelt out, but not tabs and line breaks, or a script's joiners."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: printable(found[0]), text)


class _TextStream:
    """New tokens as text. A token alone may lose its leading space, or be part of a character."""

    def __init__(self, tokenizer: Any, prompt: list[int], hidden: list[int]) -> None:
        self._tokenizer, self._prompt, self._hidden = tokenizer, prompt, hidden
        self._start = len(tokenizer.decode(prompt))
        self.tokens: list[int] = []
        self.shown = 0

    def decoded(self) -> str:
        tokens = [token for token in self.tokens if token not in self._hidden]
        return str(self._tokenizer.decode(self._prompt + tokens)[self._start :])

    def add(self, token: int) -> str:
        """The characters that the token completes."""
        self.tokens.append(token)
        fresh = self.decoded().rstrip("\N{REPLACEMENT CHARACTER}")[self.shown :]
        self.shown += len(fresh)
        return fresh
