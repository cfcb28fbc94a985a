"""Tests vLLM's request fields, unknown fields and the limits on a body, over HTTP."""

import json
import logging
import re
from contextlib import closing
from pathlib import Path

import msgspec
import pytest
from mistralai.client import Mistral

from mbuild_runtime import InputError, SamplingParams
from mbuild_runtime.engine.runner import Runner
from mbuild_runtime.grammar.compiler import GrammarCompiler
from mbuild_runtime.openai import fields, json_input
from mbuild_runtime.protocol.requests import ChatFields
from mbuild_runtime.server.api_error import ApiError
from mbuild_runtime.server.openai_dialect import CHAT_COMPLETIONS, TEXT_COMPLETIONS
from mbuild_runtime.utils.log import WarningLog
from support.cli import compile_engine
from support.servers import ask, events, send, serving
from support.tekken import EOS, byte_token
from support.tools import QUESTION, TOOLS, tool, user

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
BODIES = {CHAT: {"messages": QUESTION}, TEXT: {"prompt": "Once"}}
GREEDY = {"temperature": 0, "max_tokens": 6}
X, INST = byte_token("x"), 3
ONLY_X = {"logit_bias": {str(X): 100}}
ASSISTANT = {"role": "assistant", "content": "Well"}


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder, "--max-model-len", 4096, "--kv-cache-bytes", "128KiB") as started:
        yield started
        assert "Traceback" not in started.log.read_text()


def answer(server, path=CHAT, **body):
    status, reply = ask(server, path, BODIES[path] | GREEDY | {"return_token_ids": True} | body)
    assert status == 200, reply
    return reply


def choice(server, path=CHAT, **body):
    [only] = answer(server, path, **body)["choices"]
    return only | {"text": only["message"]["content"] if path == CHAT else only["text"]}


def refusal(server, path, body):
    status, reply = ask(server, path, body)
    assert status == 400, reply
    return reply["error"]


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize(
    "given",
    [
        {"min_tokens": 4, "logit_bias": {EOS: 100}},
        {"bad_words": ["xx"], "logit_bias": {X: 100}},
        {"allowed_token_ids": [X, X + 1]},
        {"skip_special_tokens": False, "logit_bias": {INST: 100}},
        {"include_stop_str_in_output": True, "stop": "xx", "logit_bias": {X: 100}},
        {"truncate_prompt_tokens": 1, "truncation_side": "right"},
    ],
    ids=lambda given: next(iter(given)),
)
def test_a_sampling_field_does_what_it_does_in_python(server, engine, path, given):
    params = SamplingParams(**GREEDY, **given)
    expected = engine.chat(QUESTION, params) if path == CHAT else engine.generate("Once", params)[0]
    got = choice(server, path, **given)
    assert (got["text"], got["stop_reason"]) == (expected.text, expected.stop_reason)
    without = dict(list(given.items())[1:])
    assert got["token_ids"] == expected.token_ids
    # The tokens that min_tokens adds may have no text.
    changed = "token_ids" if "min_tokens" in given else "text"
    assert choice(server, path, **without)[changed] != got[changed]


def test_add_special_tokens_false_takes_effect(server):
    with_start = answer(server, TEXT)["prompt_token_ids"]
    without = answer(server, TEXT, add_special_tokens=False)["prompt_token_ids"]
    assert with_start == [1, *without]


