"""Generated schemas and grammars, checked with jsonschema and re. `make fuzz` runs many more."""

import json
import random
import re
from collections import Counter

import pytest
import regex
from jsonschema import Draft202012Validator

from mbuild_runtime import InputError, SamplingParams
from support import grammars
from support.tekken import EOS, byte_token

EXPECTED_REFUSAL = re.compile(
    "no value satisfies|leads back to itself|combine into more than|"
    "uses ('oneOf'|'minProperties'|'multipleOf'|'pattern'|, )+ in a way"
)


def schemas(pytestconfig, share=1):
    for seed in range(pytestconfig.getoption("--fuzz") // share):
        generator = random.Random(seed)
        yield generator, grammars.random_schema(generator)


def test_a_grammar_allows_the_values_that_validate_and_no_others(pytestconfig):
    counts = Counter()
    for generator, schema in schemas(pytestconfig):
        validator = Draft202012Validator(schema)
        values = [grammars.random_value(generator) for _ in range(30)]
        try:
            grammar = grammars.load(schema)
        except InputError as error:
            refusal = str(error)
            assert EXPECTED_REFUSAL.search(refusal), schema
            if "no value satisfies" in refusal and "#/$defs" not in json.dumps(schema):
                assert not any(map(validator.is_valid, values)), schema
            counts["refused"] += 1
            continue
        for text in filter(None, (grammars.random_reply(grammar, generator) for _ in range(6))):
            assert validator.is_valid(json.loads(text)), (schema, text)
            counts["replies"] += 1
        for value in values:
            text = json.dumps(value, ensure_ascii=False)
            if grammars.accepts(grammar, text):
                assert validator.is_valid(value), (schema, text)
                counts["accepted"] += 1
            elif validator.is_valid(value):
                assert has_another_spelling(schema, text), (schema, text)
    print(dict(counts))
    assert counts["refused"] < counts["replies"] / 5 < counts["accepted"]


def has_another_spelling(schema, text):
    """These are the documented cases in which a grammar refuses a valid text."""
    source = json.dumps(schema)
    return (
        ("{" in text and ('"required"' in source or '"enum"' in source))  # the order of keys
        or (re.search(r"[\\é]", text) and '"patternProperties"' in source)
        or (re.search(r"\de|\d{16}", text) and ('"integer"' in source or '"multipleOf"' in source))
    )


def finished_texts(engine, **constraint):
    """Returns None if the request is refused before its first token."""
    bias = {byte_token(character): 8 for character in '"]}'} | {EOS: 8}
    params = [
        SamplingParams(seed=seed, max_tokens=48, logit_bias=bias, **constraint) for seed in (0, 1)
    ]
    try:
        engine.stream("a", params[0])
    except InputError:
        return None
    return [r.text for r in engine.generate(["a", "a"], params) if r.finish_reason == "stop"]


def test_an_engine_answers_or_refuses_any_schema(engine, pytestconfig):
    count = 0
    for _, schema in schemas(pytestconfig, share=6):
        for text in finished_texts(engine, json_schema=schema) or ():
            assert Draft202012Validator(schema).is_valid(json.loads(text)), (schema, text)
            count += 1
    assert count > 10


@pytest.mark.parametrize("field", ["regex", "grammar"])
def test_an_engine_answers_or_refuses_any_grammar(engine, pytestconfig, field):
    outcomes = Counter()
    for seed in range(pytestconfig.getoption("--fuzz") // 15):
        make = grammars.random_regex if field == "regex" else grammars.random_lark
        source = make(random.Random(seed))
        texts = finished_texts(engine, **{field: source})
        outcomes["refused" if texts is None else "answered"] += 1
        for text in texts if field == "regex" else ():
            try:
                assert regex.fullmatch(source, text, timeout=2), (source, text)
            except TimeoutError:  # the reference backtracks, for hours on some of these
                outcomes["unchecked"] += 1
    print(dict(outcomes))
    assert outcomes["answered"] > 3 + 20 * outcomes["unchecked"]
    assert engine.stats().used_pages == 0
