"""Writes a conversation as a chat template expects it, and renders the prompt."""

import json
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

_IMAGE, _PROBE = "[IMG]", "a probe"


class TemplatePrompts:
    """`has_calls` says whether the engine will parse and constrain the reply's tool calls."""

    def __init__(self, template: ChatTemplate, controls: ControlTokens, *, has_calls: bool) -> None:
        self._template, self._controls, self._has_calls = template, controls, has_calls
        self._escaper = Escaper(controls)
        self._end_mark = f"{self._escaper.mark}end"

    def render(
        self,
        messages: list[Message],
        tools: list[Tool],
        names: Mapping[str, str],
        options: PromptOptions,
    ) -> Pieces:
        if tools and self._has_calls:
            self._require_tools()
        try:
            turns = [self._turn(message, names) for message in messages]
            variables = self._escaper.escape(options.chat_template_kwargs)
            if tools:
                variables["tools"] = self._escaper.escape([_tool(t, names) for t in tools])
        except RecursionError:
            raise InputError("a value for the chat template is nested too deeply") from None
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

    def _require_tools(self) -> None:
        source = self._template.source
        if not re.search(r"\btools\b", source):
            raise InputError("this engine's chat template does not list tools", field="tools")
        if "tool_calls" in source and "[TOOL_CALLS]" not in source:
            raise InputError(
                "this engine's chat template writes tool calls without [TOOL_CALLS], and only "
                "Mistral's formats are supported",
                field="tools",
            )

    def _turn(self, message: Message, names: Mapping[str, str]) -> dict[str, Any]:
        escape, parts = self._escaper.escape, list(message.parts)
        turn: dict[str, Any] = {"role": message.role}
        if not self._takes_thinking_parts or message.role not in ("system", "assistant"):
            if message.role == "assistant" and message.reasoning:
                turn["reasoning_content"] = escape(message.reasoning)
                parts = [part for part in parts if not isinstance(part, Thinking)]
            parts = [part.text if isinstance(part, Thinking) else part for part in parts]

        plain = len(parts) <= 1 and len(message.texts) == len(message.parts)
        end = self._end_mark if message.unfinished else ""
        if self._takes_parts and not (plain and self._takes_strings):
            content = [self._part(part) for part in parts] or [self._part("")]
            if end and content[-1].get("closed", True) and "text" not in content[-1]:
                content.append(self._part(""))
            if end:
                content[-1][content[-1]["type"]] += end
            turn["content"] = content
        else:
            texts = (escape(part) if isinstance(part, str) else _IMAGE for part in parts)
            turn["content"] = "\n".join(texts) + end
        if message.call_id:
            turn["tool_call_id"] = message.call_id
        if message.name:
            turn["name"] = escape(names.get(message.name, message.name))
        if message.calls:
            turn["tool_calls"] = escape([_call(call, names) for call in message.calls])
        return turn

    def _part(self, part: Part) -> dict[str, Any]:
        if isinstance(part, ImagePart):
            return {"type": "image"}
        if isinstance(part, Thinking):
            text = self._escaper.escape(part.text)
            return {"type": "thinking", "thinking": text, "closed": part.closed}
        return {"type": "text", "text": self._escaper.escape(part)}

    @cached_property
    def _takes_strings(self) -> bool:
        return _PROBE in self._probe(_PROBE)

    @cached_property
    def _takes_parts(self) -> bool:
        """Whether the template reads a list of parts. Others fail on one, or print it as Python."""
        output = self._probe([self._part(_PROBE)])
        return _PROBE in output and not re.search(rf"""text['"]: ['"]{_PROBE}""", output)

    @cached_property
    def _takes_thinking_parts(self) -> bool:
        return self._takes_parts and bool(re.search("""['"]thinking['"]""", self._template.source))

    def _probe(self, content: object) -> str:
        """Returns the prompt for one user message, or "" if the template fails on it."""
        with suppress(InputError):
            return self._template.render([{"role": "user", "content": content}], {})
        return ""


def _tool(tool: Tool, names: Mapping[str, str]) -> dict[str, Any]:
    function = {
        "name": names[tool.name],
        "description": tool.description,
        "parameters": tool.parameters,
    }
    return {"type": "function", "function": function}


def _call(call: PastCall, names: Mapping[str, str]) -> dict[str, Any]:
    """Templates expect a call's arguments as an object, which is how vLLM passes them."""
    function = {"name": names[call.name], "arguments": call.arguments}
    with suppress(ValueError):
        function["arguments"] = json.loads(call.arguments)
    return {"id": call.id, "type": "function", "function": function}
