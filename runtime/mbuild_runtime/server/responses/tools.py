"""Reads the Responses API's tools. The model sees each of them as a function."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

from msgspec import Struct, structs

from mbuild_runtime.errors import InputError, brief_repr, in_field, require_at_most, require_object
from mbuild_runtime.protocol.json_schema import schema_text
from mbuild_runtime.protocol.tools import MAX_TOOLS, Tool, ToolUse
from mbuild_runtime.server.blocks.conversation import Object, read_fields, unsupported_type
from mbuild_runtime.server.blocks.request import tool_use
from mbuild_runtime.server.dialect import Json
from mbuild_runtime.utils.cancellation import raise_if_cancelled
from mbuild_runtime.utils.log import warn_once

_NO_HOSTED_TOOLS = (
    "the server has no hosted or built-in tools, so a tool must be a function, a custom tool or a "
    "namespace of those"
)
_LONGEST_ESCAPE = len(r"\ud83e\udd89")


class _Function(Struct):
    name: str
    description: str = ""
    parameters: Mapping[Any, Any] = {}
    strict: bool = False


class _Custom(Struct):
    name: str
    description: str = ""
    format: Mapping[Any, Any] = {}


class _Grammar(Struct):
    syntax: Literal["lark", "regex"]
    definition: str


class _Namespace(Struct):
    name: str
    tools: list[Any]
    description: str = ""


class _NamedChoice(Struct):
    name: str
    namespace: str = ""


class _AllowedChoice(Struct):
    tools: list[Any]
    mode: Literal["auto", "required"] = "auto"


@dataclass(frozen=True)
class ClientTool:
    """A tool as the client knows it."""

    name: str
    namespace: str
    is_custom: bool


class Toolbox:
    """A request's tools."""

    def __init__(self) -> None:
        self.client_tools: dict[str, ClientTool] = {}
        """The client's tool for each function's name."""
        self._functions: list[Tool] = []

    def add(self, path: str, definitions: Sequence[object], namespace: str = "") -> list[Json]:
        """Reads a list of tools, and returns them as a response repeats them."""
        require_at_most(path, definitions, MAX_TOOLS)
        return [self._add(f"{path}[{i}]", each, namespace) for i, each in enumerate(definitions)]

    def use(self, choice: str | Object, parallel: bool) -> tuple[ToolUse, str | Json]:
        """Returns the tools with `tool_choice` applied, and that choice as a response has it."""
        if isinstance(choice, str):
            return tool_use(self._functions, choice, parallel), choice
        if choice.get("type") != "allowed_tools":
            name, echo = self._chosen("tool_choice", choice)
            return tool_use(self._functions, "required", False, [name]), echo
        with in_field("tool_choice"):
            allowed = read_fields(_AllowedChoice, choice, "tool_choice", "tool_choice")
            require_at_most("tool_choice.tools", allowed.tools, MAX_TOOLS)
            if allowed.mode == "required" and not allowed.tools:
                raise InputError("tool_choice asks for a call, and allows no tool")
        chosen = [self._chosen(f"tool_choice.tools[{i}]", t) for i, t in enumerate(allowed.tools)]
        mode = allowed.mode if chosen else "none"
        use = tool_use(self._functions, mode, parallel, [name for name, _ in chosen])
        return use, {"type": "allowed_tools", "mode": allowed.mode, "tools": [t for _, t in chosen]}

    @in_field("tool_choice")
    def _chosen(self, path: str, value: object) -> tuple[str, Json]:
        choice = require_object(path, value)
        if choice.get("type") not in ("function", "custom"):
            raise unsupported_type(path, choice, _NO_HOSTED_TOOLS)
        fields = read_fields(_NamedChoice, choice, path, "tool_choice")
        echo = {"type": choice["type"], "name": fields.name}
        return function_name(fields.namespace, fields.name), echo

    def _add(self, path: str, value: object, namespace: str) -> Json:
        raise_if_cancelled()
        if len(self._functions) >= MAX_TOOLS:
            raise InputError(f"{path} is past the limit of {MAX_TOOLS} tools")
        definition = require_object(path, value)
        match definition.get("type"):
            case "function":
                function = read_fields(_Function, definition, path, "a tool")
                schema_text(f"{path}.parameters", function.parameters)
                self._add_function(path, function, ClientTool(function.name, namespace, False))
                return {"type": "function", **structs.asdict(function)}
            case "custom":
                custom = read_fields(_Custom, definition, path, "a tool")
                grammar = _grammar(f"{path}.format", custom.format)
                function = _Function(custom.name, custom.description, _input_schema(grammar))
                schema_text(f"{path}.format", function.parameters)
                self._add_function(path, function, ClientTool(custom.name, namespace, True))
                form = (
                    {"type": "grammar", **structs.asdict(grammar)} if grammar else {"type": "text"}
                )
                return {"type": "custom", **structs.asdict(custom), "format": form}
            case "namespace" if not namespace:
                return self._add_namespace(path, definition)
            case "web_search":
                hint = 'In Codex\'s config.toml, set web_search = "disabled"'
                raise unsupported_type(path, definition, f"{_NO_HOSTED_TOOLS}. {hint}")
        raise unsupported_type(path, definition, _NO_HOSTED_TOOLS)

    def _add_namespace(self, path: str, definition: Object) -> Json:
        group, first = read_fields(_Namespace, definition, path, "a tool"), len(self._functions)
        if not (group.name and group.tools):
            raise InputError(f"{path} is a namespace, so it needs a name and at least one tool")
        tools = self.add(f"{path}.tools", group.tools, group.name)
        if group.description:  # the model reads it once, with the first of the tools
            tool = self._functions[first]
            description = f"{group.description}\n\n{tool.description}"
            self._functions[first] = replace(tool, description=description)
        return {"type": "namespace", **structs.asdict(group), "tools": tools}

    def _add_function(self, path: str, function: _Function, tool: ClientTool) -> None:
        name = function_name(tool.namespace, tool.name)
        if not tool.name or name in self.client_tools:
            raise InputError(f"{path} needs a name of its own, not {brief_repr(name)}")
        self.client_tools[name] = tool
        self._functions.append(
            Tool(path, name, function.description, function.parameters, function.strict)
        )


def function_name(namespace: str, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def custom_arguments(text: str) -> str:
    """Returns the arguments of the function that stands for a custom tool, given its input."""
    return json.dumps({"input": text}, ensure_ascii=False)


def custom_input(arguments: str) -> str:
    """Reverses `custom_arguments`. The arguments may be cut off, even inside an escape."""
    text = arguments.partition(":")[2].lstrip()
    for cut in range(min(_LONGEST_ESCAPE, len(text))):
        with suppress(ValueError):
            decoded: str = json.JSONDecoder().raw_decode(text[: len(text) - cut] + '"')[0]
            return decoded.encode(errors="ignore").decode()  # drops half of a surrogate pair
    return ""


def _grammar(path: str, form: Object) -> _Grammar | None:
    if form.get("type", "text") == "text":
        return None
    return read_fields(_Grammar, form, path, "a custom tool's format")


def _input_schema(grammar: _Grammar | None) -> Json:
    text: Json = {"type": "string"}
    if grammar and grammar.syntax == "regex":
        text["pattern"] = f"^(?:{grammar.definition})$"
    elif grammar:
        warn_once("a custom tool's Lark grammar is shown to the model, and is not enforced")
        text["description"] = f"Text that follows this Lark grammar:\n{grammar.definition}"
    return {
        "type": "object",
        "properties": {"input": text},
        "required": ["input"],
        "additionalProperties": False,
    }
