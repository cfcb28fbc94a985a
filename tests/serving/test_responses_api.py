"""Drives /v1/responses on a real server, with OpenAI's SDK and against its schema."""

import base64
import json
import re

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from mbuild_runtime import SamplingParams
from mbuild_runtime.protocol.requests import MAX_MESSAGES, MAX_PARTS
from mbuild_runtime.server.responses.tools import custom_arguments, custom_input
from support.servers import ask, serving
from support.tekken import EOS, THINK, byte_token
from support.tools import (
    QUESTION,
    TOOLS,
    WEATHER,
    assert_valid,
    assistant,
    call,
    result,
    tool,
    user,
)
from support.vendor_schemas import event_types, mutations, named_events, strictly

PATH = "/v1/responses"
ASK = {"model": "mini", "input": "Weather?", "temperature": 0, "max_output_tokens": 24}
FUNCTIONS = [{"type": "function", **each["function"]} for each in TOOLS]
CALL = ASK | {"tools": FUNCTIONS, "temperature": 3, "max_output_tokens": 2000}
GREEDY = SamplingParams(temperature=0, max_tokens=24, logprobs=2)
THINKS = {
    "logit_bias": {THINK: 100, byte_token("x"): 80},
    "frequency_penalty": 2,
    "thinking_token_budget": 3,
    "max_output_tokens": 60,
}
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "regex", "definition": r'\+"é\n|-\\'},
}
WEATHER_GROUP = {"type": "namespace", "name": "sky", "description": "Up.", "tools": FUNCTIONS[:1]}
HISTORY = [
    {"type": "message", "id": "msg_1", "role": "developer", "content": "Use tools."},
    {"role": "user", "content": [{"type": "input_text", "text": "Weather?"}]},
    {
        "type": "reasoning",
        "id": "rs_1",
        "summary": [{"type": "summary_text", "text": "Short."}],
        "content": [{"type": "reasoning_text", "text": "Ask."}],
        "encrypted_content": None,
    },
    {
        "type": "message",
        "role": "assistant",
        "status": "completed",
        "content": [{"type": "output_text", "text": "Wait.", "annotations": []}],
    },
    {
        "type": "function_call",
        "call_id": "call_1",
        "namespace": "sky",
        "name": "get_weather",
        "arguments": '{"city": "Oslo"}',
    },
    {"type": "custom_tool_call", "call_id": "call_2", "name": "patch", "input": '+"é'},
    {"type": "function_call_output", "call_id": "call_1", "output": "rain"},
    {
        "type": "custom_tool_call_output",
        "call_id": "call_2",
        "output": [{"type": "input_text", "text": "done"}],
    },
]


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder, "--served-model-name", "mini") as started:
        yield started


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def stream(server, body):
    events = named_events(server, PATH, body)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    kinds = event_types(ResponseStreamEvent)
    return [strictly(kinds[e["type"]], e, {"error"} & {e["type"]}) for e in events]


def respond(server, body):
    """Returns the response, once its stream has been checked and has added up to the same one."""
    status, content = ask(server, PATH, body)
    assert status == 200, content
    whole, events = strictly(Response, content), stream(server, body)
    item = (
        r"output_item.added (content_part.added ((\w+_text).delta )*\w+_text.done "
        r"content_part.done |((\w+).delta )*\w+.done )output_item.done "
    )
    order = " ".join(event.type.removeprefix("response.") for event in events)
    assert re.fullmatch(f"created in_progress ({item})+{whole.status}", order)
    streamed = events[-1].response
    assert [e.item for e in events if e.type == "response.output_item.done"] == streamed.output
    for index, each in enumerate(streamed.output):
        own = [e for e in events if e.type.endswith(".delta") and e.output_index == index]
        assert {event.item_id for event in own} <= {each.id}
        assert "".join(event.delta for event in own) == text_of(each)
    without_ids = {"exclude": {"id", "call_id"}}
    assert [each.model_dump(**without_ids) for each in streamed.output] == [
        each.model_dump(**without_ids) for each in whole.output
    ]
    assert streamed.usage.total_tokens == whole.usage.total_tokens
    return whole


def text_of(item):
    if item.type in ("message", "reasoning"):
        return item.content[0].text
    return item.arguments if item.type == "function_call" else item.input


def assert_same_prompt(server, body, engine, messages, **chat):
    """Equal log-probabilities show that the prompt's tokens are the chat's."""
    expected = engine.chat(messages, GREEDY, **chat)
    response = strictly(Response, ask(server, PATH, ASK | body | {"top_logprobs": 2})[1])
    assert response.usage.input_tokens == len(expected.prompt_token_ids)
    first = response.output[0].content[0].logprobs[0]
    assert [top.logprob for top in first.top_logprobs] in [
        list(row.values()) for row in expected.logprobs
    ]
    assert ask(server, f"{PATH}/input_tokens", body)[1] == {
        "object": "response.input_tokens",
        "input_tokens": len(expected.prompt_token_ids),
    }


