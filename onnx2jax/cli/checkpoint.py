"""The files that come with a language model: its tokenizer, chat template and end tokens."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from onnx2jax.cli import exits
from onnx2jax.cli.loading import require_hub_for
from onnx2jax.errors import InputError, LoadError
from onnx2jax.reading.hub import HubFile, is_address, local_path

Parsed = TypeVar("Parsed")

_TOKENIZER, _SETTINGS, _TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
_CONFIGS = "generation_config.json", "genai_config.json", "config.json"


@dataclass(frozen=True)
class Checkpoint:
    model: str
    #: The file that --tokenizer names. What lies beside it comes first.
    tokenizer_file: str | None

    @cached_property
    def tokenizer(self) -> Any:
        return self._tokenizer(self._description)

    def encoded(self, text: str, *, tokenizer: Any = None, **options: bool) -> list[int]:
        try:
            return list((tokenizer or self.tokenizer).encode(text, **options).ids)
        except InputError:
            raise
        except Exception as error:  # a word outside its vocabulary, or bytes that are not UTF-8
            raise InputError(f"the tokenizer cannot encode {text!r}: {error}") from error

    def token(self, text: str, role: str) -> int:
        tokens = self.encoded(text, add_special_tokens=False)
        if len(tokens) != 1:
            raise InputError(f"{role} takes one token, but {text!r} is {len(tokens)} tokens.")
        return tokens[0]

    def end_tokens(self) -> list[int]:
        tokens: list[Any] = []
        for name in _CONFIGS:
            config = self._json(name)
            section = config.get("model") if isinstance(config.get("model"), dict) else config
            ends = (section or {}).get("eos_token_id")
            tokens += ends if isinstance(ends, list) else [] if ends is None else [ends]
            if not all(type(token) is int for token in tokens):
                raise InputError(f"eos_token_id in {name} must be token ids, but it is {ends!r}.")
        if text := self._special_tokens.get("eos_token"):
            tokens.append(self.token(text, f"eos_token in {_SETTINGS}"))
        if not tokens:
            raise InputError(
                f"none of {', '.join(_CONFIGS)} and {_SETTINGS} beside the model names its "
                "end-of-text token. Copy them from its repository, or name a token with --stop."
            )
        return tokens

    def chat(self, message: str) -> list[int]:
        """The tokens of a conversation that starts with the user's message."""
        text = _rendered(self._template(), message, self._special_tokens)
        added = self._description.get("added_tokens") or []
        if not any(token.get("special") and token["content"] in message for token in added):
            return self.encoded(text, add_special_tokens=False)
        # Where the message spells a special token, it is still only text.
        marker = "\N{OBJECT REPLACEMENT CHARACTER}"
        before, _, after = _rendered(self._template(), marker, self._special_tokens).partition(
            marker
        )
        if not (text.startswith(before) and text.endswith(after)):
            raise InputError("the message spells a special token, which the template would obey.")
        ordinary = [token for token in added if not token.get("special")]
        plain = self._tokenizer(self._description | {"added_tokens": ordinary})
        parts = (before, None), (text[len(before) : len(text) - len(after)], plain), (after, None)
        each = (self.encoded(x, tokenizer=own, add_special_tokens=False) for x, own in parts)
        return [token for tokens in each for token in tokens]

    def _template(self) -> str:
        if path := self._find(_TEMPLATE):
            return _read(path, lambda data: str(data, "utf-8-sig"))
        found = self._json(_SETTINGS).get("chat_template")
        found = found or self._json("chat_template.json").get("chat_template")
        if isinstance(found, list):
            named = (x for x in found if isinstance(x, dict) and x.get("name") == "default")
            found = next(named, {}).get("template")
        if not isinstance(found, str):
            raise InputError(
                f"the model has no chat template, in {_TEMPLATE} or in {_SETTINGS} beside it. Copy "
                "them from its repository, or leave out --chat."
            )
        return found

    @cached_property
    def _special_tokens(self) -> dict[str, str]:
        settings = self._json(_SETTINGS).items()
        texts = {name: x.get("content") if isinstance(x, dict) else x for name, x in settings}
        return {x: text for x, text in texts.items() if x.endswith("_token") and type(text) is str}

    @cached_property
    def _path(self) -> Path:
        if self.tokenizer_file:
            require_hub_for(self.tokenizer_file)
            return local_path(self.tokenizer_file)
        if (path := self._find(_TOKENIZER)) is None:
            raise InputError(
                f"there is no {_TOKENIZER} beside {self.model!r}. Name one with --tokenizer."
            )
        return path

    @cached_property
    def _description(self) -> dict[str, Any]:
        return _read(self._path, _mapping) | {"padding": None, "truncation": None}

    def _tokenizer(self, description: dict[str, Any]) -> Any:
        from tokenizers import Tokenizer

        try:
            tokenizer = Tokenizer.from_str(json.dumps(description))
            # From version 1, only a compiled tokenizer encodes.
            return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        except Exception as error:  # the library raises nothing more specific
            raise InputError(
                f"cannot read {str(self._path)!r} as a {_TOKENIZER} file: {error}"
            ) from error

    def _json(self, name: str) -> dict[str, Any]:
        path = self._find(name)
        return _read(path, _mapping) if path else {}

    def _find(self, name: str) -> Path | None:
        sources = filter(None, (self.tokenizer_file, self.model))
        return next((path for source in sources for path in _beside(source, name)), None)


def _beside(source: str, name: str) -> Iterator[Path]:
    """Hub repositories keep their models in a folder such as onnx/, and the rest above it."""
    if not is_address(source):
        folders = Path(source).expanduser().absolute().parents[:2]
        yield from (folder / name for folder in folders if (folder / name).is_file())
        return
    file = HubFile.parse(source)
    for other in dict.fromkeys([file.sibling(name), HubFile.parse(file.address_at_root(name))]):
        with suppress(LoadError):
            yield other.download()


def _read(path: Path, parse: Callable[[bytes], Parsed]) -> Parsed:
    try:
        return parse(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"cannot read {str(path)!r}: {error}") from error


def _mapping(data: bytes) -> dict[str, Any]:
    if not isinstance(settings := json.loads(data), dict):
        raise ValueError("it is not a JSON object")
    return settings


def _rendered(template: str, message: str, special_tokens: dict[str, str]) -> str:
    """With the settings and the helpers that transformers gives a template."""
    exits.require("jinja2", "generate")
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def raise_exception(reason: str) -> NoReturn:
        raise ValueError(reason)

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = lambda x, **style: json.dumps(x, **{"ensure_ascii": False} | style)
    # These tags only mark the assistant's words, for training.
    template = re.sub(r"(\{%[-+]?\s*)generation\b(?=\s*[-+]?%\})", r"\1if true", template)
    template = re.sub(r"(\{%[-+]?\s*)endgeneration\b", r"\1endif", template)
    try:
        return sandbox.from_string(template).render(
            special_tokens,
            messages=[{"role": "user", "content": message}],
            add_generation_prompt=True,
            tools=None,
            documents=None,
            raise_exception=raise_exception,
            strftime_now=datetime.now().strftime,
        )
    except Exception as error:  # a template can fail in any way
        raise InputError(f"the model's chat template fails: {error}") from error
