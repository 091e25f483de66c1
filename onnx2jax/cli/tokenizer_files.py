"""The files that come with a language model: its tokenizer, chat template and end tokens."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cache, cached_property, partial
from pathlib import Path, PurePosixPath
from typing import Any, NoReturn, TypeVar

from onnx2jax.cli import exits
from onnx2jax.cli.loading import require_hub_for
from onnx2jax.errors import InputError, LoadError
from onnx2jax.reading.hub import HubFile, is_address, local_path

Parsed = TypeVar("Parsed")
#: From a name to the file of that name in one folder, if there is one.
Place = Callable[[str], Path | None]

_TOKENIZER, _SETTINGS, _TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
_CONFIGS = "generation_config.json", "genai_config.json", "config.json"


@dataclass(frozen=True)
class TokenizerFiles:
    model: str
    #: The file that --tokenizer names. What lies beside it comes first.
    tokenizer_file: str | None

    @cached_property
    def tokenizer(self) -> Any:
        return self._tokenizer(self._description)

    def encoded(self, text: str, *, tokenizer: Any = None, **options: bool) -> list[int]:
        tokenizer = tokenizer or self.tokenizer
        try:
            return list(tokenizer.encode(text, **options).ids)
        except Exception as error:  # a word outside its vocabulary, or bytes that are not UTF-8
            raise InputError(f"the tokenizer cannot encode {text!r}: {error}") from error

    def prompt(self, text: str) -> list[int]:
        """With the tokens that the tokenizer puts around a text, unless its settings differ."""
        whole, own = self.encoded(text), self.encoded(text, add_special_tokens=False)
        starts = range(len(whole) - len(own), 0, -1)
        start = next((at for at in starts if whole[at : at + len(own)] == own), 0)
        before, after = whole[:start], whole[start + len(own) :]
        return [
            *self._with_or_without("bos_token", before),
            *own,
            *self._with_or_without("eos_token", after),
        ]

    def _with_or_without(self, name: str, added: list[int]) -> list[int]:
        """What the tokenizer has added on one side, with this token or without it."""
        wanted = self._json(_SETTINGS).get(f"add_{name}")
        if not isinstance(wanted, bool) or not (wanted or added):
            return added
        if (token := self._special_token(name)) is None:
            return added
        if not wanted:
            return [x for x in added if x != token]
        return added if token in added else [token, *added]

    def _special_token(self, name: str) -> int | None:
        text = self._special_tokens.get(name)
        return self.token(text, f"{name} in {_SETTINGS}") if text else None

    def token(self, text: str, role: str) -> int:
        tokens = self.encoded(text, add_special_tokens=False)
        if len(tokens) != 1:
            raise InputError(f"{role} takes one token, but {text!r} is {len(tokens)} tokens.")
        return tokens[0]

    def end_tokens(self) -> list[int]:
        tokens: list[Any] = []
        for name in _CONFIGS:
            config = self._json(name)
            sections = config, config.get("model"), config.get("text_config")
            listed = (x.get("eos_token_id") for x in sections if isinstance(x, dict))
            ends: Any = next((x for x in listed if x is not None), [])
            tokens += ends if isinstance(ends, list) else [ends]
            if not all(type(token) is int for token in tokens):
                raise InputError(f"eos_token_id in {name} must be token ids, but it is {ends!r}.")
        if (end := self._special_token("eos_token")) is not None:
            tokens.append(end)
        if not tokens:
            raise InputError(
                f"none of {', '.join(_CONFIGS)} and {_SETTINGS} beside the model names its "
                "end-of-text token. Copy them from its repository, or name a token with --stop."
            )
        return tokens

    def chat(self, message: str) -> list[int]:
        """The tokens of a conversation that starts with the user's message."""
        content, before, after = self._around_message()
        text = _rendered(self._template, content(message), self._special_tokens)
        added = self._description.get("added_tokens") or []
        if not any(token.get("special") and token["content"] in message for token in added):
            return self.encoded(text, add_special_tokens=False)
        # Where the message spells a special token, it is still only text.
        if not (text.startswith(before) and text.endswith(after)):
            raise InputError("the message spells a special token, which the template would obey.")
        ordinary = [token for token in added if not token.get("special")]
        plain = self._tokenizer(self._description | {"added_tokens": ordinary})
        parts = (before, None), (text[len(before) : len(text) - len(after)], plain), (after, None)
        each = (self.encoded(x, tokenizer=own, add_special_tokens=False) for x, own in parts)
        return [token for tokens in each for token in tokens]

    def _around_message(self) -> tuple[Callable[[str], Any], str, str]:
        """The form in which the template takes a message, and its texts before and after it."""
        marker = "\N{OBJECT REPLACEMENT CHARACTER}" * 2  # a loop over a string would part them
        failures = []
        # The templates of models that also take images want a list of parts.
        for content in (str, lambda text: [{"type": "text", "text": text}]):
            try:
                text = _rendered(self._template, content(marker), self._special_tokens)
            except InputError as error:
                failures.append(error)
                continue
            before, found, after = text.partition(marker)
            if found:
                return content, before, after
        if failures:
            raise failures[0]
        raise InputError("the model's chat template leaves out the user's message.")

    @cached_property
    def _template(self) -> str:
        for place in self._places:
            if path := place(_TEMPLATE):
                return _read(path, lambda data: str(data, "utf-8-sig"))
            for name in (_SETTINGS, "chat_template.json"):
                found = self._json(name, [place]).get("chat_template")
                if isinstance(found, list):
                    named = (x for x in found if isinstance(x, dict) and x.get("name") == "default")
                    found = next(named, {}).get("template")
                if isinstance(found, str):
                    return found
        raise InputError(
            f"the model has no chat template, in {_TEMPLATE} or in {_SETTINGS} beside it. Copy "
            "them from its repository, or leave out --chat."
        )

    @cached_property
    def _special_tokens(self) -> dict[str, str]:
        special = self._json("special_tokens_map.json")
        settings = (*special.items(), *self._json(_SETTINGS).items())
        texts = {name: x.get("content") if isinstance(x, dict) else x for name, x in settings if x}
        return {x: text for x, text in texts.items() if x.endswith("_token") and type(text) is str}

    @cached_property
    def _path(self) -> Path:
        if self.tokenizer_file:
            require_hub_for(self.tokenizer_file)
            return local_path(self.tokenizer_file)
        if (path := _first(_TOKENIZER, self._places)) is None:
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

    def _json(self, name: str, places: list[Place] | None = None) -> dict[str, Any]:
        path = _first(name, places or self._places)
        return _read(path, _mapping) if path else {}

    @cached_property
    def _places(self) -> list[Place]:
        """The best first. A folder above the model's counts only if the tokenizer is there."""
        own, above = _folders_of(self.model)
        if self.tokenizer_file:
            return [_folders_of(self.tokenizer_file)[0], own]
        return [own] if own(_TOKENIZER) else [own, above]


