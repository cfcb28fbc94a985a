"""Tests tools with the real weights of SmolLM2-135M, whose template and vocabulary have none."""

import json

from mbuild_runtime import Engine, SamplingParams
from support.tools import record, tool, user


def test_a_required_call_takes_its_argument_from_the_question_and_ends(smollm):
    tools = [tool("get_weather", record(city={"type": "string"}))]
    params = SamplingParams(temperature=0, max_tokens=60)
    with Engine(smollm, max_model_len=512) as engine:
        question = [user("What is the weather in Paris?")]
        reply = engine.chat(question, params, tools=tools, tool_choice="required")
    calls = [(call.name, json.loads(call.arguments)) for call in reply.tool_calls]
    assert calls == [("get_weather", {"city": "Paris"})]
    assert (reply.text, reply.finish_reason) == ("", "stop")
