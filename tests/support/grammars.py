"""Runs a schema's grammar byte by byte with no model, and generates random schemas and grammars."""

import functools
import json

import numpy as np
from llguidance import LLTokenizer

from mbuild_runtime.grammar.request import Answer, GrammarRequest
from mbuild_runtime.grammar.worker.loaded_grammar import LoadedGrammar, ReplyMatcher

KEYS = ["a", "ab", "b", "offset", "é", 'q"', "x_1", "x_2", ""]
NUMBERS = [0, 1, -1, 3, 7, 100, -45, 0.1, -0.25, 2.5, 1e-7, 1e21, 2**63 - 1, -(2**63), 2**53 + 1]
SCALARS = [*NUMBERS, None, True, False, "", "a", "abc", "42", "é\n", '"', "🦉"]
PATTERNS = ["^a", "b$", "^x_", r"^\d+$", r"^\W{1,2}$", "^(a|bc)+$", "^$|é", "[0-9]"]


@functools.cache
def _bytes_trie():
    return LLTokenizer("byte")


def load(schema):
    return LoadedGrammar(
        GrammarRequest(Answer("json_schema", (json.dumps(schema),))), _bytes_trie()
    )


def accepts(grammar, text):
    reply = ReplyMatcher(grammar)
    for byte in text.encode():
        if not reply.matcher.validate_tokens([byte]):
            return False
        reply.consume([byte])
    return reply.matcher.is_accepting()


def random_reply(grammar, generator, max_bytes=400):
    """Returns None if the reply has not ended in time. Fails at a dead end."""
    reply, text = ReplyMatcher(grammar), bytearray()
    for _ in range(max_bytes):
        mask = np.frombuffer(reply.matcher.compute_bitmask(), np.uint8)
        assert not reply.matcher.is_error(), (text, reply.matcher.get_error())
        allowed = np.flatnonzero(np.unpackbits(mask, bitorder="little")[:256]).tolist()
        if reply.matcher.is_accepting() and (not allowed or generator.random() < 0.3):
            return text.decode()
        # Random bytes would hardly ever close a string, or spell a key or an escape.
        likely = [byte for byte in allowed if byte in (b'"]}' if len(text) > 60 else b'"]},\\ab09')]
        text.append(generator.choice(likely if likely and generator.random() < 0.6 else allowed))
        reply.consume([text[-1]])
    return None


def random_value(generator, depth=2):
    kind = generator.randrange(4) if depth else 0
    if kind < 2:
        return generator.choice(SCALARS)
    values = [random_value(generator, depth - 1) for _ in range(generator.randrange(4))]
    return values if kind == 2 else dict(zip(generator.sample(KEYS, 3), values, strict=False))


def random_schema(generator):
    definitions = {}
    for name in "xy":
        # jsonschema cannot evaluate a reference that leads back to itself on the same value.
        while _is_reference(definition := _subschema(generator, 2)):
            pass
        definitions[name] = definition
    root = _subschema(generator, 3)
    return (root if isinstance(root, dict) else {"allOf": [root]}) | {"$defs": definitions}


def _is_reference(schema):
    if isinstance(schema, bool):
        return False
    branches = (each for key in ("anyOf", "oneOf", "allOf") for each in schema.get(key, ()))
    return "$ref" in schema or any(map(_is_reference, branches))


def _subschema(generator, depth):
    def some(count=3):
        return [_subschema(generator, depth - 1) for _ in range(generator.randint(1, count))]

    def named(names):
        return dict(zip(generator.sample(names, 3), some(), strict=False))

    def small():
        return generator.randrange(4)

    ends = "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"
    numeric = dict.fromkeys(ends, lambda: generator.choice(NUMBERS))
    # jsonschema divides floats, so it agrees with exact arithmetic only for these steps.
    numeric["multipleOf"] = lambda: generator.choice([2, 7, 10, 0.5, 0.25, 1.5])
    kinds = {
        "number": numeric,
        "integer": numeric,
        "string": {
            "minLength": small,
            "maxLength": small,
            "pattern": lambda: generator.choice(PATTERNS),
        },
        "boolean": {},
        "null": {"enum": lambda: [random_value(generator) for _ in range(4)]},
    }
    if depth:
        kinds["array"] = {
            "items": lambda: some(1)[0],
            "prefixItems": some,
            "minItems": small,
            "maxItems": small,
        }
        kinds["object"] = {
            "properties": lambda: named(KEYS),
            "required": lambda: generator.sample(KEYS, generator.randrange(3)),
            "additionalProperties": lambda: generator.choice([False, some(1)[0]]),
            "patternProperties": lambda: named(PATTERNS),
            "minProperties": lambda: generator.randrange(3),
            "maxProperties": small,
        }
    if generator.random() < 0.05:
        return generator.random() < 0.7
    kind = generator.choice([*kinds, *["object"] * depth])
    schema = {key: make() for key, make in kinds[kind].items() if generator.random() < 0.4}
    if "enum" not in schema and generator.random() < 0.8:
        schema["type"] = kind if generator.random() < 0.8 else list({kind: 0, "null": 0})
    if depth and generator.random() < 0.3:
        schema = generator.choice([schema, {}])
        schema[generator.choice(["anyOf", "anyOf", "oneOf", "allOf"])] = some()
    if generator.random() < 0.08:
        schema = generator.choice([schema, {}]) | {"$ref": f"#/$defs/{generator.choice('xy')}"}
    return schema


def random_regex(generator, depth=4):
    if not depth:
        return generator.choice(["a", "b", "é", r"\d", r"\w", r"\s", "[^a]", ".", " "])
    left, right = (
        random_regex(generator, depth - 1),
        random_regex(generator, generator.randrange(depth)),
    )
    count = generator.choice(["*", "+", "?", "{2,9}", "{30,60}"])
    return generator.choice([left + right, left + right, f"({left}|{right})", f"({left}){count}"])


def random_lark(generator):
    """The rules may be ambiguous, recursive on either side, or impossible to finish."""
    names = ["start", "x", "y", "z"]
    symbols = [*names[1:], '"a"', '"bc"', '"("', "/[0-9]+/", "x*", "y?"]

    def alternative():
        return " ".join(generator.choices(symbols, k=generator.randint(1, 3)))

    return "\n".join(
        f"{name}: {' | '.join(alternative() for _ in range(generator.randint(1, 3)))}"
        for name in names
    )


def chained_objects(count):
    """Returns a schema of `count` objects, each of which holds the next through a $ref."""
    links = {
        f"{i}": {"properties": {"a": {"$ref": f"#/$defs/{i + 1}"}}, "type": "object"}
        for i in range(count)
    }
    return {"$ref": "#/$defs/0", "$defs": links | {f"{count}": {"type": "null"}}}


def chained_rules(count, prefix):
    links = "".join(f"r{i}: {prefix} r{i + 1}\n" for i in range(count))
    return f'start: r0\n{links}r{count}: "b"'


def optional_booleans(count):
    properties = {f"k{i}": {"type": "boolean"} for i in range(count)}
    return {"type": "object", "properties": properties, "additionalProperties": False}


def without_repeated_keys(text):
    def check(pairs):
        assert len(dict(pairs)) == len(pairs), text
        return dict(pairs)

    return json.loads(text, object_pairs_hook=check)