def test_a_template_gets_the_requests_options(folder, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text(
        "{{ messages[0].content }} {{ mood }} {{ documents and documents[0].title }} "
        "{{ reasoning_effort }}{% if add_generation_prompt %} go{% endif %}"
    )
    checkpoint = folder.parent / "checkpoint"
    engine = compile_engine(checkpoint, tmp_path / "engine", "--chat-template", template)
    body = {"messages": [user("Hi")], "chat_template_kwargs": {"mood": "calm"}}
    body |= {"documents": [{"title": "Notes"}], "reasoning_effort": "low"}
    runner = Runner(engine, threads=1)
    with closing(runner):
        processor = runner.input_processor
        for options, text in (
            ({}, "Hi calm Notes low go"),
            ({"add_generation_prompt": False}, "Hi calm Notes low"),
            ({"add_special_tokens": True}, "<s>Hi calm Notes low go"),
        ):
            [job] = CHAT_COMPLETIONS.prepare(body | options, processor, "m", "", at_most_1280).jobs
            assert job.prompt == processor.tokenizer.encode(text, add_special_tokens=False)


def test_echo_in_a_chat_repeats_the_assistants_last_message(server):
    body = {"messages": [*QUESTION, ASSISTANT], "continue_final_message": True, "echo": True}
    body |= {"add_generation_prompt": False} | ONLY_X
    assert choice(server, **body)["text"] == "Well" + "x" * 6
    chunks = events(send(server, CHAT, body | GREEDY | {"stream": True}))
    assert "".join(c["choices"][0]["delta"]["content"] for c in chunks) == "Well" + "x" * 6
    assert choice(server, echo=True, **ONLY_X)["text"] == "x" * 6


def test_echo_in_a_completion_repeats_only_what_truncation_kept(server):
    cut = {"prompt": "QZXJ", "truncate_prompt_tokens": 2, "echo": True}
    assert choice(server, TEXT, **cut, **ONLY_X)["text"] == "XJ" + "x" * 6


def test_fields_that_shape_the_response(server):
    shape = {"request_id": "job-7", "return_tokens_as_token_ids": True, "return_prompt_text": True}
    reply = answer(server, **shape, **ONLY_X, logprobs=True, messages=[user("Hi")])
    assert (reply["id"], reply["prompt_text"]) == ("chatcmpl-job-7", "<s>[INST]Hi[/INST]")
    assert reply["choices"][0]["logprobs"]["content"][0]["token"] == f"token_id:{X}"
    logprobs = choice(server, TEXT, **shape, **ONLY_X, logprobs=0, max_tokens=130)["logprobs"]
    assert logprobs["tokens"] == [f"token_id:{X}"] * 130
    assert logprobs["text_offset"] == list(range(130))


def test_values_are_read_as_vllm_reads_them(server):
    assert (
        choice(server, max_tokens="3", temperature="0", stream="false", **ONLY_X)["text"] == "xxx"
    )
    assert choice(server, max_tokens=5, max_completion_tokens=2.0, **ONLY_X)["text"] == "xx"
    assert choice(server, stop="null", bad_words="", **ONLY_X)["text"] == "x" * 6
    unseeded = {"seed": -1, "temperature": 5, "ignore_eos": True}
    assert choice(server, **unseeded)["token_ids"] != choice(server, **unseeded)["token_ids"]


def test_the_options_of_structured_outputs(server):
    wants_more = {"logit_bias": {str(byte_token(",")): 100}, "max_tokens": 30}
    schema = {"type": "object", "properties": {"a": {"const": True}}, "required": ["a"]}
    options = {"json": schema, "disable_any_whitespace": True}
    assert "," in choice(server, structured_outputs=options, **wants_more)["text"]
    options["disable_additional_properties"] = True
    assert json.loads(choice(server, structured_outputs=options, **wants_more)["text"]) == {
        "a": True
    }


def test_unknown_fields_change_nothing_and_are_logged_once(server):
    unknown = {
        "cache_prompt": True,
        "guided_decoding_backend": "xgrammar",
        "prompt_mode": "reasoning",
    }
    nested = {
        "stream_options": {"include_obfuscation": False},
        "structured_outputs": {"_backend": "auto"},
        "response_format": {"type": "text", "verbose": True},
        "chat_template_kwargs": {"enable_thinking": False},
        "a\nERROR forged": 1,
        "user": "someone",
    }
    expected = choice(server)
    for _ in range(2):
        assert choice(server, **unknown, **nested) == expected
    answer(server, tools=[tool("f", {}) | {"cache_control": {"type": "ephemeral"}}])
    log = server.whole_log()
    for name in (*unknown, "include_obfuscation", "_backend", "verbose", "cache_control"):
        assert log.count(f"'{name}'") == 1
    assert ("\nERROR forged" in log, "'user'" in log) == (False, False)


def test_the_log_of_warnings_is_bounded_in_lines_and_bytes(caplog):
    log = WarningLog("tests")
    with caplog.at_level(logging.WARNING, "mbuild"):
        for index in range(1500):
            log.warn(f"{index}\r\n\x1b[2J\u2028\ud800 %s" + "\0" * 10_000)
    assert len(caplog.messages) == 1025
    assert all(len(line) <= 400 and line.isprintable() for line in caplog.messages)


def test_what_would_change_the_reply_is_refused_by_name(server):
    for name in fields.UNSUPPORTED.keys() - {"suffix", "prompt_logprobs"}:  # this route has these
        error = refusal(server, TEXT, BODIES[TEXT] | {name: "x"})
        assert (error["param"], error["message"].split(":")[0]) == (
            name,
            f"{name} is not supported",
        )
    assert (
        refusal(server, TEXT, BODIES[TEXT] | {"logprob_token_ids": [0]})["param"]
        == "logprob_token_ids"
    )
    tagged = {"structured_outputs": {"structural_tag": "{}"}}
    assert "structural_tag" in refusal(server, TEXT, BODIES[TEXT] | tagged)["message"]
    assert answer(server, use_beam_search=False, modalities=["text"], suffix="", functions=[])


def known_fields():
    structs = [each for each in vars(fields).values() if isinstance(each, msgspec.StructMeta)]
    return {name for struct in (*structs, ChatFields) for name in struct.__struct_fields__}


def test_the_docs_name_every_field():
    page = (Path(__file__).parents[2] / "docs/request-fields.md").read_text()
    names = {*known_fields(), *fields.ALIASES, *fields.LABELS, *fields.UNSUPPORTED}
    assert names - set(re.findall(r"`(\w+)`", page)) == set()


def test_no_value_in_any_field_is_a_server_error(server):
    values = [True, -1, 2**70, "\udc00", [None], ["\udc00"], {"\udc00": "\udc00"}]
    for path, base in BODIES.items():
        for change in ({name: value} for name in sorted(known_fields()) for value in values):
            with closing(send(server, path, base | {"max_tokens": 1} | change)) as connection:
                response = connection.getresponse()
                assert response.status in (200, 400), (change, response.read())


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (TEXT, lambda: {"prompt": [7] * 5000}),
        (TEXT, lambda: {"prompt": [7] * 3000}),  # it fits the context, but not the KV cache
        (TEXT, lambda: b'{"prompt":[' + b"7," * 9_999_999 + b"7]}"),
        (CHAT, lambda: {"messages": [user("a " * 5000)], "stream": True}),
        (CHAT, lambda: {"messages": [user("a " * 2**20)]}),
    ],
    ids=["ids", "kv_cache", "ten_million_ids", "stream", "megabytes"],
)
def test_a_long_prompt_has_the_phrases_that_langchain_and_litellm_match(server, path, body):
    error = refusal(server, path, body())
    assert error["code"] == "context_length_exceeded"
    assert "prompt is too long" in error["message"]
    assert "This model's maximum context length is" in error["message"]


