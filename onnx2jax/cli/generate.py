"""`onnx2jax generate`."""

import argparse
import json
import re
import secrets
import time
from pathlib import Path
from typing import Any

import jax

from onnx2jax.cli import exits
from onnx2jax.cli.console import Progress, Report
from onnx2jax.cli.loading import load_model, require_hub_for
from onnx2jax.errors import InputError
from onnx2jax.generation import generate
from onnx2jax.reading.hub import HubFile, is_address, local_path
from onnx2jax.support.text import printable

_TOKENIZER = "tokenizer.json"


def run(args: argparse.Namespace, progress: Progress) -> Report:
    exits.require("tokenizers", "generate")
    model = load_model(args, progress)
    tokenizer = _tokenizer(args.tokenizer or _beside(args.model))
    prompt = _encoded(tokenizer, args.prompt)
    stops = [_token(tokenizer, text) for text in args.stop]
    sampling = {"temperature": args.temperature, "top_k": args.top_k, "top_p": args.top_p}
    if any(value is not None for value in sampling.values()):
        seed = secrets.randbits(32) if args.seed is None else args.seed
        sampling["rng_key"] = jax.random.key(seed % 2**32)
    text = _Text(tokenizer, prompt)

    def show(tokens: Any) -> None:
        shown = text.add(int(tokens[0]))
        if not args.json:
            progress.end()
            print(_harmless(args.prompt * (len(text.tokens) == 1) + shown), end="", flush=True)

    progress("compiling and generating")
    started = time.perf_counter()
    generate(model, prompt, args.max_new_tokens, stop_tokens=stops, on_token=show, **sampling)
    seconds = time.perf_counter() - started
    data = {"prompt_tokens": prompt, "tokens": text.tokens, "text": text.decoded()}
    rest = _harmless(text.decoded()[text.shown :] if text.tokens else args.prompt)
    timing = f"{len(text.tokens)} tokens in {seconds:.1f} s, with compiling"
    return Report({**data, "seconds": seconds}, rest, remark=timing)


def _harmless(text: str) -> str:
    """Control characters are spelt out, but not tabs and line breaks, or a script's joiners."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: printable(found[0]), text)


class _Text:
    """New tokens as text. A token alone may lose its leading space, or be part of a character."""

    def __init__(self, tokenizer: Any, prompt: list[int]) -> None:
        self._tokenizer, self._prompt = tokenizer, prompt
        self._start = len(tokenizer.decode(prompt))
        self.tokens: list[int] = []
        self.shown = 0

    def decoded(self) -> str:
        return str(self._tokenizer.decode(self._prompt + self.tokens)[self._start :])

    def add(self, token: int) -> str:
        """The characters that the token completes."""
        self.tokens.append(token)
        fresh = self.decoded().rstrip("\N{REPLACEMENT CHARACTER}")[self.shown :]
        self.shown += len(fresh)
        return fresh


def _beside(model: str) -> str:
    if is_address(model):
        return HubFile.parse(model).address_at_root(_TOKENIZER)
    # Hub repositories keep their models in onnx/, and the tokenizer above it.
    for folder in Path(model).absolute().parents[:2]:
        if (folder / _TOKENIZER).is_file():
            return str(folder / _TOKENIZER)
    raise InputError(f"there is no {_TOKENIZER} beside {model!r}. Name one with --tokenizer.")


def _tokenizer(source: str) -> Any:
    from tokenizers import Tokenizer

    require_hub_for(source)
    path = local_path(source)
    try:
        settings = json.loads(path.read_bytes()) | {"padding": None, "truncation": None}
        tokenizer = Tokenizer.from_str(json.dumps(settings))
        # From version 1, only a compiled tokenizer encodes.
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    except Exception as error:  # the library raises nothing more specific
        raise InputError(f"cannot read {source!r} as a {_TOKENIZER} file: {error}") from error


def _encoded(tokenizer: Any, text: str, **options: bool) -> list[int]:
    try:
        return list(tokenizer.encode(text, **options).ids)
    except Exception as error:  # a word outside its vocabulary, or bytes that are not UTF-8
        raise InputError(f"the tokenizer cannot encode {text!r}: {error}") from error


def _token(tokenizer: Any, text: str) -> int:
    tokens = _encoded(tokenizer, text, add_special_tokens=False)
    if len(tokens) != 1:
        raise InputError(f"--stop takes one token, but {text!r} is {len(tokens)} tokens.")
    return tokens[0]
