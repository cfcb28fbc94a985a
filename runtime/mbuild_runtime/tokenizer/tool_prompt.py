"""Writes tools, calls and results as ordinary messages, where a prompt has no place for them."""

import itertools
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from mbuild_runtime.protocol.messages import Message, Part, PastCall
from mbuild_runtime.protocol.prompt_options import ReplyForm
from mbuild_runtime.protocol.tools import Tool
from mbuild_runtime.tokenizer.call_tags import CLOSING, OPENING

_TOOLS = """\
You can call functions. You have access to the following tools:
<tools>{tools}</tools>

To call tools, reply in exactly this format, with no other text:
<tool_call>[
{{"name": "tool_name", "arguments": {{"argument_name": "value"}}}}
]</tool_call>
If no tool is needed, answer in plain text."""
# With <tool_response> tags, or without the last sentence, SmolLM2 often answers with another tag.
_RESULT = "Here is the result of {name}: {value}"
# Asked for words that its grammar forbids, SmolLM2 repeats its call without end.
_AFTER_RESULTS = {
    "text": "If that is all you need, tell me the answer in plain words.",
    "json": "If that is all you need, tell me the answer as a JSON object, without a tool call.",
    "calls": "If that is all you need, call the tool that gives the final answer.",
}


def with_tools_as_text(
    messages: list[Message], tools: list[Tool], names: Mapping[str, str], *, has_system: bool
) -> list[Message]:
    """Lists the tools after the system message. Without that role, they open the user's turn."""
    text = _TOOLS.format(tools=_json([tool_object(tool, names) for tool in tools]))
    first, *rest = messages
    if first.role == "system":
        return [replace(first, parts=_joined([*first.parts, text], "\n\n")), *rest]
    if has_system:
        return [Message("system", [text]), *messages]
    if first.role == "user":
        return [replace(first, parts=_joined([text, *first.parts], "\n\n")), *rest]
    return [Message("user", [text]), *messages]


def with_calls_as_text(
    messages: list[Message], names: Mapping[str, str], form: ReplyForm, *, as_list: bool
) -> list[Message]:
    """Writes calls into the assistant's text, and their results into the user's next turn.

    With `as_list`, one pair of tags holds all of a message's calls. Otherwise each has its own.
    """
    written: list[Message] = []
    called: dict[str, str] = {}
    follows_results = False
    for role, group in itertools.groupby(messages, lambda message: message.role):
        run = list(group)
        if role == "tool":
            results = [_RESULT.format(name=called[m.call_id], value=_value(m)) for m in run]
            written.append(Message("user", ["\n".join([*results, _AFTER_RESULTS[form]])]))
        elif role == "user" and follows_results:  # many templates need the roles to alternate
            parts = [*written.pop().parts, *run[0].parts]
            written += [Message("user", _joined(parts, "\n\n")), *run[1:]]
        else:
            for message in run:
                called |= {call.id: names[call.name] for call in message.calls}
                written.append(_without_calls(message, names, as_list))
        follows_results = role == "tool"
    return written


def tool_object(tool: Tool, names: Mapping[str, str]) -> dict[str, Any]:
    function = {
        "name": names[tool.name],
        "description": tool.description,
        "parameters": tool.parameters,
    }
    return {"type": "function", "function": function}


def function_object(call: PastCall, names: Mapping[str, str]) -> dict[str, Any]:
    """Templates expect a call's arguments as an object, which is how vLLM passes them."""
    function = {"name": names[call.name], "arguments": call.arguments}
    with suppress(ValueError):
        function["arguments"] = json.loads(call.arguments)
    return function


def _without_calls(message: Message, names: Mapping[str, str], as_list: bool) -> Message:
    if not message.calls:
        return message
    calls = [function_object(call, names) for call in message.calls]
    blocks = [_json(calls)] if as_list else [f"\n{_json(call)}\n" for call in calls]
    parts = [*message.parts, *(f"{OPENING}{block}{CLOSING}" for block in blocks)]
    return replace(message, parts=_joined(parts, "\n"), calls=[])


def _value(result: Message) -> str:
    """Returns a result as one JSON value, so that its text cannot pass for the user's."""
    text = "\n".join(filter(None, [result.reasoning, *result.texts]))
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return _json(text)
    return text


def _joined(parts: list[Part], separator: str) -> list[Part]:
    """Joins neighbouring texts, since a template may put nothing between two parts."""
    joined: list[Part] = []
    for is_text, group in itertools.groupby(parts, lambda part: isinstance(part, str)):
        run = list(group)
        joined += [separator.join(map(str, run))] if is_text else run
    return joined


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
