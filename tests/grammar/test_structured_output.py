"""Tests structured output: JSON schemas, regular expressions, choices and Lark grammars."""

import asyncio
import json
import re

import jsonschema
import pytest

from mbuild_runtime import Engine, InputError, MbuildError, SamplingParams
from mbuild_runtime.grammar.matcher import GrammarMatcher
from support.tekken import TOOL_CALLS
from support.tools import QUESTION, TOOLS, WEATHER, record, user

SCHEMA = TOOLS[3]["function"]["parameters"]
UNKNOWN_TOKEN = 0


def texts(engine, **constraint):
    params = [
        SamplingParams(seed=seed, temperature=3, max_tokens=400, **constraint) for seed in range(20)
    ]
    results = engine.generate(["a"] * len(params), params)
    assert {result.finish_reason for result in results} == {"stop"}
    return [result.text for result in results]


def test_a_schema_holds_even_when_a_control_token_is_the_most_likely(engine):
    for text in texts(engine, json_schema=SCHEMA, logit_bias={UNKNOWN_TOKEN: 100}):
        jsonschema.validate(json.loads(text), SCHEMA)


def test_regex(engine):
    assert all(re.fullmatch(r"é\d{2}/[a-c]", text) for text in texts(engine, regex=r"é\d{2}/[a-c]"))


def test_choices_are_text(engine):
    choices = ['a" | "b', "[TOOL_CALLS]", "\\n\n🦉"]
    assert set(texts(engine, choice=choices)) == set(choices)


@pytest.mark.parametrize("grammar", ['start: "(" ("x" | "y") ")"', 'root ::= "(" [xy] ")"'])
def test_lark_and_gbnf(engine, grammar):
    assert set(texts(engine, grammar=grammar)) == {"(x)", "(y)"}


@pytest.mark.parametrize("bias", [-100, 100])
def test_a_schema_beside_tools_allows_either(engine, bias):
    params = SamplingParams(json_schema={"const": 7}, logit_bias={TOOL_CALLS: bias}, seed=0)
    reply = engine.chat(QUESTION, params, tools=[WEATHER], parallel_tool_calls=False)
    assert (reply.text, len(reply.tool_calls)) == (("", 1) if bias > 0 else ("7", 0))


def nested(depth):
    return record(a=nested(depth - 1)) if depth else {}


@pytest.mark.parametrize(
    ("constraint", "message"),
    [
        ({"json_schema": record(size={"enum": []})}, "json_schema cannot be enforced"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "'uniqueItems'"),
        ({"json_schema": {"$ref": "file:///schema.json"}}, r"'\$ref'"),
        ({"json_schema": nested(40)}, "64 deep"),
        ({"json_schema": {"description": "x" * 2**18}}, "262,144 bytes"),
        ({"regex": "("}, "regex cannot be enforced"),
        ({"grammar": "start: missing"}, "grammar cannot be enforced"),
        ({"choice": []}, "choice must"),
        ({"regex": "a", "choice": ["a"]}, "keep one"),
    ],
)
def test_refused_before_any_token(engine, constraint, message):
    with pytest.raises(InputError, match=message):
        engine.generate("a", SamplingParams(**constraint))


def test_a_matcher_error_ends_only_its_request(engine, monkeypatch):
    add = GrammarMatcher.add
    monkeypatch.setattr(GrammarMatcher, "add", lambda self, token: add(self, UNKNOWN_TOKEN))
    with pytest.raises(MbuildError, match="regex failed during the reply"):
        engine.generate("a", SamplingParams(regex="[0-9]{9}"))
    assert (
        len(engine.generate("a", SamplingParams(max_tokens=3, ignore_eos=True))[0].token_ids) == 3
    )
    assert engine.stats().used_pages == 0


def test_a_matcher_error_spares_the_other_grammars_in_its_batch(engine, monkeypatch):
    poison = engine.generate("a", SamplingParams(regex="x", max_tokens=1))[0].token_ids
    add = GrammarMatcher.add

    def poisoned_add(self, token):
        add(self, UNKNOWN_TOKEN if token in poison else token)

    monkeypatch.setattr(GrammarMatcher, "add", poisoned_add)

    async def text(regex):
        deltas = [delta async for delta in engine.stream("a", SamplingParams(regex=regex))]
        return deltas[-1].result.text

    async def together():
        regexes = "[0-9]{200}", "x[0-9]{9}", "[%#]{200}"
        return await asyncio.gather(*map(text, regexes), return_exceptions=True)

    digits, failed, signs = asyncio.run(together())
    assert "regex failed during the reply" in str(failed)
    assert re.fullmatch("[0-9]{200}", digits)
    assert re.fullmatch("[%#]{200}", signs)


def test_smollm_returns_valid_json(smollm):
    schema = record(capital={"type": "string"}, is_large={"type": "boolean"})
    question = [user("What is the capital of France? Answer in JSON.")]
    with Engine(smollm) as real:
        reply = real.chat(
            question, SamplingParams(json_schema=schema, temperature=0, max_tokens=60)
        )
    jsonschema.validate(answer := json.loads(reply.text), schema)
    assert "Paris" in answer["capital"]
