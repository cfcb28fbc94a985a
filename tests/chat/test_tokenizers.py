"""Compares each of Mistral's tokenizers with mistral-common, on seeded random input."""

import json
import random
import subprocess
import sys

import pytest
from mistral_common.protocol.instruct.messages import AssistantMessage
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from mbuild_runtime.chat.detokenizer import Detokenizer
from mbuild_runtime.chat.output_parser import OutputFormat, OutputParser
from support.prompts import (
    KINDS,
    compiled_tokenizer,
    prompt_of,
    reference_prompt,
    spelled,
    write_tokenizer,
)
from support.tools import QUESTION, TOOLS, assistant, call, result, user

WORDS = ["a", " the", " ", "   ", "\n", "\t", "é", "🦉", "日本", "12", '"', "{", "▁", "<0x41>"]
WORDS += ["[INST]", "</s>", "[TOOL_CALLS]", "[IMG]", "[THINK]", "[REF]", "<unk>"]


@pytest.fixture(scope="module", params=KINDS)
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def file(kind, tmp_path_factory):
    return write_tokenizer(tmp_path_factory.mktemp(kind), kind)


@pytest.fixture(scope="module")
def tokenizer(file):
    return compiled_tokenizer(file.parent)


@pytest.fixture(scope="module")
def reference(file):
    return MistralTokenizer.from_file(file)


def only(*kinds):
    return pytest.mark.parametrize("kind", kinds, indirect=True)


def words(generator):
    return "".join(generator.choices(WORDS, k=generator.randint(1, 5)))


def text(value):
    return {"type": "text", "text": value}


def thinking(value, **more):
    return {"type": "thinking", "thinking": value, **more}


def conversation(generator, version):
    """Returns messages and tools, using everything that mistral-common allows in `version`."""

    def content(thinks=False):
        if generator.random() < 0.5:
            return words(generator)
        kinds = [text, thinking] if thinks and version >= 13 else [text]
        return [generator.choice(kinds)(words(generator)) for _ in range(generator.randint(1, 4))]

    def repeated(role, least):
        count = generator.randint(least, 2)
        thinks = role == "assistant" or (role == "system" and version < 15)
        return [{"role": role, "content": content(thinks)} for _ in range(count)]

    def calls_and_results():
        count = generator.randint(1, 3 if version > 2 else 1)
        ids = [f"{generator.randrange(10**9):09}" for _ in range(count)]
        arguments = json.dumps({"city": words(generator)})
        said = content(thinks=True) if version >= 7 and generator.random() < 0.5 else None
        turn = assistant(said, *(call(i, arguments=arguments) for i in ids))
        generator.shuffle(ids)
        name = generator.choice([{}, {"name": "get_weather"}])
        return [turn, *(result(i, generator.choice([content(), '{"mm":3}'])) | name for i in ids)]

    messages = repeated("system", 0)
    for remaining in reversed(range(generator.randint(1, 3))):
        messages += repeated("user", 1)
        for _ in range(generator.randrange(3) if version > 1 else 0):
            messages += calls_and_results()
        if remaining:
            messages += repeated("assistant", 1)
        elif generator.random() < 0.2:
            messages.append(assistant(content(thinks=True)) | {"prefix": True})
    return messages, generator.choice([None, TOOLS[:2]]) if version > 1 else None


def test_random_conversations_give_the_ids_of_mistral_common(tokenizer, reference):
    generator = random.Random(0)
    for _ in range(60):
        chat = conversation(generator, int(reference.version.value[1:]))
        assert prompt_of(tokenizer, *chat) == reference_prompt(reference, *chat), chat


def test_any_order_of_roles_and_parts_is_encoded_with_its_text_in_order(tokenizer, kind):
    generator = random.Random(0)
    roles = ["system", "user", "assistant", "tool"]
    for _ in range(60):
        messages, expected = [], []
        for turn, role in enumerate(generator.choices(roles, k=generator.randint(1, 5))):
            said = [f"<{turn}.{part}>" for part in range(3)]
            kinds = generator.choices([text, thinking], k=3)
            parts = [make(value) for make, value in zip(kinds, said, strict=True)]
            messages.append({"role": role, "content": parts})
            drops_thinking = role == "assistant" and kind not in ("tekken-v13", "tekken-v15")
            expected.append([p["text"] for p in parts if "text" in p] if drops_thinking else said)
        prompt = spelled(tokenizer, prompt_of(tokenizer, messages))
        for said in expected:
            assert sorted(said, key=prompt.index) == said, messages


@only("tekken-v13")
@pytest.mark.parametrize("closed", [True, False])
def test_thinking_stays_between_the_texts_of_a_system_message(tokenizer, reference, closed):
    parts = [text("First."), thinking("Plan.", closed=closed), text("Last.")]
    messages = [{"role": "system", "content": parts}, *QUESTION]
    prompt = prompt_of(tokenizer, messages)
    assert prompt == reference_prompt(reference, messages)
    assert f"First.[THINK]Plan.{'[/THINK]' * closed}Last." in spelled(tokenizer, prompt)


