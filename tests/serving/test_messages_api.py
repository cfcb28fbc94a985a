"""Drives /v1/messages on a real server, with Anthropic's SDK and against its schema."""

import json
import re

import anthropic
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, MessageTokensCount, RawMessageStreamEvent

from mbuild_runtime import SamplingParams
from mbuild_runtime.protocol.requests import MAX_CALLS
from support.servers import ask, serving
from support.tekken import EOS, TEKKEN_VOCABULARY, THINK, byte_token
from support.tools import QUESTION, TOOLS, assert_valid, assistant, call, result, user
from support.vendor_schemas import event_types, mutations, named_events, strictly

PATH, KEY, CONTEXT = "/v1/messages", "sk-test", 4096
HEADERS = {"x-api-key": KEY, "anthropic-version": "2023-06-01"}
ASK = {"model": "mini", "messages": QUESTION, "max_tokens": 24}
DEFINITIONS = [
    {"name": f["name"], "description": f["description"], "input_schema": f.get("parameters", {})}
    for f in (each["function"] for each in TOOLS)
]
CALL = ASK | {"tools": DEFINITIONS, "max_tokens": 2000}
GREEDY = SamplingParams(temperature=0, max_tokens=24)
THINKS = {"logit_bias": {THINK: 100, byte_token("x"): 80}, "frequency_penalty": 2}
CACHED = {"cache_control": {"type": "ephemeral"}}


def text(content):
    return {"type": "text", "text": content}


def tool_use(call_id):
    return {"type": "tool_use", "id": call_id, "name": "get_weather", "input": {"city": "Oslo"}}


def tool_result(call_id, content, **more):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content, **more}


SOURCE = {"type": "text", "media_type": "text/plain", "data": "Oslo is wet."}
HISTORY = [
    user([{"type": "document", "title": "Notes", "source": SOURCE}, text("Weather?") | CACHED]),
    assistant(
        [
            {"type": "redacted_thinking", "data": "abcd"},
            {"type": "thinking", "thinking": "Ask.", "signature": "another provider's"},
            text("Wait."),
            tool_use("toolu_1"),
            tool_use("toolu_2"),
        ]
    ),
    user(
        [
            tool_result("toolu_1", [text("rain")]),
            tool_result("toolu_2", "timed out", is_error=True),
            text("Go on."),
        ]
    ),
    {"role": "system", "content": [text("It is late.")]},
]


@pytest.fixture(scope="module")
def server(folder):
    flags = "--served-model-name", "mini", "--api-key", KEY, "--max-model-len", CONTEXT
    with serving(folder, *flags) as started:
        yield started


@pytest.fixture(scope="module")
def client(server):
    return anthropic.Anthropic(base_url=server.url, api_key=KEY, max_retries=0)


@pytest.fixture(scope="module")
def reply(server, client):
    def checked(body, **sampling):
        """Returns the message, once its stream has been checked and has added up to the same."""
        sampling = {"temperature": 0} | sampling
        status, content = ask(server, PATH, body | sampling, **HEADERS)
        assert status == 200, content
        whole = strictly(Message, content)
        events = named_events(server, PATH, body | sampling, **HEADERS)
        for event in events:
            strictly(event_types(RawMessageStreamEvent)[event["type"]], event)
        block = "content_block_start (content_block_delta )*content_block_stop "
        order = " ".join(event["type"] for event in events)
        assert re.fullmatch(f"message_start ({block})+message_delta message_stop", order)
        with client.messages.stream(**body, extra_body=sampling) as stream:
            streamed = stream.get_final_message()
        if whole.stop_reason != "max_tokens" or whole.content[-1].type != "tool_use":
            assert list(map(without_id, streamed.content)) == list(map(without_id, whole.content))
        assert (streamed.stop_reason, streamed.stop_sequence) == (
            whole.stop_reason,
            whole.stop_sequence,
        )
        assert prompt_tokens(streamed) == prompt_tokens(whole) == count(server, body)
        return whole

    return checked


def without_id(block):
    return block.model_dump(exclude={"id", "parsed_output"}, exclude_none=True)


def prompt_tokens(message):
    usage = message.usage
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


def count(server, body):
    content = ask(server, f"{PATH}/count_tokens?beta=true", body, **HEADERS)[1]
    return strictly(MessageTokensCount, content).input_tokens


def assert_matches(message, expected):
    assert (message.content[-1].text, prompt_tokens(message), message.usage.output_tokens) == (
        expected.text,
        len(expected.prompt_token_ids),
        len(expected.token_ids),
    )