def test_a_reply_matches_the_python_api_and_is_incomplete_at_its_limit(server, client, engine):
    expected = engine.chat([{"role": "system", "content": "Be brief."}, *QUESTION], GREEDY)
    body = ASK | {"instructions": "Be brief.", "store": True, "metadata": {"run": "1"}}
    for response in (respond(server, body), client.responses.create(**body)):
        assert (response.output_text, response.metadata) == (expected.text, {"run": "1"})
        assert (response.status, response.output[0].status) == ("incomplete", "incomplete")
        assert response.incomplete_details.reason == "max_output_tokens"
        assert response.usage.input_tokens == len(expected.prompt_token_ids)
        assert response.usage.output_tokens == 24


def test_an_empty_reply_is_a_completed_message(server):
    response = respond(server, ASK | {"logit_bias": {EOS: 100}})
    assert (response.status, [text_of(item) for item in response.output]) == ("completed", [""])


def test_cached_tokens(client):
    body = ASK | {"input": "A long question. " * 30}
    cold, warm = (client.responses.create(**body).usage for _ in range(2))
    assert cold.input_tokens_details.cached_tokens == 0
    assert 0 < warm.input_tokens - warm.input_tokens_details.cached_tokens <= 32


def test_items_give_the_prompt_of_the_same_chat(server, engine):
    calls = call("call_1", "sky.get_weather"), call("call_2", "patch", '{"input": "+\\"é"}')
    chat = [
        {"role": "system", "content": "Use tools."},
        *QUESTION,
        assistant("Wait.", *calls) | {"reasoning_content": "Ask."},
        result("call_1"),
        result("call_2", "done"),
    ]
    function = WEATHER["function"]
    tools = [
        tool("sky.get_weather", function["parameters"], description="Up.\n\nDoes get_weather.")
    ]
    body = {"input": HISTORY, "tools": [WEATHER_GROUP], "tool_choice": "none"}
    assert_same_prompt(server, body, engine, chat, tools=tools, tool_choice="none")


def test_a_text_file_is_read_as_text(server, engine):
    data = base64.b64encode("Snø".encode("utf-8-sig")).decode()
    file = {
        "type": "input_file",
        "filename": "a.txt",
        "file_data": f"data:text/plain;base64,{data}",
    }
    assert_same_prompt(server, {"input": [user([file])]}, engine, [user("a.txt\n\nSnø")])


def test_reasoning_is_an_item_that_can_be_sent_back(server, engine):
    body = ASK | THINKS | {"include": ["reasoning.encrypted_content"], "top_logprobs": 1}
    response = respond(server, body)
    thought, message = response.output
    assert (thought.type, text_of(thought), set(text_of(message))) == ("reasoning", "xxx", {"x"})
    assert response.usage.output_tokens_details.reasoning_tokens == 60 - len(text_of(message))
    assert "".join(entry.token for entry in message.content[0].logprobs) == text_of(message)

    chat = [*QUESTION, assistant("So.") | {"reasoning_content": "xxx"}, user("And?")]
    packed = {"type": "reasoning", "summary": [], "encrypted_content": thought.encrypted_content}
    items = [*QUESTION, packed, assistant("So."), user("And?")]
    assert_same_prompt(server, {"input": items}, engine, chat)

    body = ASK | THINKS | {"thinking_token_budget": None, "reasoning": {"effort": "none"}}
    assert [item.type for item in respond(server, body).output] == ["message"]


@pytest.mark.parametrize("seed", range(2))
def test_calls_are_valid_and_can_be_sent_back(server, client, seed):
    body = CALL | {"tool_choice": "required"}
    response = respond(server, body | {"seed": seed})
    assert response.status == "completed"
    for item in response.output:
        assert_valid(item.name, item.arguments)
    with client.responses.stream(**body, extra_body={"seed": seed}) as events:
        streamed = events.get_final_response().output
    assert list(map(text_of, streamed)) == list(map(text_of, response.output))
    outputs = [
        {"type": "function_call_output", "call_id": c.call_id, "output": ""} for c in streamed
    ]
    assert client.responses.create(**ASK | {"input": [*QUESTION, *streamed, *outputs]}).output


def test_tool_choice_narrows_the_calls(server):
    ping = {"type": "function", "name": "ping"}
    [item] = respond(server, CALL | {"tool_choice": ping}).output
    assert (item.name, item.arguments) == ("ping", "{}")
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [ping]}
    response = respond(server, CALL | {"tool_choice": allowed, "seed": 0})
    assert {item.name for item in response.output} == {"ping"}


def test_custom_tools_and_namespaces(server):
    body = CALL | {"tool_choice": "required", "parallel_tool_calls": False, "seed": 0}
    [item] = respond(server, body | {"tools": [PATCH]}).output
    assert (item.type, item.input in ('+"é\n', "-\\")) == ("custom_tool_call", True)
    [item] = respond(server, body | {"tools": [WEATHER_GROUP]}).output
    assert (item.namespace, item.name) == ("sky", "get_weather")


def test_a_custom_input_can_be_cut_anywhere():
    text = 'a "b":\\\n🦉'
    assert custom_input(custom_arguments(text)) == text
    arguments = json.dumps({"input": text})
    inputs = {custom_input(arguments[:end]) for end in range(len(arguments) + 1)}
    assert inputs == {text[:end] for end in range(len(text) + 1)}


