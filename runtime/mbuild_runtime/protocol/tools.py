"""The tools of a chat request, and the reader of OpenAI-style `tools` and `tool_choice`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from mbuild_runtime.errors import InputError, brief_repr, in_field, require_at_most
from mbuild_runtime.protocol.json_schema import schema_text
from mbuild_runtime.protocol.messages import without_empty_values
from mbuild_runtime.utils.log import warn_unknown
from mbuild_runtime.utils.structs import Struct, read_struct

MAX_TOOLS = 512
MAX_TOOLS_BYTES = 2**20
"""The limit on all the schemas together, and separately on all the names and descriptions."""


@dataclass(frozen=True)
class Tool:
    field: str
    """The tool's place in the request, such as "tools[0].function", for error messages."""
    name: str
    description: str
    parameters: Mapping[str, Any]
    strict: bool


@dataclass(frozen=True)
class ToolUse:
    """A request's tools, together with its tool choice."""

    tools: list[Tool]
    """The tools that the prompt lists."""
    callable: list[Tool]
    """The tools that the reply may call."""
    mode: Literal["auto", "required", "none"]
    parallel: bool
    """Whether the reply may make more than one call."""


NO_TOOLS = ToolUse([], [], "none", parallel=True)


class _ToolFields(msgspec.Struct, kw_only=True):
    type: Literal["function"] = "function"
    function: Mapping[Any, Any]


class _FunctionFields(msgspec.Struct):
    name: str
    description: str = ""
    parameters: Mapping[Any, Any] = {}
    strict: bool = False


def read_tool_use(definitions: Sequence[object], choice: object, parallel: bool) -> ToolUse:
    by_name = _read_tools(definitions)
    tools = list(by_name.values())
    match choice:
        case None | "auto" if tools:
            return ToolUse(tools, tools, "auto", parallel)
        case None | "auto" | "none":
            return ToolUse(tools, [], "none", parallel)
        case "required" | "any" if tools:  # Mistral's API says "any"
            return ToolUse(tools, tools, "required", parallel)
        case {"function": {"name": str(name)}} if name in by_name:
            return ToolUse(tools, [by_name[name]], "required", parallel=False)
    raise InputError(
        f"tool_choice cannot be {brief_repr(choice)}: it must be 'auto' or 'none', or, in a "
        "request with tools, 'required' or one of their functions",
        field="tool_choice",
    )


@in_field("tools")
def _read_tools(definitions: Sequence[object]) -> dict[str, Tool]:
    require_at_most("tools", definitions, MAX_TOOLS)
    by_name: dict[str, Tool] = {}
    schema_bytes = text_bytes = 0
    for i, definition in enumerate(definitions):
        tool = _read_tool(f"tools[{i}]", definition)
        text_bytes += len(tool.name.encode()) + len(tool.description.encode())
        if text_bytes > MAX_TOOLS_BYTES:
            raise InputError(
                f"tools has more than {MAX_TOOLS_BYTES:,} bytes of names and descriptions"
            )
        if tool.name in by_name:
            raise InputError(f"tools has two functions named {brief_repr(tool.name)}")
        by_name[tool.name] = tool
        schema_bytes += len(schema_text(f"{tool.field}.parameters", tool.parameters))
        if schema_bytes > MAX_TOOLS_BYTES:
            raise InputError(f"tools has more than {MAX_TOOLS_BYTES:,} bytes of schemas")
    return by_name


def _read_tool(path: str, definition: object) -> Tool:
    tool = _read_fields(_ToolFields, definition, path, "a tool")
    path += ".function"
    function = _read_fields(_FunctionFields, tool.function, path, "a tool's function")
    return Tool(path, function.name, function.description, function.parameters, function.strict)


def _read_fields(struct: type[Struct], value: object, path: str, place: str) -> Struct:
    content = without_empty_values(path, value)
    fields = read_struct(struct, content, path)
    warn_unknown(place, (key for key in content if key not in struct.__struct_fields__))
    return fields