def test_a_reply_matches_the_python_api(reply, client, engine):
    expected = engine.chat([{"role": "system", "content": "Be brief."}, *QUESTION], GREEDY)
    billing = text("x-anthropic-billing-header: cc_version=2.1.358.79a;")
    for system in ("Be brief.", [billing, text("Be brief.") | CACHED]):
        message = reply(ASK | {"system": system})
        assert_matches(message, expected)
        assert message.stop_reason == "max_tokens"
    counted = client.messages.count_tokens(model="mini", system="Be brief.", messages=QUESTION)
    assert counted.input_tokens == len(expected.prompt_token_ids)


def test_blocks_give_the_prompt_of_the_same_chat(reply, engine):
    chat = [
        user([text("Notes"), text("Oslo is wet."), text("Weather?")]),
        assistant("Wait.", call("toolu_1"), call("toolu_2")) | {"reasoning_content": "Ask."},
        result("toolu_1"),
        result("toolu_2", "Error: timed out"),
        user([text("Go on."), text("It is late.")]),
    ]
    message = reply(
        ASK | {"messages": HISTORY, "tools": DEFINITIONS, "tool_choice": {"type": "none"}}
    )
    assert_matches(message, engine.chat(chat, GREEDY, tools=TOOLS, tool_choice="none"))


def test_the_model_is_listed(client):
    [listed] = client.models.list()
    assert listed == client.models.retrieve("mini")
    info = strictly(anthropic.types.ModelInfo, listed.to_dict(mode="json"))
    assert (info.id, info.max_input_tokens) == ("mini", CONTEXT - 1)


def test_a_final_assistant_turn_is_continued(reply, engine):
    messages = [*QUESTION, assistant("It is")]
    expected = engine.chat(messages, GREEDY, continue_final_message=True)
    assert_matches(reply(ASK | {"messages": messages}), expected)


def test_stop_reasons(reply):
    message = reply(ASK | {"stop_sequences": ["y", "xxx"]}, logit_bias={byte_token("x"): 100})
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "xxx")
    message = reply(ASK, logit_bias={EOS: 100})
    assert (message.stop_reason, message.content[0].text) == ("end_turn", "")
    long = {"messages": [user("7" * (CONTEXT - 8))]}
    assert reply(ASK | long, ignore_eos=True).stop_reason == "model_context_window_exceeded"


def test_cache_reads_are_not_counted_as_input(client):
    body = ASK | {"messages": [user("A long question. " * 30)]}
    cold = client.messages.create(**body)
    with client.messages.stream(**body) as stream:
        warm = stream.get_final_message()
    assert cold.usage.cache_read_input_tokens == 0 < warm.usage.input_tokens <= 32
    assert prompt_tokens(warm) == cold.usage.input_tokens


@pytest.mark.parametrize(("display", "shown"), [("summarized", "xxx"), ("omitted", "")])
def test_thinking_keeps_to_its_budget_and_can_be_sent_back(reply, engine, display, shown):
    thinking = {"type": "enabled", "budget_tokens": 3, "display": display}
    message = reply(ASK | {"thinking": thinking, "max_tokens": 60}, **THINKS)
    thought, answer = message.content
    assert (thought.thinking, set(answer.text), bool(thought.signature)) == (shown, {"x"}, True)
    assert message.usage.output_tokens_details.thinking_tokens == 60 - len(answer.text)

    history = [*QUESTION, assistant([thought.to_dict(), text("So.")]), user("And?")]
    chat = [*QUESTION, assistant("So.") | {"reasoning_content": "xxx"}, user("And?")]
    assert_matches(reply(ASK | {"messages": history}), engine.chat(chat, GREEDY))


def test_thinking_can_be_disabled(reply):
    message = reply(ASK | {"thinking": {"type": "disabled"}, "max_tokens": 60}, **THINKS)
    assert [block.type for block in message.content] == ["text"]


@pytest.mark.parametrize("seed", range(2))
def test_calls_are_valid_and_can_be_sent_back(reply, client, seed):
    message = reply(CALL | {"tool_choice": {"type": "any"}}, temperature=3, seed=seed)
    assert message.stop_reason == "tool_use"
    for block in message.content:
        assert_valid(block.name, json.dumps(block.input))
    results = [tool_result(block.id, "rain") for block in message.content]
    history = [*QUESTION, assistant(message.content), user(results)]
    assert client.messages.create(**ASK | {"messages": history}).content


def test_a_named_tool_is_called_once_and_may_be_cut_off(reply):
    named = CALL | {"tool_choice": {"type": "tool", "name": "get_weather"}}
    assert [block.name for block in reply(named).content] == ["get_weather"]
    message = reply(named | {"max_tokens": 16})
    assert (message.stop_reason, message.content[0].input) == ("max_tokens", {})


