"""`onnx2jax generate`."""

import argparse
import json
import secrets
import sys
import time
from pathlib import Path
from typing import Any

from onnx2jax.cli import _arguments
from onnx2jax.errors import InputError

_EXAMPLES = """\
  onnx2jax generate model.onnx "The capital of France is" --tokenizer tokenizer.json
  onnx2jax generate model.onnx "Once upon" --temperature 0.8 --top-p 0.9 --stop "<|endoftext|>"
"""
_TOKENIZER = "tokenizer.json"


def add_parser(commands: _arguments.Commands) -> None:
    summary = "continue a text with a language model"
    parser = _arguments.add_command(commands, "generate", summary, _EXAMPLES)
    parser.add_argument("prompt", metavar="PROMPT", help="the text to continue")
    parser.add_argument(
        "--tokenizer",
        metavar="FILE",
        help=f"a {_TOKENIZER} file or its hf:// address (default: the one that comes with MODEL)",
    )
    parser.add_argument(
        "-n", "--max-new-tokens", type=int, default=32, metavar="N", help="(default: 32)"
    )
    parser.add_argument("--temperature", type=float, metavar="T", help="sample at this temperature")
    parser.add_argument("--top-k", type=int, metavar="K", help="sample from the K likeliest tokens")
    parser.add_argument(
        "--top-p", type=float, metavar="P", help="sample from the likeliest tokens that add up to P"
    )
    parser.add_argument("--seed", type=int, help="for sampling (default: a new one each time)")
    parser.add_argument(
        "--stop", action="append", default=[], metavar="TOKEN", help="a token that ends the text"
    )
    parser.set_defaults(command=run)


def run(args: argparse.Namespace) -> int:
    import jax

    from onnx2jax.generation import generate

    tokenizer = _tokenizer(args.tokenizer or _beside(args.model))
    prompt = tokenizer.encode(args.prompt).ids
    stops = [_token(tokenizer, text) for text in args.stop]
    sampling = {"temperature": args.temperature, "top_k": args.top_k, "top_p": args.top_p}
    if any(value is not None for value in sampling.values()):
        seed = secrets.randbits(32) if args.seed is None else args.seed
        sampling["rng_key"] = jax.random.key(seed % 2**32)
    model = _arguments.load_model(args)
    text = _Text(tokenizer, prompt)

    def show(tokens: Any) -> None:
        shown = text.add(int(tokens[0]))
        if not args.json:
            print(args.prompt * (len(text.tokens) == 1) + shown, end="", flush=True)

    started = time.perf_counter()
    generate(model, prompt, args.max_new_tokens, stop_tokens=stops, on_token=show, **sampling)
    seconds = time.perf_counter() - started
    if args.json:
        result = {"prompt_tokens": prompt, "tokens": text.tokens, "text": text.decoded()}
        print(json.dumps({**result, "seconds": seconds}))
    else:
        print(text.decoded()[text.shown :] if text.tokens else args.prompt)
        print(f"{len(text.tokens)} tokens in {seconds:.1f} s, with compiling", file=sys.stderr)
    return 0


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
    if model.startswith("hf://"):
        return "/".join([*model.split("/")[:4], _TOKENIZER])
    # Hub repositories keep their models in onnx/, and the tokenizer above it.
    for folder in Path(model).absolute().parents[:2]:
        if (folder / _TOKENIZER).is_file():
            return str(folder / _TOKENIZER)
    raise InputError(f"there is no {_TOKENIZER} beside {model!r}. Name one with --tokenizer.")


def _tokenizer(source: str) -> Any:
    from onnx2jax.graph import hub

    try:
        from tokenizers import Tokenizer
    except ImportError as error:
        raise InputError("this command needs tokenizers. Run `pip install tokenizers`.") from error
    path = hub.HubFile.parse(source).download() if source.startswith(hub.SCHEME) else source
    try:
        settings = json.loads(Path(path).read_bytes()) | {"padding": None, "truncation": None}
        tokenizer = Tokenizer.from_str(json.dumps(settings))
        # From version 1, only a compiled tokenizer encodes.
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    except Exception as error:  # the library raises nothing more specific
        raise InputError(f"cannot read {source!r} as a {_TOKENIZER} file: {error}") from error


def _token(tokenizer: Any, text: str) -> int:
    tokens = tokenizer.encode(text, add_special_tokens=False).ids
    if len(tokens) != 1:
        raise InputError(f"--stop takes one token, but {text!r} is {len(tokens)} tokens.")
    return int(tokens[0])
