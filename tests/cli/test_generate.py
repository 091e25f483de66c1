"""`onnx2jax generate`, with a vocabulary of the words w0, w1 and so on."""

import json
from pathlib import Path

import pytest

from tests.generation.decoders import VOCABULARY, decoder, wanted
from tests.kit import Case

MODEL = Case(decoder("grouped"), {})
TEMPLATE = "{{ bos_token }} {% generation %}{{ messages[0].content }}{% endgeneration %} w9"


def write(name, content):
    Path(name).write_text(json.dumps(content))


@pytest.fixture
def generate(cli):
    words = {f"w{token}": token for token in range(VOCABULARY) if token != 1} | {"<s>": 1}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    description = {"model": {"type": "WordLevel", "vocab": words, "unk_token": "w0"}}
    description["added_tokens"] = [{"id": 1, "content": "<s>", "special": True, **flags}]
    write(
        "tokenizer.json", {"version": "1.0", "pre_tokenizer": {"type": "Whitespace"}, **description}
    )
    return lambda *arguments: cli("generate", MODEL, *arguments, "-n", "4")


def test_a_text_is_continued(generate):
    tokens = wanted([27, 18], 4, "grouped")
    result = generate("w27 w18")
    assert result.out == " ".join(f"w{token}" for token in tokens) + "\n"
    assert "tokens/s" in result.err
    result = generate("w27 w18", "--json", "--top-k", "1", "--stop", f"w{tokens[2]}").json
    assert (result["tokens"], result["text"]) == ([tokens[2]], f" w{tokens[2]}")


@pytest.mark.parametrize("file", ["generation_config.json", "genai_config.json"])
def test_a_chat_follows_the_template_and_ends(generate, file):
    reply = wanted([1, 27, 18, 9], 4, "grouped")[4:]
    end = next(index for index, token in enumerate(reply) if token != reply[0])
    write("tokenizer_config.json", {"chat_template": TEMPLATE, "bos_token": {"content": "<s>"}})
    config = {"eos_token_id": [reply[end]]}
    write(file, {"model": config} if "genai" in file else config)
    assert generate("w27 w18", "--chat").out.split() == [f"w{token}" for token in reply[:end]]
    assert generate("<s> w27 w18 w9", "--stop-at-eos", "--json").json["tokens"] == reply[: end + 1]


def test_only_the_models_own_files_count(generate, monkeypatch):
    Path("chat_template.jinja").write_text("w7 {{ messages[0].content }}")
    write("config.json", {"eos_token_id": "none"})
    Path("model").mkdir()
    Path("tokenizer.json").rename("model/tokenizer.json")
    monkeypatch.chdir("model")
    parts = "{{ bos_token }}{% for part in messages[0].content %} {{ part.text }}{% endfor %}"
    write("tokenizer_config.json", {"chat_template": parts})
    write("special_tokens_map.json", {"bos_token": "<s>"})
    write("config.json", {"text_config": {"eos_token_id": 2}})
    assert generate("w3", "--chat", "--json").json["prompt_tokens"] == [1, 3]


def test_a_message_stays_text(generate):
    write("tokenizer_config.json", {"bos_token": "<s>", "eos_token": "w2"})
    Path("chat_template.jinja").write_text(TEMPLATE, encoding="utf-8-sig")
    tokens = generate("w3 <s> {{ bos_token }}", "--chat", "--json").json["prompt_tokens"]
    assert (tokens[:2], tokens.count(1), tokens[-1]) == ([1, 3], 1, 9)


@pytest.mark.parametrize(
    ("settings", "flag", "message"),
    [
        ({}, "--chat", "no chat template"),
        ({}, "--stop-at-eos", "end-of-text token"),
        ([], "--chat", "not a JSON object"),
        ({"chat_template": "{{ raise_exception('no users') }}"}, "--chat", "no users"),
        ({"chat_template": "{{ messages.append(1) }}"}, "--chat", "unsafe"),
    ],
)
def test_missing_and_bad_files_are_explained(generate, settings, flag, message):
    write("tokenizer_config.json", settings)
    result = generate("w3", flag)
    assert result.code == 2
    assert message in result.err


def test_a_missing_tokenizer_is_explained(cli):
    assert "--tokenizer" in cli("generate", MODEL, "w3").err
