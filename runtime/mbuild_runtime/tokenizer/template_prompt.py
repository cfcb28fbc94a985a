"""Writes a conversation as a chat template expects it, and renders the prompt."""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

from mbuild_runtime.errors import InputError
from mbuild_runtime.protocol.messages import ImagePart, Message, Part, PastCall, Thinking
from mbuild_runtime.protocol.prompt_options import PromptOptions
from mbuild_runtime.protocol.tools import Tool
from mbuild_runtime.tokenizer.control_tokens import ControlTokens, Pieces
from mbuild_runtime.tokenizer.escaper import Escaper
from mbuild_runtime.tokenizer.template import ChatTemplate
from mbuild_runtime.tokenizer.tool_prompt import (
    function_object,
    tool_object,
    with_calls_as_text,
    with_tools_as_text,
)

_IMAGE, _PROBE = "[IMG]", "a probe"
_PROBE_TOOL = Tool("", "probe_tool", "a", {"type": "object", "properties": {}}, strict=False)
_PROBE_CALL = PastCall("a" * 9, "probe_call", "{}")
_PROBE_NAMES = {name: name for name in (_PROBE_TOOL.name, _PROBE_CALL.name)}
_TAGGED_JSON = re.compile(r"""<tool_call>[\s[]*\{[^<]*probe_call""")


