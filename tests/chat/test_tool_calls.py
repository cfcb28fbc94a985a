"""Tests tool calls with random weights, so that only the grammar can make a call valid."""

import asyncio
import json
import logging
import re

import pytest

from mbuild_runtime import InputError, SamplingParams
from support.tekken import EOS, TOOL_CALLS, VERSIONS, byte_token
from support.tools import QUESTION, TOOLS, WEATHER, assert_valid, assistant, record, result, tool

# v15 writes calls as v13 does, so it is left out of the two slow tests.
up_to_v13 = pytest.mark.parametrize("version", VERSIONS[:-1], indirect=True)


def seeded(seed=0, **more):
    return SamplingParams(**{"seed": seed, "temperature": 3, "max_tokens": 2000} | more)


def streams(engine, params, **options):
    async def read(each):
        return [delta async for delta in engine.stream_chat(QUESTION, each, **options)]

    async def read_all():
        return await asyncio.gather(*map(read, params))

    return asyncio.run(read_all())


@up_to_v13
def test_200_seeded_calls_validate(engine):
    names, counts = set(), set()
    for deltas in streams(engine, map(seeded, range(200)), tools=TOOLS, tool_choice="required"):
        reply = deltas[-1].result
        assert (reply.finish_reason, reply.token_ids[0], reply.text) == ("stop", TOOL_CALLS, "")
        pieces = [piece for delta in deltas for piece in delta.tool_calls]
        for index, call in enumerate(reply.tool_calls):
            assert_valid(call.name, call.arguments)
            assert re.fullmatch("[a-zA-Z0-9]{9}", call.id)
            assert not re.search(r"\s\s|[\n\t]", re.sub(r'"(\\.|[^"\\])*"', '""', call.arguments))
            own = [piece for piece in pieces if piece.index == index]
            assert "".join(piece.name for piece in own) == call.name
            assert "".join(piece.arguments for piece in own) == call.arguments
            names.add(call.name)
        counts.add(min(len(reply.tool_calls), 2))
    assert names == {t["function"]["name"] for t in TOOLS}
    assert counts == {1, 2}


@pytest.mark.parametrize(
    "options",
    [
        {"tool_choice": {"type": "function", "function": {"name": "files.write"}}},
        {"tool_choice": "required", "parallel_tool_calls": False, "tools": TOOLS[3:]},
    ],
)
def test_tool_choice_can_force_one_call_of_one_tool(engine, options):
    for deltas in streams(engine, map(seeded, range(10)), **{"tools": TOOLS} | options):
        assert [call.name for call in deltas[-1].result.tool_calls] == ["files.write"]


@up_to_v13
def test_under_auto_text_is_free_and_a_call_is_constrained(engine):
    params = [seeded(seed, logit_bias={TOOL_CALLS: 6, EOS: 3}, temperature=1) for seed in range(20)]
    replies = [deltas[-1].result for deltas in streams(engine, params, tools=TOOLS)]
    assert any(reply.text and reply.tool_calls for reply in replies)
    for call in (call for r in replies if r.finish_reason == "stop" for call in r.tool_calls):
        assert_valid(call.name, call.arguments)


def test_tool_choice_none_forbids_a_call(engine):
    params = seeded(logit_bias={TOOL_CALLS: 100}, max_tokens=5)
    assert TOOL_CALLS in engine.chat(QUESTION, params, tools=TOOLS).token_ids
    assert (
        TOOL_CALLS not in engine.chat(QUESTION, params, tools=TOOLS, tool_choice="none").token_ids
    )


@pytest.mark.parametrize("cut", [{"max_tokens": 12}, {"stop_token_ids": [byte_token("\xf0")]}])
def test_a_call_that_is_cut_off_reports_length(engine, cut):
    only = tool("f", record(unit={"const": "x" * 20 + "\U0001f989"}))
    reply = engine.chat(QUESTION, seeded(**cut), tools=[only], tool_choice="required")
    assert reply.finish_reason == "length"


def test_a_stop_string_does_not_cut_a_call(engine):
    params = seeded(stop=['"'])
    reply = engine.chat(QUESTION, params, tools=[WEATHER], tool_choice="required")
    assert_valid("get_weather", reply.tool_calls[0].arguments)


def test_a_generated_call_can_be_sent_back(engine):
    [own, *_] = engine.chat(QUESTION, seeded(), tools=TOOLS, tool_choice="required").tool_calls
    sent = {"id": own.id, "function": {"name": own.name, "arguments": own.arguments}}
    messages = [*QUESTION, assistant(None, sent), result(own.id)]
    assert engine.chat(messages, seeded(max_tokens=1), tools=TOOLS).token_ids


@pytest.mark.parametrize(
    ("keyword", "schema"),
    [
        (
            "uniqueItems",
            {"type": "array", "items": {"enum": [1]}, "maxItems": 1, "uniqueItems": True},
        ),
        ("not", {"enum": [1, 2], "not": {"const": 3}}),
        ("propertyNames", record() | {"propertyNames": {"maxLength": 3}}),
        ("oneOf", {"oneOf": [{"enum": [1, 2]}, {"enum": [2, 3]}]}),
    ],
)
def test_only_a_strict_tool_rejects_an_unenforceable_keyword(
    engine, version, keyword, schema, caplog
):
    name, parameters = f"{keyword}_{version}", record(a=schema, b={"const": "kept"})
    with pytest.raises(InputError, match=rf"tools\[0\].*'{keyword}'"):
        engine.chat(QUESTION, tools=[tool(name, parameters, strict=True)])
    with caplog.at_level(logging.WARNING):
        for _ in range(2):
            reply = engine.chat(
                QUESTION, seeded(), tools=[tool(name, parameters)], tool_choice="required"
            )
            assert json.loads(reply.tool_calls[0].arguments)["b"] == "kept"
    assert [keyword in entry.message for entry in caplog.records] == [True]


def test_calls_are_valid_with_128_tools(engine):
    tools = [tool(f"tool_{n}", record(**{f"key_{n}": {"type": "boolean"}})) for n in range(128)]
    reply = engine.chat(QUESTION, seeded(), tools=tools, tool_choice="required")
    assert reply.tool_calls
    for call in reply.tool_calls:
        assert_valid(call.name, call.arguments, tools)