def test_a_deferred_tool_is_listed_only_while_it_is_loaded(server):
    def extra_tokens(*messages):
        body = {"messages": [*QUESTION, *messages], "tools": DEFINITIONS[:1]}
        deferred = [DEFINITIONS[0], DEFINITIONS[1] | {"defer_loading": True}]
        return count(server, body | {"tools": deferred}) - count(server, body)

    def change(kind):
        block = {"type": kind, "tool": {"type": "tool_reference", "name": "get_time"}}
        return {"role": "system", "content": [block]}

    found = tool_result("toolu_1", [{"type": "tool_reference", "tool_name": "get_time"}])
    assert extra_tokens() == extra_tokens(change("tool_addition"), change("tool_removal")) == 0
    assert extra_tokens(user([found])) == extra_tokens(change("tool_addition")) > 0


class Place(pydantic.BaseModel):
    coastal: bool


def test_structured_replies(reply, client):
    body = ASK | {"max_tokens": 200}
    assert isinstance(client.messages.parse(**body, output_format=Place).parsed_output, Place)
    form = {"type": "json_schema", "schema": {"const": 7}}
    assert reply(body | {"output_config": {"format": form}}).content[0].text == "7"
    assert reply(body, output_format=form).content[0].text == "7"


def test_what_claude_code_sends_is_taken(server, client):
    log = server.whole_log()
    with client.beta.messages.stream(
        **ASK | {"messages": HISTORY},
        betas=["claude-code-20250219", "context-management-2025-06-27"],
        tools=[DEFINITIONS[0] | CACHED],
        metadata={"user_id": "{}"},
        thinking={"type": "adaptive", "display": "omitted"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        output_config={"effort": "high"},
    ) as stream:
        assert stream.get_final_message().content
    unknown = re.findall(r"unknown field '(\w+)'", server.whole_log()[len(log) :])
    assert unknown == ["context_management"]


def test_a_prompt_past_the_context_is_counted_and_refused_in_anthropics_words(server, client):
    body = ASK | {"messages": [user("7" * CONTEXT)]}
    with pytest.raises(anthropic.BadRequestError) as raised:
        client.messages.create(**body)
    expected = f"prompt is too long: {count(server, body)} tokens > {CONTEXT - 1} maximum"
    assert raised.value.body["error"] == {"type": "invalid_request_error", "message": expected}


def test_errors_have_anthropics_bodies_and_types(server, client):
    banned = {"logit_bias": dict.fromkeys(range(TEKKEN_VOCABULARY), -1e300)}
    for sender, fields, status, kind in (
        (client.with_options(api_key="wrong"), {}, 401, "authentication_error"),
        (client, {"model": "other"}, 404, "not_found_error"),
        (client, {"extra_body": banned}, 500, "api_error"),
        (client, {"extra_body": banned, "stream": True}, 200, "api_error"),
    ):
        with pytest.raises(anthropic.APIStatusError) as raised:
            list(sender.messages.create(**ASK | fields))
        error = strictly(ErrorResponse, raised.value.body).error
        assert (raised.value.status_code, error.type) == (status, kind)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"messages": []}, "at least one message"),
        ({"messages": [{"role": "tool", "content": "a"}]}, r"messages\[0\].role must be"),
        ({"messages": [user([tool_use("a")])]}, r"messages\[0\].content\[0\].*'tool_use'"),
        ({"messages": [user([{"type": "document", "source": {"type": "base64"}}])]}, "no PDF"),
        ({"messages": [user([{"type": "image", "source": {"type": "file"}}])]}, "no files"),
        ({"messages": [assistant([tool_use("a")] * (MAX_CALLS + 1))]}, "^prompt is too long"),
        ({"messages": [assistant([{"type": "thinking", "signature": "mbuild:?"}])]}, "damaged"),
        ({"tools": [{"type": "web_search_20250305", "name": "a"}]}, "'web_search_20250305'"),
        ({"tools": DEFINITIONS, "tool_choice": {"type": "tool", "name": "b"}}, "names 'b'"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers is not supported"),
        ({"stop_sequences": [""]}, "stop_sequences must not hold an empty string"),
        ({"max_tokens": 0}, "max_tokens must be"),
        ({"thinking": {"type": "enabled", "budget_tokens": -1}}, "thinking.budget_tokens must"),
    ],
)
def test_refusals_name_their_cause(server, body, message):
    status, content = ask(server, PATH, ASK | body, **HEADERS)
    error = strictly(ErrorResponse, content).error
    assert (status, error.type) == (400, "invalid_request_error")
    assert re.search(message, error.message)


def test_no_malformed_body_is_a_server_error(server):
    body = {
        "system": [text("Be brief.")],
        "messages": HISTORY,
        "tools": DEFINITIONS[1:2],
        "tool_choice": {"type": "tool", "name": "get_time"},
        "thinking": {"type": "enabled", "budget_tokens": 5},
        "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": {}}},
        "stop_sequences": ["a"],
    }
    path = f"{PATH}/count_tokens"
    assert {ask(server, path, json.dumps(b), **HEADERS)[0] for b in mutations(body)} == {200, 400}
