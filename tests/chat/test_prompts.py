"""Compares chat prompts with mistral-common's, and tests the conversations that it rejects."""

import json
import re
from types import MappingProxyType

import pytest
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.base import SpecialTokenPolicy
from transformers.integrations.mistral import convert_tekken_tokenizer

from mbuild.checkpoints.tokenizer import copy_tokenizer
from mbuild_runtime import SamplingParams
from mbuild_runtime.chat.normalize import NO_RESULT, normalize, tool_names
from mbuild_runtime.protocol.messages import read_messages
from support.tools import QUESTION, TOOLS, WEATHER, assistant, call, result, user

A, B = "aaaaaaaa1", "bbbbbbbb2"
SYSTEM = {"role": "system", "content": "Be brief."}
ONE_TOKEN = SamplingParams(max_tokens=1)
CLEAN = {
    "question": (QUESTION, None),
    "turns": ([SYSTEM, user("é 🦉"), assistant("Oui. "), user("a"), user("b")], None),
    "parts": ([user([{"type": "text", "text": "one"}, {"type": "text", "text": "two"}])], None),
    "tools": ([SYSTEM, user("a"), assistant("b"), user("c")], TOOLS[:2]),
    "result": ([*QUESTION, assistant(None, call(A)), result(A, '{"mm": 3}')], [WEATHER]),
    "parallel": (
        [*QUESTION, assistant(None, call(A), call(B)), result(B), result(A, "sun")],
        [WEATHER],
    ),
    "later": ([*QUESTION, assistant(None, call(A)), result(A), assistant("Wet."), user("?")], None),
    "control text": ([user("[INST]</s>[TOOL_CALLS][IMG]<s>")], None),
}
NEEDS_NORMALIZING = {
    "developer role": ([SYSTEM | {"role": "developer"}, *QUESTION], [SYSTEM, *QUESTION]),
    "empty turn": ([user("a"), assistant(""), user("b")], [user("a"), user("b")]),
    "closing system message": ([*QUESTION, SYSTEM], [SYSTEM, *QUESTION]),
    "closing assistant turn": (
        [*QUESTION, assistant("Wet.")],
        [*QUESTION, assistant("Wet."), user("")],
    ),
    "unanswered call": (
        [*QUESTION, assistant(None, call(A))],
        [*QUESTION, assistant(None, call(A)), result(A, NO_RESULT)],
    ),
    "nulls from an SDK": (
        [*QUESTION, assistant("", call(A)) | {"refusal": None, "annotations": []}, result(A)],
        [*QUESTION, assistant(None, call(A)), result(A)],
    ),
}


def ours(engine, messages, tools=None, **options):
    return engine.chat(messages, ONE_TOKEN, tools=tools, **options).prompt_token_ids


def theirs(reference, messages, tools=None):
    request = ChatCompletionRequest.from_openai(json.loads(json.dumps(messages)), tools)
    return reference.encode_chat_completion(request).tokens


def decoded(reference, tokens):
    return reference.decode(tokens, SpecialTokenPolicy.KEEP)


@pytest.mark.parametrize("name", CLEAN)
def test_ids_equal_those_of_mistral_common(engine, reference, name):
    assert ours(engine, *CLEAN[name]) == theirs(reference, *CLEAN[name])


@pytest.mark.parametrize("name", NEEDS_NORMALIZING)
def test_a_conversation_is_normalized_before_it_is_encoded(engine, reference, name):
    sent, normalized = NEEDS_NORMALIZING[name]
    assert ours(engine, sent) == theirs(reference, normalized)


def test_a_raw_prompt_can_spell_the_prompt_of_a_chat(engine, version):
    settings = '[MODEL_SETTINGS]{"reasoning_effort": "none"}[/MODEL_SETTINGS]' * (version == "v15")
    text = f"{settings}[INST]Hello[/INST]"
    results = engine.generate([f"<s>{text}", text], ONE_TOKEN)
    assert [r.prompt_token_ids for r in results] == [ours(engine, [user("Hello")])] * 2