def _first(name: str, places: list[Place]) -> Path | None:
    return next(filter(None, (place(name) for place in places)), None)


def _folders_of(source: str) -> tuple[Place, Place]:
    """A file's folder; and the one above it, or the root of its repository on the hub."""
    if not is_address(source):
        folder = Path(source).expanduser().absolute().parent
        return partial(_in_folder, folder), partial(_in_folder, folder.parent)
    file = HubFile.parse(source)
    return (
        cache(lambda name: _downloaded(file.sibling(name))),
        cache(lambda name: _downloaded(replace(file, path=PurePosixPath(name)))),
    )


def _in_folder(folder: Path, name: str) -> Path | None:
    """A link to nothing counts, so that reading it fails: its download did not finish."""
    path = folder / name
    return path if path.is_file() or path.is_symlink() else None


def _downloaded(file: HubFile) -> Path | None:
    try:
        return file.download_if_present()
    except LoadError as error:
        raise LoadError(
            f"{error}\nThat file may say how a text starts or ends. To do without the hub, name "
            "the model by its path in a folder of downloaded files."
        ) from error


def _read(path: Path, parse: Callable[[bytes], Parsed]) -> Parsed:
    try:
        return parse(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"cannot read {str(path)!r}: {error}") from error


def _mapping(data: bytes) -> dict[str, Any]:
    if not isinstance(settings := json.loads(data), dict):
        raise ValueError("it is not a JSON object")
    return settings


def _rendered(template: str, content: Any, special_tokens: dict[str, str]) -> str:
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
            messages=[{"role": "user", "content": content}],
            add_generation_prompt=True,
            tools=None,
            documents=None,
            raise_exception=raise_exception,
            strftime_now=datetime.now().strftime,
        )
    except Exception as error:  # a template can fail in any way
        raise InputError(f"the model's chat template fails: {error}") from error
