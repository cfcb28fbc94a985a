"""Images in the Responses and Messages APIs give the reply that they give in a chat."""

import anthropic
import openai
import pytest

from mbuild_runtime import Engine, SamplingParams
from support.images import part, picture
from support.servers import serving
from support.tools import assistant, call, result, user

PARTS = [part(picture(60, 40, seed)) for seed in range(2)]
URLS = [each["image_url"]["url"] for each in PARTS]
ASK = {"model": "mini", "extra_body": {"temperature": 0, "max_tokens": 12}}


@pytest.fixture(scope="module")
def folder(vision_model):
    return vision_model("small-3.1").engine


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder) as started:
        yield started


@pytest.fixture(scope="module")
def expected(folder):
    def chat(first, second):
        messages = [user([first]), assistant("", call("c1")), result("c1", [second])]
        return engine.chat(messages, SamplingParams(temperature=0, max_tokens=12))

    with Engine(folder, threads=1) as engine:
        reply = chat(*PARTS)
        assert reply.text != chat(*reversed(PARTS)).text
    return reply.text, len(reply.prompt_token_ids)


def test_responses(server, expected):
    first, second = ({"type": "input_image", "image_url": url, "detail": "auto"} for url in URLS)
    items = [
        user([first]),
        {"type": "function_call", "call_id": "c1", **call("c1")["function"]},
        {"type": "function_call_output", "call_id": "c1", "output": [second]},
    ]
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
    response = client.responses.create(**ASK, input=items)
    assert (response.output_text, response.usage.input_tokens) == expected
    with pytest.raises(openai.BadRequestError, match=r"input\[0\].content\[0\] is neither"):
        client.responses.create(**ASK, input=[user([first | {"image_url": "a.png"}])])


def test_messages(server, expected):
    source = {"type": "base64", "media_type": "image/png", "data": URLS[1].partition(",")[2]}
    use = {"type": "tool_use", "id": "c1", "name": "get_weather", "input": {"city": "Oslo"}}
    image = {"type": "image", "source": source}
    messages = [
        user([{"type": "image", "source": {"type": "url", "url": URLS[0]}}]),
        assistant([use]),
        user([{"type": "tool_result", "tool_use_id": "c1", "content": [image]}]),
    ]
    client = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)
    message = client.messages.create(**ASK, max_tokens=12, messages=messages)
    counted = client.messages.count_tokens(model="mini", messages=messages)
    assert (message.content[0].text, counted.input_tokens) == expected
