"""Writes llguidance grammars for structured output and tool calls.

Text from a request is always escaped as a JSON value, so it cannot add rules to these grammars.
"""

import json
from collections.abc import Mapping
from typing import Any

from mbuild_runtime.errors import InputError
from mbuild_runtime.grammar.schema import Schema, enforceable
from mbuild_runtime.protocol.json_schema import schema_text
from mbuild_runtime.protocol.sampling_params import SamplingParams
from mbuild_runtime.protocol.tools import Tool, ToolUse
from mbuild_runtime.tokenizer.tool_call_format import ToolCallFormat

Grammars = list[dict[str, Any]]
"""The first grammar is the root. It refers to the others as @name."""

_CALL_ID = "/[a-zA-Z0-9]{9}/"


def answer_grammar(params: SamplingParams) -> tuple[str, Grammars] | None:
    """Returns the name of the field that constrains the reply's text, and its grammar."""
    if params.json_schema is not None:
        text = schema_text("json_schema", params.json_schema)
        return "json_schema", [{"json_schema": enforceable("json_schema", text, strict=True)}]
    if params.regex is not None:
        from llguidance import LLMatcher

        return "regex", json.loads(LLMatcher.grammar_from_regex(params.regex))["grammars"]
    if params.choice is not None:
        options = " | ".join(map(_literal, params.choice))
        return "choice", [{"lark_grammar": f"start: CHOICE\nCHOICE: {options}"}]
    if params.grammar is not None:
        return "grammar", [{"lark_grammar": params.grammar}]
    return None


def calls_grammar(
    use: ToolUse, names: Mapping[str, str], call_format: ToolCallFormat, answer: Grammars | None
) -> Grammars:
    """Returns a grammar for tool calls, from [TOOL_CALLS] on. It also allows `answer`, if given."""
    model_names = [names[tool.name] for tool in use.callable]
    write_rules = _json_list_rules if call_format.arguments is None else _control_token_rules
    rules = write_rules(model_names, call_format, use)
    root = f"start: calls{' | @answer' if answer else ''}\n{rules}"
    tools = [
        {"name": f"arguments_{i}", "json_schema": _arguments(tool)}
        for i, tool in enumerate(use.callable)
    ]
    return [{"lark_grammar": root}, *tools, *([answer[0] | {"name": "answer"}] if answer else [])]


def _json_list_rules(names: list[str], call_format: ToolCallFormat, use: ToolUse) -> str:
    """The format is [TOOL_CALLS][{"name": "f", "arguments": {…}, "id": "ID"}, …]"""
    headers = (_literal(f'{{"name": "{name}", "arguments": ') for name in names)
    calls = " | ".join(f"{header} @arguments_{i}" for i, header in enumerate(headers))
    more = '(", " call)*' if use.parallel else ""
    return (
        f'calls: <[{call_format.calls}]> "[" call {more} "]"\n'
        f'call: ({calls}) ID? "}}"\n'
        f'ID: ", \\"id\\": \\"" {_CALL_ID} "\\""'
    )


def _control_token_rules(names: list[str], call_format: ToolCallFormat, use: ToolUse) -> str:
    """Each call is [TOOL_CALLS]f[CALL_ID]ID[ARGS]{…}. Only v11 may have the id."""
    calls = " | ".join(f"{_literal(name)} opening @arguments_{i}" for i, name in enumerate(names))
    call_id = "" if call_format.call_id is None else f"(<[{call_format.call_id}]> {_CALL_ID})?"
    return (
        f"calls: call{'+' if use.parallel else ''}\n"
        f"call: <[{call_format.calls}]> ({calls})\n"
        f"opening: {call_id} <[{call_format.arguments}]>"
    )


def _arguments(tool: Tool) -> Schema:
    schema = dict(tool.parameters)
    kinds = schema.get("type", "object")
    if "object" not in (kinds if isinstance(kinds, list) else [kinds]):
        raise InputError(f"{tool.field}.parameters must describe an object, not {kinds!r}")
    # Clients send an empty schema to mean "no arguments". Read literally, it would allow any.
    is_empty = not schema or schema.get("properties") == {}
    if is_empty and not any(schema[key] for key in schema.keys() - {"type", "title", "$schema"}):
        schema["additionalProperties"] = False
    name = f"{tool.field}.parameters ({tool.name!r})"
    return enforceable(name, schema_text(name, schema | {"type": "object"}), strict=tool.strict)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