def test_mistrals_sdk_lists_the_model_and_gets_usage_in_a_stream(server):
    client = Mistral(server_url=server.url, api_key="none")
    [card] = client.models.list().data
    assert card == client.models.retrieve(model_id=card.id)
    assert (card.max_context_length, card.capabilities.function_calling) == (4096, True)
    body = {"model": card.id, "messages": QUESTION, "n": 2} | GREEDY
    *chunks, last = (event.data for event in client.chat.stream(**body))
    whole = client.chat.complete(**body).usage
    assert (last.usage.prompt_tokens, last.usage.total_tokens) == (
        whole.prompt_tokens,
        whole.total_tokens,
    )
    assert last.choices[0].finish_reason
    assert not any(chunk.usage for chunk in chunks)


@pytest.fixture(scope="module")
def processor(folder):
    runner = Runner(folder, threads=1, max_model_len=512)
    with closing(runner):
        yield runner.input_processor


def record_calls(monkeypatch, owner, *names):
    calls = []

    def record(name, method):
        def recording(*arguments, **keywords):
            calls.append(name)
            return method(*arguments, **keywords)

        monkeypatch.setattr(owner, name, recording)

    for name in names:
        record(name, getattr(owner, name))
    return calls


def at_most_1280(choices):
    if choices > 1280:
        raise ApiError(400, f"{choices} choices")


