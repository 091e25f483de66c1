"""`onnx2jax generate`, with a vocabulary of the words w0, w1 and so on."""

import json
from pathlib import Path

import pytest
from huggingface_hub import constants, errors

from onnx2jax.cli.tokenizer_files import TokenizerFiles
from onnx2jax.errors import InputError, LoadError
from tests.generation.decoders import VOCABULARY, decoder, wanted
from tests.kit import Case

MODEL = Case(decoder("grouped"), {})
TEMPLATE = "{{ bos_token }} {% generation %}{{ messages[0].content }}{% endgeneration %} w9"
AROUND = {"SpecialToken": "<s>", "Sequence": "A"}
ADDRESS = "hf://org/repo/model.onnx"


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


@pytest.mark.usefixtures("generate")
@pytest.mark.parametrize(
    ("adds", "settings", "want"),
    [
        (False, {"add_bos_token": True}, [1, 3]),
        (True, {"add_bos_token": True}, [1, 3]),
        (True, {"add_bos_token": False}, [3]),
        (True, {"add_bos_token": None}, [1, 3]),
        (False, {"add_bos_token": False, "add_eos_token": True}, [3, 2]),
    ],
)
def test_the_settings_choose_the_tokens_around_a_prompt(adds, settings, want):
    start, text = ({kind: {"id": x, "type_id": 0}} for kind, x in AROUND.items())
    special = {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}}
    template = {"single": [start, text], "special_tokens": special}
    template["pair"] = [start, text, {"Sequence": {"id": "B", "type_id": 1}}]
    if adds:
        description = json.loads(Path("tokenizer.json").read_text())
        description["post_processor"] = {"type": "TemplateProcessing", **template}
        write("tokenizer.json", description)
    write("tokenizer_config.json", {"bos_token": "<s>", "eos_token": "w2", **settings})
    assert TokenizerFiles("model.onnx", None).prompt("w3") == want


def test_a_prompt_starts_as_the_settings_say(generate):
    write("tokenizer_config.json", {"bos_token": "<s>", "add_bos_token": True})
    assert generate("w3", "--json").json["prompt_tokens"] == [1, 3]


@pytest.mark.usefixtures("generate")
@pytest.mark.parametrize(
    "part",
    [
        "{{ part.text }}",
        "{{ part['text'] + ' ' }}",
        "{{ part.get('text') }}",
        "{{ part.text if part.type == 'text' else raise_exception('unknown part') }}",
        "{{ part if part is string else part.text }} ",
    ],
)
def test_a_template_may_want_a_list_of_parts(part):
    template = "w7 {% for part in messages[0].content %}" + part + "{% endfor %} w9"
    Path("chat_template.jinja").write_text(template)
    assert TokenizerFiles("model.onnx", None).chat("w3 w4") == [7, 3, 4, 9]


@pytest.fixture
def hub(generate, monkeypatch, tmp_path):
    """Serves the folder as a repository. A file that is entered in the result fails that way."""
    failures = {}

    def download(repo, filename, revision):
        if filename in failures or not Path(filename).exists():
            raise failures.get(filename, errors.EntryNotFoundError("404"))
        return str(Path(filename).absolute())

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    write("config.json", {"eos_token_id": 2})
    return failures


@pytest.mark.parametrize("failure", [errors.LocalEntryNotFoundError("offline"), TimeoutError()])
def test_a_failed_download_is_no_missing_file(hub, failure):
    assert TokenizerFiles(ADDRESS, None).end_tokens() == [2]
    hub["generation_config.json"] = failure
    with pytest.raises(LoadError, match=r"cannot download 'generation_config\.json'"):
        TokenizerFiles(ADDRESS, None).end_tokens()


def test_offline_a_file_that_was_missing_still_is(hub):
    hub["generation_config.json"] = errors.LocalEntryNotFoundError("offline")
    for name in ("refs/main", ".no_exist/commit/generation_config.json"):
        (path := Path("hub/models--org--repo", name)).parent.mkdir(parents=True)
        path.write_text("commit")
    assert TokenizerFiles(ADDRESS, None).end_tokens() == [2]


@pytest.mark.usefixtures("generate")
def test_a_link_to_nothing_is_no_missing_file():
    write("config.json", {"eos_token_id": 2})
    Path("generation_config.json").symlink_to("blob")
    with pytest.raises(InputError, match=r"cannot read .*generation_config\.json"):
        TokenizerFiles("model.onnx", None).end_tokens()