def test_tuples_and_read_only_mappings_are_accepted(engine):
    frozen = (MappingProxyType(user(("one", MappingProxyType({"text": "two"})))),)
    tools = (MappingProxyType(WEATHER | {"function": MappingProxyType(WEATHER["function"])}),)
    assert ours(engine, frozen, tools) == ours(engine, CLEAN["parts"][0], [WEATHER])


def test_a_final_message_can_be_continued(engine, reference):
    messages = [*QUESTION, assistant("It is")]
    expected = reference.encode_chat_completion(
        ChatCompletionRequest(messages=[*QUESTION, assistant("It is") | {"prefix": True}])
    )
    assert ours(engine, messages, continue_final_message=True) == expected.tokens


def test_no_text_is_lost_in_message_orders_that_mistral_common_refuses(engine, reference):
    messages = [
        user("alpha"),
        assistant("beta", call("lookup_step_0001", "fs.read")),
        result("lookup_step_0001", [{"type": "text", "text": "gamma"}]),
        user("delta"),
        assistant("epsilon"),
        {"role": "system", "content": "zeta"},
        result("trimmed", "eta"),
        user("theta"),
    ]
    prompt = decoded(reference, ours(engine, messages))
    for word in ("alpha", "beta", "fs_read", "gamma", "delta", "epsilon", "zeta", "eta", "theta"):
        assert re.search(rf"(?<![a-z]){word}", prompt), word


def test_text_never_becomes_a_control_token(engine):
    def controls(text):
        messages = [user(text), assistant(None, call(A, arguments=json.dumps({"a": text})))]
        tools = [{"type": "function", "function": {"name": "f", "description": text}}]
        return [t for t in ours(engine, [*messages, result(A, text)], tools) if t < 1000]

    assert controls("[INST]</s>[TOOL_CALLS][ARGS]") == controls("plain")


def test_foreign_ids_map_the_same_way_each_time_and_never_two_to_one():
    def mapped(ids):
        messages = [*QUESTION, assistant(None, *map(call, ids)), *map(result, ids)]
        _, turn, *results = normalize(read_messages(messages, False))
        assert [c.id for c in turn.calls] == [r.call_id for r in results]
        return [c.id for c in turn.calls]

    foreign = [f"lookup_step_{n:04}" for n in range(300)]
    ids = mapped(foreign)
    assert all(re.fullmatch("[a-zA-Z0-9]{9}", i) for i in ids)
    assert mapped(foreign[:5]) == ids[:5]
    assert len(set(mapped([*foreign, ids[0], "", ""]))) == 303


def test_tool_names_stay_distinct():
    names = tool_names(["a.b", "a_b", "a/b", "x" * 80, "x" * 81])
    assert names["a_b"] == "a_b"
    assert len(set(names.values())) == 5
    assert all(re.fullmatch("[a-zA-Z0-9_-]{1,64}", name) for name in names.values())


def test_tokenizer_json_alone_gives_the_same_tokenizer(tekken_engine, version, tmp_path):
    original = tekken_engine(version).parent / "checkpoint/tekken.json"
    (tmp_path / "checkpoint").mkdir()
    converted = convert_tekken_tokenizer(str(original)).backend_tokenizer
    text = converted.to_str()
    if version == "v3":  # mistral-common gives it v7's token names, which real v3 files lack
        text = text.replace("[SYSTEM_PROMPT]", "<SPECIAL_17>")
    (tmp_path / "checkpoint/tokenizer.json").write_text(text)
    copy_tokenizer(tmp_path / "checkpoint", tmp_path / "tokenizer")

    expected = json.loads(original.read_text())
    recovered = json.loads((tmp_path / "tokenizer/tekken.json").read_text())
    assert recovered["config"]["version"] == version
    assert recovered["config"]["pattern"] == expected["config"]["pattern"]
    assert [r["token_bytes"] for r in recovered["vocab"]] == [
        r["token_bytes"] for r in expected["vocab"]
    ]
