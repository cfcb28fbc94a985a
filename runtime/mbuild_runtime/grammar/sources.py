"""Writes llguidance's grammars. Users' text enters them only as JSON values."""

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
"""The first is the root. It refers to the others as @name."""

_CALL_ID = "/[a-zA-Z0-9]{9}/"


def answer_grammar(params: SamplingParams) -> tuple[str, Grammars] | None:
    """The field that constrains the reply's text, and its grammar."""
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
    use: ToolUse, names: Mapping[str, str], form: ToolCallFormat, answer: Grammars | None
) -> Grammars:
    """One call or several from [TOOL_CALLS] on, or else the answer if there is one."""
    shown = [names[tool.name] for tool in use.callable]
    rules = _as_one_list(shown, form, use) if form.arguments is None else _in_turn(shown, form, use)
    root = f"start: calls{' | @answer' if answer else ''}\n{rules}"
    tools = [
        {"name": f"arguments_{i}", "json_schema": _arguments(tool)}
        for i, tool in enumerate(use.callable)
    ]
    return [{"lark_grammar": root}, *tools, *([answer[0] | {"name": "answer"}] if answer else [])]


def _as_one_list(names: list[str], form: ToolCallFormat, use: ToolUse) -> str:
    """[TOOL_CALLS][{"name": "f", "arguments": {…}, "id": "ID"}, …]"""
    headers = (_literal(f'{{"name": "{name}", "arguments": ') for name in names)
    calls = " | ".join(f"{header} @arguments_{i}" for i, header in enumerate(headers))
    more = '(", " call)*' if use.parallel else ""
    return (
        f'calls: <[{form.calls}]> "[" call {more} "]"\n'
        f'call: ({calls}) ID? "}}"\n'
        f'ID: ", \\"id\\": \\"" {_CALL_ID} "\\""'
    )


def _in_turn(names: list[str], form: ToolCallFormat, use: ToolUse) -> str:
    """[TOOL_CALLS]f[CALL_ID]ID[ARGS]{…} for each call, where only v11 may have the id."""
    calls = " | ".join(f"{_literal(name)} opening @arguments_{i}" for i, name in enumerate(names))
    call_id = "" if form.call_id is None else f"(<[{form.call_id}]> {_CALL_ID})?"
    return (
        f"calls: call{'+' if use.parallel else ''}\n"
        f"call: <[{form.calls}]> ({calls})\n"
        f"opening: {call_id} <[{form.arguments}]>"
    )


def _arguments(tool: Tool) -> Schema:
    schema = dict(tool.parameters)
    kinds = schema.get("type", "object")
    if "object" not in (kinds if isinstance(kinds, list) else [kinds]):
        raise InputError(f"{tool.field}.parameters must describe an object, not {kinds!r}")
    # Clients spell "no arguments" so. Read literally, it would allow any.
    listed_none = not schema or schema.get("properties") == {}
    if listed_none and not any(schema[key] for key in schema.keys() - {"type", "title", "$schema"}):
        schema["additionalProperties"] = False
    name = f"{tool.field}.parameters ({tool.name!r})"
    return enforceable(name, schema_text(name, schema | {"type": "object"}), strict=tool.strict)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
