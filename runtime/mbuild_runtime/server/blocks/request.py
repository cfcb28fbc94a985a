"""The parts of a chat request that both APIs translate in the same way."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from msgspec import Struct

from mbuild_runtime.errors import InputError, brief_repr, in_field
from mbuild_runtime.openai.request_body import RequestBody
from mbuild_runtime.protocol.json_schema import schema_text
from mbuild_runtime.protocol.prompt_options import PromptOptions
from mbuild_runtime.protocol.tools import Tool, ToolUse, read_tool_use


class _TemplateFields(Struct):
    chat_template_kwargs: Mapping[Any, Any] = {}


def prompt_options(
    body: RequestBody, reasoning_effort: str | None, default_effort: str | None = None
) -> PromptOptions:
    variables = dict(body.read(_TemplateFields).chat_template_kwargs)
    with in_field("chat_template_kwargs"):
        schema_text("chat_template_kwargs", variables)  # it has a schema's limits
    if reasoning_effort:
        variables["reasoning_effort"] = reasoning_effort
    elif default_effort:
        variables.setdefault("reasoning_effort", default_effort)
    return PromptOptions(chat_template_kwargs=variables)


def tool_use(
    tools: Sequence[Tool], mode: str, parallel: bool, allowed: Sequence[str] | None = None
) -> ToolUse:
    """Checks the tools as a chat's are checked. If `allowed` is given, only those may be called."""
    definitions = [
        {"function": {"name": t.name, "description": t.description, "parameters": t.parameters}}
        for t in tools
    ]
    if mode == "required" and not tools:
        raise InputError("tool_choice asks for a call, and there are no tools", field="tool_choice")
    use = read_tool_use(definitions, mode, parallel)
    names = {tool.name for tool in tools}
    if unknown := [name for name in allowed or () if name not in names]:
        message = f"tool_choice names {brief_repr(unknown[0])}, which is not one of the tools"
        raise InputError(message, field="tool_choice")
    if allowed is not None:
        names = set(allowed)
    callable_tools = [tool for tool in tools if tool.name in names and use.callable]
    return replace(use, tools=list(tools), callable=callable_tools)
