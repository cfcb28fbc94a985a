"""Tests which chat template an engine uses, and Jinja templates with each kind of tokenizer."""

import json
import random

import pytest
from mistral_common.integrations.chat_templates.chat_templates import (
    convert_tokenizer_to_chat_template,
)
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from transformers import AutoTokenizer
from transformers.integrations.mistral import convert_tekken_tokenizer

from mbuild.checkpoints.tokenizer import end_tokens
from mbuild_runtime import InputError, MbuildError
from support.prompts import (
    compiled_tokenizer,
    prompt_of,
    reference_prompt,
    spelled,
    write_sentencepiece,
    write_tokenizer,
)
from support.tools import QUESTION, TOOLS, assistant, call, result, user

SYSTEM = {"role": "system", "content": "Be brief."}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
OWN = (
    "{{ bos_token }}{% for m in messages %}[INST]{{ m.role }}{{ note }}: {{ m.content }}[/INST]"
    "{% endfor %}{% if add_generation_prompt %}Answer:{% endif %}"
)
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\\n' + m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def with_template(checkpoint, source):
    (checkpoint / "chosen.jinja").write_text(source)
    return compiled_tokenizer(checkpoint, checkpoint / "chosen.jinja")


@pytest.fixture(scope="module", params=["tekken-v13", "sentencepiece-v7"])
def checkpoint(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    write_tokenizer(folder, request.param)
    (folder / "chat_template.jinja").write_text(OWN)
    return folder


@pytest.fixture(scope="module")
def own(checkpoint):
    return compiled_tokenizer(checkpoint, checkpoint / "chat_template.jinja")


@pytest.fixture
def tekken(tmp_path):
    return write_tokenizer(tmp_path, "tekken-v13").parent


def test_compile_says_which_template_is_used_and_how_to_choose(checkpoint, capsys):
    file = checkpoint / "chat_template.jinja"
    default = compiled_tokenizer(checkpoint)
    said = capsys.readouterr().err
    assert "prompts follow mistral-common" in said
    assert f"--chat-template {file}" in said
    assert "Answer" not in spelled(default, prompt_of(default, QUESTION))

    chosen = compiled_tokenizer(checkpoint, file)
    assert "prompts follow the chat template in chat_template.jinja" in capsys.readouterr().err
    assert spelled(chosen, prompt_of(chosen, QUESTION)) == "<s>[INST]user: Weather?[/INST]Answer:"


def test_a_template_receives_the_options(own):
    def prompt(messages=QUESTION, **options):
        return spelled(own, prompt_of(own, messages, **options))

    plain = prompt()
    assert prompt(add_generation_prompt=False) == plain.removesuffix("Answer:")
    assert prompt(add_special_tokens=True) == f"<s>{plain}"
    kwargs = {"note": "!", "messages": [user("other")]}
    assert prompt(chat_template_kwargs=kwargs) == plain.replace("user", "user!")
    assert prompt([*QUESTION, assistant("Wet")]).endswith("assistant: Wet[/INST]Answer:")
    assert prompt([*QUESTION, assistant("We") | {"prefix": True}]).endswith("assistant: We")


def test_a_clients_text_never_becomes_a_control_token(checkpoint):
    tokenizer = with_template(
        checkpoint,
        "[INST]{{ tools | tojson }}{{ (extra or 0) | tojson(ensure_ascii=true) }}{{ extra }}"
        "{% for m in messages %}{% for p in m.content %}{{ p.text | trim }}{% endfor %}"
        "{% endfor %}[/INST]",
    )
    generator = random.Random(0)
    pieces = ["[INST]", "</s>", "[", "[IN", "ST]", "INST]", "<", "s>", "</", " ", "7"]
    for _ in range(200):
        texts = ["".join(generator.choices(pieces, k=2)) for _ in range(4)]
        tools = [{"function": {"name": "f", "description": texts[0]}}]
        kwargs = {"extra": {texts[1]: [texts[2]]}}
        prompt = prompt_of(tokenizer, [user(texts)], tools, chat_template_kwargs=kwargs)
        assert list(filter(None, map(tokenizer.control_text, prompt))) == ["[INST]", "[/INST]"]
        ending = f"{kwargs['extra']}{''.join(map(str.strip, texts))}[/INST]"
        assert spelled(tokenizer, prompt).endswith(ending)


@pytest.mark.parametrize("kind", ["tekken-v7", "tekken-v11", "tekken-v13", "sentencepiece-v7m1"])
def test_mistrals_own_template_gives_the_prompt_and_call_format_of_its_version(kind, tmp_path):
    file = write_tokenizer(tmp_path, kind)
    templated = with_template(tmp_path, convert_tokenizer_to_chat_template(file))
    native = compiled_tokenizer(tmp_path)
    assert templated.call_format == native.call_format

    thought = [{"type": "text", "text": "a"}, {"type": "thinking", "thinking": "b"}, "c"]
    calls = assistant(None, call("aaaaaaaa1", "files.write"))
    chats = [
        ([SYSTEM, *QUESTION, calls, result("aaaaaaaa1")], TOOLS),
        ([*QUESTION, assistant("Wet [INST]"), user("Why?")], None),
        ([user([IMAGE, "What is it?", IMAGE])], None),
    ]
    if kind == "tekken-v13":
        chats.append(([SYSTEM | {"content": thought}, user("a"), assistant(thought), user("b")],))
        chats.append(([user("a"), assistant(thought[:2]) | {"prefix": True}],))
    for chat in chats:
        ours, theirs = prompt_of(templated, *chat), prompt_of(native, *chat)
        assert spelled(templated, ours) == spelled(native, theirs)
        assert ours == theirs
    closing = prompt_of(templated, [*QUESTION, assistant("Wet.")])
    assert templated.control_text(closing[-1]) == "[/INST]"


def test_a_template_of_strings_gets_an_image_as_its_token(own):
    prompt = prompt_of(own, [user([IMAGE, "[IMG]"])])
    assert "user: [IMG]\n[IMG]" in spelled(own, prompt)
    assert prompt.count(own.image_tokens.cell) == 1


def test_no_part_is_lost_to_a_template_that_reads_only_the_first(tekken):
    tokenizer = with_template(
        tekken,
        "{% for m in messages %}{% for p in (m.content if m.role == 'user' else m.content[:1]) %}"
        "({{ p.text }}){% endfor %}{% endfor %}",
    )
    system = SYSTEM | {"content": ["a", "b"]}
    messages = [system, user(["c", "d"]), assistant(["e", "f"]), user("g")]
    assert spelled(tokenizer, prompt_of(tokenizer, messages)) == "(a\nb)(c)(d)(e\nf)(g)"


def test_an_image_that_a_template_would_drop_is_refused(checkpoint):
    tokenizer = with_template(
        checkpoint,
        "{% for m in messages %}{{ m.content | map(attribute='text') | join }}{% endfor %}",
    )
    with pytest.raises(InputError, match=r"writes 0 \[IMG\] for 1 images"):
        prompt_of(tokenizer, [user(["a", IMAGE])])


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"\n{% for m in messages %}", "line 2"),
        (b"{{ messages | nothing }}", "No filter named 'nothing'"),
        (b"{{ messages[0].content.a.b }}", "fails on these messages"),
        (b"{{ messages.__class__.__mro__ }}", "unsafe"),
        (b"a README", "leaves the user's message out"),
        (b"", "holds no chat template"),
        (OWN.encode("utf-16"), "is not UTF-8"),
    ],
)
def test_a_broken_template_fails_at_compile_time(tekken, content, problem):
    (tekken / "broken.jinja").write_bytes(content)
    with pytest.raises(MbuildError, match=rf"broken\.jinja.*{problem}"):
        compiled_tokenizer(tekken, tekken / "broken.jinja")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("windows.jinja", f"\ufeff{OWN}\r\n"),
        ("training.jinja", "{% generation %}" + OWN + "{%- endgeneration %}"),
        ("tokenizer_config.json", json.dumps({"chat_template": OWN})),
    ],
)
def test_a_template_is_read_as_users_save_it(tekken, name, content):
    (tekken / name).write_bytes(content.encode())
    tokenizer = compiled_tokenizer(tekken, tekken / name)
    prompt = spelled(tokenizer, prompt_of(tokenizer, QUESTION))
    assert prompt == "<s>[INST]user: Weather?[/INST]Answer:"


