"""Drives a real server process with OpenAI's and Mistral's SDKs."""

import json

import openai
import pydantic
import pytest
from mistralai.client import Mistral

from mbuild_runtime import SamplingParams
from support.servers import serving
from support.tekken import THINK, byte_token
from support.tools import QUESTION, TOOLS, assert_valid, result, user

KEY = "sk-test"
ASK = {"model": "mini", "messages": QUESTION, "temperature": 0, "max_tokens": 24}
CALL = ASK | {"tools": TOOLS, "temperature": 3, "max_tokens": 2000}
GREEDY = SamplingParams(temperature=0, max_tokens=24, logprobs=2)


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder, "--served-model-name", "mini", "--api-key", KEY) as started:
        yield started


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0)


def test_the_server_listens_on_loopback_and_lists_its_model(server, client):
    assert server.url.startswith("http://127.0.0.1:")
    assert [(m.id, m.max_model_len) for m in client.models.list()] == [("mini", 32768)]
    assert client.models.retrieve("mini").id == "mini"
    with pytest.raises(openai.NotFoundError, match="'mini'"):
        client.chat.completions.create(**ASK | {"model": "other"})


def test_the_key_guards_every_route_under_v1(client):
    stranger = client.with_options(api_key="wrong")
    for attempt in (
        stranger.models.list,
        lambda: stranger.models.retrieve("mini"),
        lambda: stranger.chat.completions.create(**ASK),
        lambda: stranger.completions.create(model="mini", prompt="a"),
    ):
        with pytest.raises(openai.AuthenticationError):
            attempt()


def test_a_chat_matches_the_python_api(client, engine):
    expected = engine.chat(QUESTION, GREEDY)
    reply = client.chat.completions.create(
        **ASK, logprobs=True, top_logprobs=2, extra_body={"return_token_ids": True}
    )
    [choice] = reply.choices
    assert (choice.message.content, choice.finish_reason) == (expected.text, expected.finish_reason)
    assert (reply.prompt_token_ids, choice.token_ids) == (
        expected.prompt_token_ids,
        expected.token_ids,
    )
    assert [[top.logprob for top in entry.top_logprobs] for entry in choice.logprobs.content] == [
        list(row.values()) for row in expected.logprobs
    ]
    assert reply.usage.total_tokens == len(expected.prompt_token_ids + expected.token_ids)


def test_streamed_choices_equal_whole_ones(client):
    ask = ASK | {"n": 3, "seed": 5, "temperature": 1, "extra_body": {"top_k": 50, "min_p": 0.01}}
    whole = client.chat.completions.create(**ask)
    *chunks, last = client.chat.completions.create(
        **ask, stream=True, stream_options={"include_usage": True}
    )
    for choice in whole.choices:
        own = [c.choices[0] for c in chunks if c.choices[0].index == choice.index]
        assert "".join(c.delta.content or "" for c in own) == choice.message.content
        assert [c.finish_reason for c in own if c.finish_reason] == [choice.finish_reason]
        assert own[0].delta.role == "assistant"
    assert len({choice.message.content for choice in whole.choices}) == 3
    assert (last.choices, last.usage) == ([], whole.usage)


