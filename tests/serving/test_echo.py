"""A prompt's log-probabilities over HTTP: OpenAI's `echo` and vLLM's `prompt_logprobs`."""

import openai
import pytest

from mbuild_runtime import SamplingParams
from support.servers import ask, serving
from support.tools import QUESTION

TEXT = "<s>Où est [INST] the harbour? " * 30
ASK = {"model": "mini", "temperature": 0}


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder) as started:
        yield started


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="-", max_retries=0)


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_lists_the_prompt_and_then_the_reply(client, engine, max_tokens):
    params = SamplingParams(temperature=0, max_tokens=3, logprobs=2, prompt_logprobs=2)
    [expected] = engine.generate(TEXT, params)
    count = len(expected.prompt_token_ids) + max_tokens
    tokens = (expected.prompt_token_ids + expected.token_ids)[1:count]
    rows = [*expected.prompt_logprobs, *expected.logprobs][1:count]

    request = ASK | {"prompt": TEXT, "echo": True, "logprobs": 2, "max_tokens": max_tokens}
    reply = client.completions.create(**request)
    [choice] = reply.choices
    assert choice.text == TEXT + (expected.text if max_tokens else "")
    assert (choice.finish_reason, reply.usage.completion_tokens) == ("length", max_tokens)
    lists = choice.logprobs
    assert lists.token_logprobs == [None, *(row[t] for t, row in zip(tokens, rows, strict=True))]
    assert [top and list(top.values()) for top in lists.top_logprobs] == [
        None,
        *(list(row.values()) for row in rows),
    ]
    prompt = slice(len(expected.prompt_token_ids))
    for token, offset in zip(lists.tokens[prompt], lists.text_offset, strict=False):
        assert token.startswith(("token_id:", "\\x")) or TEXT.startswith(token, offset)

    chunks = [chunk.choices[0] for chunk in client.completions.create(**request, stream=True)]
    assert len(chunks) > max(max_tokens, 1)  # a long prompt comes in several
    assert "".join(chunk.text for chunk in chunks) == choice.text
    assert chunks[-1].finish_reason == "length"
    for name, whole in lists:
        assert [item for chunk in chunks for item in getattr(chunk.logprobs, name)] == whole


def assert_vllms_form(entries, expected):
    assert entries[0] is None
    for entry, row in zip(entries[1:], expected.prompt_logprobs[1:], strict=True):
        assert {int(token): each["logprob"] for token, each in entry.items()} == row
        assert [each["rank"] for each in entry.values()] == [1, 2, None][: len(row)]


def test_prompt_logprobs_in_each_choice_of_a_completion(client, engine):
    prompts, extra = [[5, 1100, 1200], [1, 1300]], {"prompt_logprobs": 2}
    reply = client.completions.create(**ASK, prompt=prompts, n=2, max_tokens=1, extra_body=extra)
    expected = engine.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=2))
    for choice in reply.choices:
        assert choice.logprobs is None
        assert_vllms_form(choice.prompt_logprobs, expected[choice.index // 2])


def test_prompt_logprobs_once_in_a_chat(client, engine):
    extra = {"prompt_logprobs": 2}
    reply = client.chat.completions.create(**ASK, messages=QUESTION, max_tokens=1, extra_body=extra)
    expected = engine.chat(QUESTION, SamplingParams(max_tokens=1, prompt_logprobs=2))
    assert_vllms_form(reply.prompt_logprobs, expected)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt_logprobs": 1, "stream": True}, "prompt_logprobs"),
        ({"prompt_logprobs": 21}, "prompt_logprobs"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"echo": True, "suffix": "b"}, "echo"),
        ({"cache_salt": 1}, "cache_salt"),
    ],
)
def test_refusals(server, fields, param):
    status, reply = ask(server, "/v1/completions", {"prompt": "a"} | fields)
    assert (status, reply["error"]["param"]) == (400, param)


def test_cache_salt_separates_tenants(client):
    def cached(salt):
        extra = {"cache_salt": salt}
        reply = client.completions.create(**ASK, prompt=[1100] * 40, max_tokens=1, extra_body=extra)
        return reply.usage.prompt_tokens_details.cached_tokens

    assert [cached(salt) for salt in "aba"] == [0, 0, 32]