def test_a_closing_assistant_turn_is_followed_by_a_new_one(tokenizer, reference):
    messages = [*QUESTION, assistant("Wet.")]
    assert prompt_of(tokenizer, messages) == reference_prompt(reference, [*messages, user("")])
    closed = prompt_of(tokenizer, messages, add_generation_prompt=False)
    assert spelled(tokenizer, closed).endswith("Wet.</s>")


@only("sentencepiece-v2")
def test_v2_pairs_parallel_calls_with_their_results_by_order(tokenizer, reference):
    first, second = call("aaaaaaaa1"), call("bbbbbbbb2", "ping")
    results = result("aaaaaaaa1", "rain"), result("bbbbbbbb2", "pong")
    paired = [*QUESTION, assistant(None, first), results[0], assistant(None, second), results[1]]
    parallel = [*QUESTION, assistant(None, first, second), *results]
    assert prompt_of(tokenizer, parallel) == reference_prompt(reference, paired)


@only("sentencepiece-v3", "tekken-v3")
def test_half_of_a_character_in_a_result_is_replaced(tokenizer):
    messages = [*QUESTION, assistant(None, call("aaaaaaaa1")), result("aaaaaaaa1", '"a\\ud83d"')]
    assert '"a\ufffd"' in spelled(tokenizer, prompt_of(tokenizer, messages))


def test_a_raw_prompt_gives_the_ids_of_a_chat_with_one_start_token(tokenizer, reference, kind):
    expected = reference_prompt(reference, [user("Hello"), assistant("Hi"), user("Bye")])
    spellings = ["[INST]Hello[/INST]Hi</s>[INST]Bye[/INST]"]
    if kind == "sentencepiece-v1":  # its [INST] is ordinary text
        spellings = ["[INST] Hello [/INST] Hi</s>[INST] Bye [/INST]"]
    elif kind.startswith("sentencepiece"):
        spellings.append("[INST] Hello[/INST] Hi</s>[INST] Bye[/INST]")
    elif kind == "tekken-v15":
        spellings[0] = (
            '[MODEL_SETTINGS]{"reasoning_effort": "none"}[/MODEL_SETTINGS]' + spellings[0]
        )
    for raw in spellings:
        assert tokenizer.encode(raw) == tokenizer.encode(f"<s>{raw}") == expected
        assert tokenizer.encode(f"<s>{raw}", add_special_tokens=False) == expected
        assert tokenizer.encode(raw, add_special_tokens=False) == expected[1:]


def test_plain_text_is_encoded_as_mistral_common_does_and_a_literal_exactly(tokenizer, reference):
    generator = random.Random(0)
    for _ in range(200):
        value = words(generator)
        literal = tokenizer.encode_literal(value)
        assert b"".join(map(tokenizer.token_bytes, literal)) == value.encode()
        assert not any(map(tokenizer.control_text, literal))
        plain = value.replace("[", "(").replace("<", "(")
        expected = reference.instruct_tokenizer.tokenizer.encode(plain, bos=True, eos=False)
        assert tokenizer.encode(plain) == expected
    assert len(tokenizer.encode_literal("in")) == len(tokenizer.encode_literal(" the")) == 1


def test_control_tokens_have_the_names_that_mistral_common_gives(tokenizer, reference):
    theirs = reference.instruct_tokenizer.tokenizer
    for token in range(1, 1100):
        name = theirs.id_to_piece(token) if theirs.is_special(token) else ""
        assert tokenizer.control_text(token) == name
        assert bool(tokenizer.token_bytes(token)) != bool(name)


def parsed(tokenizer, tokens):
    names = {"get_weather": "get_weather", "ping": "ping"}
    output_format = OutputFormat(tokenizer.call_format, names, False, tokenizer.adds_leading_space)
    parser = OutputParser(Detokenizer(()), output_format)
    for i, token in enumerate(tokens, 1):
        parser.add(token, tokenizer.token_bytes(token), last=i == len(tokens))
    return parser.whole()


def test_the_text_of_a_reply_is_what_mistral_common_decodes(tokenizer, reference):
    generator = random.Random(0)
    for _ in range(100):
        value = words(generator)
        encoded = reference.instruct_tokenizer.tokenizer.encode(value, bos=False, eos=True)
        for tokens in (encoded, tokenizer.encode_literal(value)):
            assert parsed(tokenizer, tokens)[0] == reference.decode(tokens)


@only(*KINDS[1:])
def test_calls_are_parsed_as_the_model_was_trained_to_write_them(tokenizer, reference):
    turn = AssistantMessage(tool_calls=[call("aaaaaaaa1"), call("bbbbbbbb2", "ping", "{}")])
    tokens = reference.instruct_tokenizer.encode_assistant_message(turn, False)
    said, _, calls = parsed(tokenizer, tokens)
    expected = [("get_weather", '{"city": "Oslo"}'), ("ping", "{}")]
    assert (said, [(c.name, c.arguments) for c in calls]) == ("", expected)


@only("sentencepiece-v3", "tekken-v13")
def test_only_a_conversation_needs_mistral_common(file):
    script = f"""
import sys
from pathlib import Path
from mbuild_runtime.tokenizer.choose import open_tokenizer
tokenizer = open_tokenizer(Path({str(file.parent)!r}))
assert tokenizer.encode("a") and tokenizer.encode_literal("a")
assert not {{"mistral_common", "pydantic"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