def test_text_completions(client, engine):
    prompts = ["Once", "Twice upon"]
    expected = engine.generate(prompts, GREEDY)
    ask = {"model": "mini", "temperature": 0, "max_tokens": 24}
    reply = client.completions.create(**ask, prompt=prompts, n=2, logprobs=2)
    assert [c.text for c in reply.choices] == [r.text for r in expected for _ in range(2)]
    assert reply.choices[0].logprobs.token_logprobs == [
        max(r.values()) for r in expected[0].logprobs
    ]
    ids = expected[0].prompt_token_ids
    chunks = client.completions.create(**ask, prompt=ids, echo=True, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "Once" + expected[0].text


def test_logit_bias_and_stop(client):
    ask = {"model": "mini", "prompt": "a", "logit_bias": {str(byte_token("x")): 100}}
    assert client.completions.create(**ask).choices[0].text == "x" * 16
    [choice] = client.completions.create(**ask, stop="xxx").choices
    assert (choice.text, choice.finish_reason) == ("", "stop")


def test_thinking_goes_to_reasoning_content(client):
    bias = {str(THINK): 100, str(byte_token("x")): 80}
    ask = ASK | {"logit_bias": bias, "frequency_penalty": 2}
    message = client.chat.completions.create(**ask).choices[0].message
    assert (message.content, set(message.reasoning_content)) == ("", {"x"})


def test_cached_tokens_and_metrics(client, server):
    ask = ASK | {"messages": [user("A long question. " * 30)], "extra_body": {"ignore_eos": True}}
    names = ["time_to_first_token_seconds_count", "inter_token_latency_seconds_count"]
    names += ["prefix_cache_hit_tokens_total", "kv_pages_used", "requests_waiting"]
    before = [server.metric(name) for name in names]
    cold, warm = (client.chat.completions.create(**ask).usage for _ in range(2))
    cached = warm.prompt_tokens_details.cached_tokens
    assert cold.prompt_tokens_details.cached_tokens == 0 < warm.prompt_tokens - cached <= 32
    assert [server.metric(n) - b for n, b in zip(names, before, strict=True)] == [
        2,
        46,
        cached,
        0,
        0,
    ]


@pytest.mark.parametrize("seed", range(4))
def test_tool_calls_are_valid_streamed_and_can_be_sent_back(client, seed):
    ask = CALL | {"tool_choice": "required", "seed": seed}
    [choice] = client.chat.completions.create(**ask).choices
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    calls = [(c.function.name, c.function.arguments) for c in choice.message.tool_calls]
    for call in calls:
        assert_valid(*call)
    with client.chat.completions.stream(**ask) as stream:
        streamed = stream.get_final_completion().choices[0].message
    assert [(c.function.name, c.function.arguments) for c in streamed.tool_calls] == calls

    history = [*QUESTION, choice.message, *(result(c.id) for c in choice.message.tool_calls)]
    assert client.chat.completions.create(**ASK | {"messages": history, "tools": TOOLS}).choices


class Place(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=5)
    coastal: bool


def test_structured_replies(client):
    ask = ASK | {"max_tokens": 200}
    parsed = client.chat.completions.parse(**ask, response_format=Place).choices[0].message.parsed
    assert isinstance(parsed, Place)
    closing = {"logit_bias": {str(byte_token("}")): 100, str(byte_token("{")): 50}}
    reply = client.chat.completions.create(**ask | closing, response_format={"type": "json_object"})
    assert json.loads(reply.choices[0].message.content) == {}
    for body in ({"guided_choice": ["yes"]}, {"structured_outputs": {"regex": "yes"}}):
        assert (
            client.chat.completions.create(**ask, extra_body=body).choices[0].message.content
            == "yes"
        )


def test_mistrals_sdk(server, engine):
    chat = Mistral(server_url=server.url, api_key=KEY).chat
    assert chat.complete(**ASK).choices[0].message.content == engine.chat(QUESTION, GREEDY).text

    ask = CALL | {"tools": TOOLS[:2], "tool_choice": "any", "random_seed": 1}
    message = chat.complete(**ask).choices[0].message
    deltas = [event.data.choices[0].delta for event in chat.stream(**ask)]
    pieces = [piece for delta in deltas for piece in delta.tool_calls or ()]
    for index, call in enumerate(message.tool_calls):
        assert_valid(call.function.name, call.function.arguments)
        own = [piece.function for piece in pieces if piece.index == index]
        assert "".join(f.name for f in own) == call.function.name
        assert "".join(f.arguments for f in own) == call.function.arguments
    history = [*QUESTION, message, *(result(call.id) for call in message.tool_calls)]
    assert chat.complete(**ASK | {"messages": history}).choices