class TemplatePrompts:
    """`tagged` says that the reply's calls are in <tool_call> tags, and not in Mistral's format."""

    def __init__(self, template: ChatTemplate, controls: ControlTokens, *, tagged: bool) -> None:
        self._template, self._controls, self._tagged = template, controls, tagged
        self._escaper = Escaper(controls)
        self._end_mark = f"{self._escaper.mark}end"

    def render(
        self,
        messages: list[Message],
        tools: list[Tool],
        names: Mapping[str, str],
        options: PromptOptions,
    ) -> Pieces:
        """Renders the prompt. What the template cannot write about tools goes in the messages."""
        if any(message.calls for message in messages) and not self._writes_calls:
            form = options.reply_form
            messages = with_calls_as_text(messages, names, form, as_list=not self._lists_tools)
        if tools and not self._lists_tools:
            has_system = _PROBE in self._probe("system", self._text(_PROBE))
            messages, tools = with_tools_as_text(messages, tools, names, has_system=has_system), []
        return self._render(messages, tools, names, options)

    def _render(
        self,
        messages: list[Message],
        tools: list[Tool],
        names: Mapping[str, str],
        options: PromptOptions,
    ) -> Pieces:
        turns = [self._turn(message, names) for message in messages]
        variables = self._escaper.escape(options.chat_template_kwargs)
        if tools:
            variables["tools"] = self._escaper.escape([tool_object(t, names) for t in tools])
        variables["add_generation_prompt"] = options.add_generation_prompt

        prompt = self._template.render(turns, variables)
        if messages[-1].unfinished:
            prompt, found, _ = prompt.partition(self._end_mark)
            if not found:
                raise InputError("the chat template leaves out the message that is to be continued")
        elif messages[-1].role == "assistant" and options.add_generation_prompt:
            # In Mistral's templates, only the end of a user's turn opens the assistant's.
            unopened = self._template.render(turns, variables | {"add_generation_prompt": False})
            if prompt == unopened:
                turns.append(self._turn(Message("user", []), names))
                prompt = self._template.render(turns, variables)
        pieces = self._escaper.split(prompt)
        images = sum(len(message.images) for message in messages)
        if images and (written := pieces.count(self._controls.ids[_IMAGE])) != images:
            raise InputError(f"the chat template writes {written} {_IMAGE} for {images} images")
        return pieces

    @cached_property
    def _lists_tools(self) -> bool:
        """Whether the template lists tools, and asks for calls in the form that is parsed."""
        if not self._tagged:
            return True
        prompt = self._probe_tools([Message("user", ["a"])])
        is_declared = _PROBE_TOOL.name in prompt and "<tool_call>" in self._template.source
        return is_declared and (self._writes_calls or _PROBE_CALL.name not in self._prompt_of_call)

    @cached_property
    def _writes_calls(self) -> bool:
        """Whether the template writes a call, in the form that is parsed, and also its result."""
        if not self._tagged:
            return "tool_calls" in self._template.source
        return bool(_TAGGED_JSON.search(self._prompt_of_call)) and _PROBE in self._prompt_of_call

    @cached_property
    def _prompt_of_call(self) -> str:
        call = Message("assistant", [], calls=[_PROBE_CALL])
        result = Message("tool", [_PROBE], call_id=_PROBE_CALL.id)
        return self._probe_tools([Message("user", ["a"]), call, result])

    def _probe_tools(self, messages: list[Message]) -> str:
        """Returns the prompt of these messages and one tool, or "" if the template fails."""
        turns = [self._turn(message, _PROBE_NAMES) for message in messages]
        with suppress(InputError):
            return self._template.render(turns, {"tools": [tool_object(_PROBE_TOOL, _PROBE_NAMES)]})
        return ""

    def _turn(self, message: Message, names: Mapping[str, str]) -> dict[str, Any]:
        escape, parts = self._escaper.escape, list(message.parts)
        turn: dict[str, Any] = {"role": message.role}
        if message.role not in self._roles_with_thinking:
            if message.role == "assistant" and message.reasoning:
                turn["reasoning_content"] = escape(message.reasoning)
                parts = [part for part in parts if not isinstance(part, Thinking)]
            parts = [part.text if isinstance(part, Thinking) else part for part in parts]
        turn["content"] = self._content(message, parts)
        if message.call_id:
            turn["tool_call_id"] = message.call_id
        if message.name:
            turn["name"] = escape(names.get(message.name, message.name))
        if message.calls:
            turn["tool_calls"] = escape([_call(call, names) for call in message.calls])
        return turn

    def _content(self, message: Message, parts: list[Part]) -> str | list[dict[str, Any]]:
        end = self._end_mark if message.unfinished else ""
        several = len(parts) > 1 or not all(isinstance(part, str) for part in parts)
        if several and message.role in self._roles_with_parts:
            content = [self._part(part) for part in parts]
            if end and content[-1].get("closed"):
                content.append(self._part(""))
            if end:
                content[-1][content[-1]["type"]] += end
            return content
        texts = (self._escaper.escape(part) if isinstance(part, str) else _IMAGE for part in parts)
        return self._text("\n".join(texts) + end)

    def _text(self, text: str) -> str | list[dict[str, Any]]:
        return text if self._takes_strings else [{"type": "text", "text": text}]

    def _part(self, part: Part) -> dict[str, Any]:
        if isinstance(part, ImagePart):
            return {"type": "image"}
        if isinstance(part, Thinking):
            text = self._escaper.escape(part.text)
            return {"type": "thinking", "thinking": text, "closed": part.closed}
        return {"type": "text", "text": self._escaper.escape(part)}

    @cached_property
    def _takes_strings(self) -> bool:
        """Whether the template reads a string. Only one that is seen to need a list does not."""
        as_list = self._probe("user", [self._part(_PROBE)])
        return _PROBE in self._probe("user", _PROBE) or _PROBE not in as_list

    @cached_property
    def _roles_with_parts(self) -> set[str]:
        """The roles for which the template writes every part of a list.

        For other roles, a template fails on a list, prints it as Python, or reads only one part.
        """
        parts = [self._part(_PROBE)] * 2
        outputs = {role: self._probe(role, parts) for role in ("system", "user", "assistant")}
        return {
            role
            for role, output in outputs.items()
            if output.count(_PROBE) >= 2 and not re.search(rf"""['"]: ['"]{_PROBE}""", output)
        }

    @cached_property
    def _roles_with_thinking(self) -> set[str]:
        reads_thinking = re.search("""['"]thinking['"]""", self._template.source)
        return self._roles_with_parts - {"user"} if reads_thinking else set()

    def _probe(self, role: str, content: object) -> str:
        """Returns a prompt with one such message, or "" if the template fails on it."""
        message: dict[str, Any] = {"role": role, "content": content}
        other: dict[str, Any] = {
            "role": "user",
            "content": "a" if isinstance(content, str) else [self._part("a")],
        }
        order = {"system": [message, other], "user": [message], "assistant": [other, message]}
        with suppress(InputError):
            return self._template.render(order[role], {})
        return ""


def _call(call: PastCall, names: Mapping[str, str]) -> dict[str, Any]:
    return {"id": call.id, "type": "function", "function": function_object(call, names)}