PAST_CALL = {"id": "a", "function": {"name": "f", "arguments": "a " * 2**20}}
THOUGHTS = {"type": "thinking", "thinking": [{"text": "a"}] * 40_000}
TOO_MUCH = {
    "131072 choices": {"prompt": ["a"] * 1024, "n": 128, "seed": 1},
    "1025 prompts": {"prompt": ["a"] * 1025},
    "has 600 tokens": {"prompt": [[7], [None] * 600], "guided_regex": "a"},
    "bytes of names and descriptions": {"tools": [tool("f", {}, description="a" * 20_000_000)]},
    "20,000 messages": {"messages": [user("a")] * 20_000},
    "32,768 parts": {"messages": [{"role": "assistant", "content": [THOUGHTS]}]},
    "8,192 tool calls": {"messages": [ASSISTANT | {"tool_calls": [None] * 10_000}]},
    "it has more than": {"messages": [*QUESTION, ASSISTANT | {"tool_calls": [PAST_CALL]}]},
    "truncate_prompt_tokens takes": {"prompt": "a " * 2**22, "truncate_prompt_tokens": 9},
    "stop has 257 entries": {"stop": [None] * 257},
    "bad_words has 1,025 entries": {"bad_words": [None] * 1025},
    "stop_token_ids has 300,000": {"stop_token_ids": [None] * 300_000},
    "allowed_token_ids has 300,000": {"allowed_token_ids": [None] * 300_000},
    "logit_bias, for 128 choices": {"logit_bias": dict.fromkeys(map(str, range(20_000))), "n": 128},
    "chat_template_kwargs is larger": {"chat_template_kwargs": {"a": "a" * 2**18}},
}


@pytest.mark.parametrize("words", TOO_MUCH)
def test_a_limit_is_checked_before_the_work_that_it_limits(processor, monkeypatch, words):
    encoded = record_calls(monkeypatch, processor.tokenizer, "encode", "encode_chat")
    compiled = record_calls(monkeypatch, GrammarCompiler, "for_answer", "for_calls")
    body = TOO_MUCH[words]
    dialect, base = (TEXT_COMPLETIONS, {}) if "prompt" in body else (CHAT_COMPLETIONS, BODIES[CHAT])
    with pytest.raises(ApiError, match=words):
        dialect.prepare(base | body, processor, "mini", "", at_most_1280)
    assert encoded + compiled == []


def test_many_prompts_share_one_grammar(processor, monkeypatch):
    compiled = record_calls(monkeypatch, GrammarCompiler, "for_answer", "for_calls")
    batch = {"prompt": ["a", "b", "c"], "n": 2, "guided_regex": "a+"}
    jobs = TEXT_COMPLETIONS.prepare(batch, processor, "mini", "", at_most_1280).jobs
    assert (compiled, [bool(job.grammar) for job in jobs]) == (["for_answer"], [True] * 6)
    both = {"messages": QUESTION, "tools": TOOLS[:1], "guided_regex": "a+"}
    CHAT_COMPLETIONS.prepare(both, processor, "mini", "", at_most_1280)
    assert compiled == ["for_answer", "for_calls"]


def test_values_are_counted_before_json_is_parsed_but_not_inside_strings(monkeypatch):
    text = '\\"[{,\\' * 600_000
    assert json_input.parse_json("it", json.dumps([text, text])) == [text, text]
    parsed = record_calls(monkeypatch, json, "loads")
    for item, count in (("[]", 1_000_000), ('"\\\\"', 1_000_000), ("1", 5_000_001)):
        with pytest.raises(InputError, match="it has more than"):
            json_input.parse_json("it", f"[{','.join([item] * count)}]")
    assert parsed == []