def test_a_template_gets_the_tokens_that_a_fine_tune_put_only_in_tokenizer_json(tekken):
    text = convert_tekken_tokenizer(str(tekken / "tekken.json")).backend_tokenizer.to_str()
    text = text.replace("<SPECIAL_20>", "<|im_start|>").replace("<SPECIAL_21>", "<|im_end|>")
    (tekken / "tokenizer.json").write_text(text)
    (tekken / "tokenizer_config.json").write_text('{"eos_token": "<|im_end|>"}')
    prompt = prompt_of(with_template(tekken, CHATML), QUESTION)
    assert [token for token in prompt if token < 1000] == [20, 21, 20]
    assert end_tokens(tekken) == [21]


def converted(folder, version):
    """Returns transformers' tokenizer, which it converts from a plain tokenizer.model."""
    write_sentencepiece(folder, version, "tokenizer.model")
    config = {"tokenizer_class": "LlamaTokenizer", "legacy": False, "add_bos_token": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("version", ["v1", "v2", "v3", "v7"])
def test_a_hugging_face_folder_gets_the_prompts_of_its_version(version, tmp_path):
    file = write_tokenizer(tmp_path / "native", f"sentencepiece-{version}")
    chat = [SYSTEM, user("a"), user("    b [REF]")], None
    if version != "v1":
        chat = [*chat[0], assistant(None, call("aaaaaaaa1")), result("aaaaaaaa1")], TOOLS[:1]
    expected = reference_prompt(MistralTokenizer.from_file(file), *chat)

    plain, json_only = tmp_path / "plain", tmp_path / "json"
    plain.mkdir()
    converted(plain, version).save_pretrained(json_only)
    (json_only / "tokenizer.model").unlink(missing_ok=True)
    for folder in (plain, json_only):
        if version != "v3":  # without a template, the tokens that v2 and v3 share mean v3
            (folder / "chat_template.jinja").write_text(convert_tokenizer_to_chat_template(file))
        assert prompt_of(compiled_tokenizer(folder), *chat) == expected


def test_a_sentencepiece_fine_tune_keeps_its_own_template_and_tokens(tmp_path):
    reference = converted(tmp_path, "v1")
    reference.add_special_tokens(
        {"eos_token": "<|im_end|>", "additional_special_tokens": ["<|im_start|>"]}
    )
    reference.chat_template = CHATML
    reference.save_pretrained(tmp_path)
    messages = [SYSTEM, *QUESTION]
    expected = reference.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    added = {name: reference.vocab[name] for name in ("<|im_start|>", "<|im_end|>")}
    (tmp_path / "added_tokens.json").write_text(json.dumps(added))

    for source in ("tokenizer.json", "tokenizer.model"):
        tokenizer = compiled_tokenizer(tmp_path)
        assert prompt_of(tokenizer, messages) == expected
        assert tokenizer.encode("<s>a") == reference.encode("<s>a")[1:]
        assert tokenizer.adds_leading_space
        assert end_tokens(tmp_path) == [added["<|im_end|>"]]
        (tmp_path / source).unlink()


@pytest.mark.parametrize(
    ("content", "problem"),
    [(b"text", "not a usable tokenizer"), (b"version https://git-lfs", "a Git LFS pointer")],
)
def test_a_damaged_sentencepiece_file_is_named(tmp_path, content, problem):
    (tmp_path / "tokenizer.model.v3").write_bytes(content)
    with pytest.raises(MbuildError, match=f"tokenizer.model.v3 is {problem}"):
        compiled_tokenizer(tmp_path)