def test_a_call_that_is_cut_off_is_incomplete(server):
    body = ASK | {"tools": FUNCTIONS[:1], "tool_choice": "required", "max_output_tokens": 16}
    response = respond(server, body)
    assert (response.status, response.output[0].status) == ("incomplete", "incomplete")


class Place(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=5)
    coastal: bool


def test_structured_replies(server, client):
    body = ASK | {"max_output_tokens": 200}
    parsed = client.responses.parse(**body, text_format=Place).output_parsed
    with client.responses.stream(**body, text_format=Place) as events:
        assert events.get_final_response().output_parsed == Place.model_validate(parsed)
    form = {"type": "json_schema", "name": "a", "schema": {"const": 7}}
    assert respond(server, body | {"text": {"format": form}}).output_text == "7"
    closing = {"logit_bias": {byte_token("}"): 100, byte_token("{"): 50}}
    any_object = {"text": {"format": {"type": "json_object"}}}
    assert respond(server, body | closing | any_object).output_text == "{}"


def test_a_failure_in_a_stream_is_an_error_event_and_a_failed_response(server, client):
    dead_end = {"guided_regex": "7x", "logit_bias": {byte_token("x"): -1e300}}
    *_, error, failed = stream(server, ASK | dead_end)
    assert (error.type, failed.response.status) == ("error", "failed")
    assert failed.response.error.message == error.message
    assert [(text_of(item), item.status) for item in failed.response.output] == [
        ("7", "incomplete")
    ]
    with pytest.raises(openai.APIError, match="no token can be sampled"):
        list(client.responses.create(**ASK, stream=True, extra_body=dead_end))


@pytest.mark.parametrize(
    ("body", "param", "message"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stores nothing"),
        ({"conversation": {"id": "conv_1"}}, "conversation", "stores nothing"),
        ({"background": True}, "background", "stores nothing"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt", "stores no prompts"),
        ({"input": [{"id": "msg_1"}]}, "input", r"input\[0\] refers to a stored item"),
        ({"input": [{"type": "web_search_call"}]}, "input", "'web_search_call'"),
        ({"input": []}, "input", "at least one message"),
        ({"input": [user([{"type": "input_image", "file_id": "f"}])]}, "input", "file_id"),
        ({"input": [user([{"type": "input_file", "file_data": "JVBERi0x"}])]}, "input", "UTF-8"),
        ({"input": [user("a")] * (MAX_MESSAGES + 1)}, "input", "too long.*16,384 messages"),
        ({"input": [user([0] * (MAX_PARTS + 1))]}, "input", "too long.*32,768 parts"),
        ({"input": "a " * 40000}, "input", "maximum context length"),
        ({"tools": [{"type": "web_search"}]}, "tools", r"tools\[0\].*'web_search'.*hosted"),
        ({"tools": [PATCH, PATCH]}, "tools", r"tools\[1\] needs a name of its own"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice", "hosted"),
        ({"tool_choice": "required"}, "tool_choice", "there are no tools"),
        ({"tools": [PATCH], "tool_choice": {"type": "custom", "name": "b"}}, "tool_choice", "'b'"),
        ({"max_output_tokens": 0}, "max_output_tokens", "at least 1"),
        ({"text": {"format": {"type": "json_schema"}}}, "text", "text.format.schema is missing"),
        (
            {"text": {"format": {"type": "json_schema", "schema": {"not": {}}}}},
            "text.format",
            "not",
        ),
    ],
)
def test_refusals_name_their_field(client, body, param, message):
    with pytest.raises(openai.BadRequestError) as raised:
        client.post("/responses", body=ASK | body, cast_to=object)
    assert raised.value.param == param
    assert re.search(message, raised.value.body["message"])


def test_what_codex_sends_is_taken_without_a_warning(server):
    log = server.whole_log()
    fields = {
        "input": HISTORY,
        "tools": [FUNCTIONS[1] | {"strict": False}, WEATHER_GROUP],
        "reasoning": {"summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "01a2",
        "client_metadata": {"turn_id": "01a2"},
    }
    assert respond(server, ASK | fields | {"new_field": 1, "seed": 0}).output
    assert re.findall(r"unknown field '(\w+)'", server.whole_log()[len(log) :]) == ["new_field"]


def test_no_malformed_body_is_a_server_error(server):
    body = {
        "input": HISTORY,
        "tools": [PATCH, WEATHER_GROUP | {"tools": FUNCTIONS[2:3]}],
        "tool_choice": {"type": "allowed_tools", "tools": [{"type": "custom", "name": "patch"}]},
        "text": {"format": {"type": "json_schema", "name": "a", "schema": {}}},
        "reasoning": {"effort": "low"},
        "include": ["a"],
        "metadata": {"a": "b"},
    }
    statuses = {ask(server, f"{PATH}/input_tokens", json.dumps(b))[0] for b in mutations(body)}
    assert statuses == {200, 400}
