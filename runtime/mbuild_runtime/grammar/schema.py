"""Prepares JSON schemas for llguidance, and finds the keywords that it cannot enforce."""

import json
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from mbuild_runtime.errors import InputError
from mbuild_runtime.utils.log import warn_once

Schema = dict[str, Any]

_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties")
_SCHEMA_LISTS = ("anyOf", "oneOf", "allOf")
_ALWAYS_ENFORCED = {*_NAMED_SCHEMAS, *_SCHEMAS, *_SCHEMA_LISTS} - {"patternProperties"}
_ALWAYS_ENFORCED |= {"type", "enum", "const", "description", "title", "default"}


@lru_cache(maxsize=1024)
def enforceable(name: str, text: str, *, strict: bool) -> Schema:
    """Returns the schema for llguidance, without the keywords that it cannot enforce.

    With `strict`, such a keyword is an error instead.
    """
    schema = json.loads(text)
    if not _compile_error(schema):
        return _with_options(schema)

    dropped: list[str] = []
    schema = _rewrite(schema, lambda node: _without_unenforceable(node, dropped))
    error = _compile_error(schema)
    if "oneOf" in error:  # its branches overlap
        dropped.append("oneOf")
        schema = _rewrite(schema, _one_of_as_any_of)
        error = _compile_error(schema)
    keywords = ", ".join(repr(keyword) for keyword in dict.fromkeys(dropped))
    if strict and dropped:
        raise InputError(f"{name} uses {keywords} in a way that cannot be enforced")
    if error:
        raise InputError(f"{name} cannot be enforced: {error}")
    warn_once(f"{name} is enforced except for {keywords}, which cannot be enforced")
    return _with_options(schema)


def _with_options(schema: Schema) -> Schema:
    return schema | {"x-guidance": _OPTIONS}


def _compile_error(schema: Schema) -> str:
    from llguidance import LLMatcher

    grammar = json.dumps({"grammars": [{"json_schema": _with_options(schema)}]})
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    return " ".join(messages[0].split())[:300] if failed else ""


def _rewrite(node: Any, change: Callable[[Schema], Schema]) -> Any:
    """Applies `change` to each subschema, and never to a property's name or a constant."""
    if isinstance(node, list):
        return [_rewrite(item, change) for item in node]
    if not isinstance(node, dict):
        return node
    node = change(node)
    for key in node.keys() & {*_SCHEMAS, *_SCHEMA_LISTS}:
        node[key] = _rewrite(node[key], change)
    for key in node.keys() & _NAMED_SCHEMAS:
        if isinstance(node[key], dict):
            node[key] = {name: _rewrite(value, change) for name, value in node[key].items()}
    return node


def _without_unenforceable(node: Schema, dropped: list[str]) -> Schema:
    kept = {key: value for key, value in node.items() if _can_enforce(key, value)}
    if "patternProperties" in node.keys() - kept:
        kept.pop("additionalProperties", None)  # it would forbid what the patterns allowed
    # `"uniqueItems": false` is no constraint, so dropping it is not reported.
    dropped += [k for k in node if k not in kept and (k, node[k]) != ("uniqueItems", False)]
    return kept


def _can_enforce(keyword: str, value: Any) -> bool:
    if keyword in _ALWAYS_ENFORCED:
        return True
    if keyword == "$ref":
        return str(value).startswith("#")
    if keyword == "patternProperties" and isinstance(value, dict):
        value = dict.fromkeys(value, True)
    return not _compile_error({keyword: value})


def _one_of_as_any_of(node: Schema) -> Schema:
    if "oneOf" not in node or "anyOf" in node:
        return {key: value for key, value in node.items() if key != "oneOf"}
    return {("anyOf" if key == "oneOf" else key): value for key, value in node.items()}
