"""A schema's grammar keeps the schema's meaning. These tests run it on bytes, with no model."""

import itertools
import json
import math
import random
from typing import Literal

import jsonschema
import pydantic
import pytest

from mbuild_runtime import InputError
from support.grammars import accepts, chained_objects, load, optional_booleans, random_reply
from support.tools import record

INT64 = {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}


def object_text(keys):
    return "{" + ", ".join(f'"{key}": true' for key in keys) + "}"


@pytest.mark.parametrize("closed", [True, False])
def test_optional_keys_come_anywhere_once_and_required_keys_keep_their_order(closed):
    names = ["path", "offset", "mode", "limit"]
    schema = {"properties": dict.fromkeys(names, True), "required": ["mode", "path"]}
    grammar = load(schema | {"type": "object", "additionalProperties": not closed})
    for count in range(5):
        for keys in itertools.product(names, repeat=count):
            in_order = [key for key in keys if key in ("path", "mode")] == ["path", "mode"]
            assert accepts(grammar, object_text(keys)) == (in_order and len(set(keys)) == count)
    assert accepts(grammar, object_text(["other", "path", "mode"])) != closed


@pytest.mark.parametrize("count", [63, 64, 65, 520])
def test_a_wide_object_takes_its_keys_in_any_order_once(count):
    grammar, generator = load(optional_booleans(count)), random.Random(count)
    keys = [f"k{count - 1}", "k9", *(f"k{i}" for i in generator.sample(range(10, count - 1), 6))]
    assert accepts(grammar, object_text(keys))
    for repeated in keys[:4]:
        assert not accepts(grammar, object_text([*keys, repeated]))


def test_an_unnamed_key_cannot_be_another_spelling_of_a_named_one():
    grammar = load({"type": "object", "properties": {"a": {"type": "integer"}, "/": False}})
    assert not any(accepts(grammar, text) for text in (r'{"\u0061": "x"}', r'{"\/": 1}'))


@pytest.mark.parametrize(
    ("schema", "allowed", "refused"),
    [
        (
            {"type": "number", "exclusiveMinimum": 0, "maximum": 0.1},
            ["0.1", "0.100", "0.0001", "1e-5", "2.5E-07", "1e-1"],
            ["0", "0.0", "-0", "0.1000001", "0.11", "1.1e-1", "1e-400", "0." + "0" * 330 + "1"],
        ),
        ({"exclusiveMaximum": 1}, ["0.9999999999999999", "-1e9"], ["1", "0.99999999999999999"]),
        ({"minimum": 2, "exclusiveMinimum": True}, ["2.01", "3"], ["2", "2.0"]),
        (INT64, [str(2**63 - 1), str(-(2**63)), "0"], [str(2**63), str(-(2**63) - 1), "1.5"]),
        ({"type": "integer", "maximum": 2**64 - 1}, [str(2**64 - 1)], [str(2**64)]),
        ({"maximum": 2**63 - 1}, [str(2**63 - 1)], [f"{2**63 - 2}.5"]),
        ({"enum": [1234567890123456789]}, ["1234567890123456789"], ["1234567890123456768"]),
        (
            {"minimum": -1.7976931348623157e308, "maximum": 1.7976931348623157e308},
            ["1e308"],
            ["2e308"],
        ),
        ({"multipleOf": 0.25, "minimum": -1.5, "maximum": 0}, ["-1.5", "-0.50", "0"], ["-0.3"]),
        ({"multipleOf": 0.01, "minimum": 0}, ["19.99", "0.07", "3"], ["1.001", "-0.01"]),
        (INT64 | {"multipleOf": 15}, ["-45", "900"], ["20"]),
        (
            {"type": "string", "maxLength": 2},
            [r'"\u00e9\ud83e\udd89"', r'"\/"'],
            [r'"\ud83e"', '"abc"'],
        ),
        ({"type": "object", "properties": []}, ["{}"], ["[]"]),
        ({"type": "string", "format": "date"}, ['"2024-02-29"'], ['"soon"']),
        ({"type": "string", "format": "file-path", "enum": None}, ['"soon"'], ["1"]),
        ({"items": [{"const": 1}], "additionalItems": False, "type": "array"}, ["[1]"], ["[1, 1]"]),
        (
            {"$ref": "#a", "definitions": {"a": {"$anchor": "a", "const": 1}}},
            ["1"],
            ["2"],
        ),
    ],
)
def test_values_at_the_edges(schema, allowed, refused):
    grammar = load(schema)
    assert [text for text in allowed + refused if accepts(grammar, text)] == allowed


def test_random_bounds_hold_at_their_neighbours():
    generator = random.Random(0)
    for _ in range(40):
        ends = (round(generator.uniform(-1, 1) * 10 ** generator.randint(-3, 5), 6) for _ in "ab")
        low, high = sorted(ends)
        words = (
            generator.choice(["minimum", "exclusiveMinimum"]),
            generator.choice(["maximum", "exclusiveMaximum"]),
        )
        schema = dict(zip(words, (low, high), strict=True))
        grammar, validator = load(schema), jsonschema.Draft202012Validator(schema)
        near = [math.nextafter(end, way) for end in (low, high) for way in (-1e9, end, 1e9)]
        for value in [*near, *map(round, near), generator.uniform(low, high)]:
            assert accepts(grammar, json.dumps(value)) == validator.is_valid(value), (schema, value)


def test_a_schema_that_pydantic_wrote():
    class Cat(pydantic.BaseModel, extra="forbid"):
        kind: Literal["cat"]
        lives: int = pydantic.Field(9, gt=0, le=9)

    class Box(pydantic.BaseModel, extra="forbid"):
        kind: Literal["box"]
        inside: "Cat | Box" = pydantic.Field(discriminator="kind")
        size: tuple[bool, float] | None = None

    grammar, generator = load(Box.model_json_schema()), random.Random(0)
    texts = [text for _ in range(20) if (text := random_reply(grammar, generator))]
    assert len({type(Box.model_validate_json(text).inside) for text in texts}) == 2


def twelve_pairs():
    pairs = [[{"required": [f"a{i}"]}, {"required": [f"b{i}"]}] for i in range(12)]
    return {"allOf": [{"anyOf": pair} for pair in pairs]}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"$ref": "#"}, r"a \$ref leads back to itself"),
        ({"$ref": "#/$defs/missing"}, "points to nothing"),
        (twelve_pairs(), "combine into more than 1,024 cases"),
        (record(box=record(size={"enum": []})), "its required property 'box.size'"),
        (record(again={"$ref": "#"}), "no value satisfies its required property 'again"),
        ({"type": "integer", "minimum": 0.2, "maximum": 0.8}, "no value satisfies it"),
        ({"type": "str"}, "its 'type' cannot be 'str'"),
        ({"type": "string", "pattern": "(?=a)"}, "uses 'pattern'"),
        ({"type": "object", "minProperties": 2}, "uses 'minProperties'"),
    ],
)
def test_a_refusal_is_in_the_schemas_terms(schema, message):
    with pytest.raises(InputError, match=message):
        load(schema)


def test_a_chain_of_references_is_followed_to_its_end():
    grammar = load(chained_objects(100))
    assert accepts(grammar, '{"a": ' * 100 + "null" + "}" * 100)
    assert not accepts(grammar, '{"a": ' * 99 + "null" + "}" * 99)
