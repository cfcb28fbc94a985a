"""A request's tools, and the format in which a tokenizer version calls them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from mbuild_runtime.errors import InputError, require_flag, require_object, require_text
from mbuild_runtime.protocol.json_schema import schema_text

MAX_TOOLS = 512
MAX_TOOLS_BYTES = 2**20


@dataclass(frozen=True)
class Tool:
    field: str
    """Where the request has it, for messages."""
    name: str
    description: str
    parameters: Mapping[str, Any]
    strict: bool


@dataclass(frozen=True)
class ToolUse:
    tools: list[Tool]
    """All of them are in the prompt."""
    callable: list[Tool]
    mode: Literal["auto", "required", "none"]
    parallel: bool


def read_tool_use(tools: object, choice: object, parallel: object) -> ToolUse:
    if not isinstance(tools, list | tuple | None) or len(tools or ()) > MAX_TOOLS:
        raise InputError(f"tools must be a list of at most {MAX_TOOLS} tools")
    read = [_read_tool(f"tools[{i}]", tool) for i, tool in enumerate(tools or ())]
    if sum(len(schema_text(f"{t.field}.parameters", t.parameters)) for t in read) > MAX_TOOLS_BYTES:
        raise InputError(f"tools has more than {MAX_TOOLS_BYTES:,} bytes of schemas")
    by_name: dict[str, Tool] = {}
    for tool in read:
        if by_name.setdefault(tool.name, tool) is not tool:
            raise InputError(f"tools has two named {tool.name!r}")
    several = require_flag("parallel_tool_calls", parallel)

    match choice:
        case None | "auto" if read:
            return ToolUse(read, read, "auto", several)
        case None | "auto" | "none":
            return ToolUse(read, [], "none", several)
        case "required" | "any" if read:  # Mistral's API says "any"
            return ToolUse(read, read, "required", several)
        case {"function": {"name": str(name)}} if name in by_name:
            return ToolUse(read, [by_name[name]], "required", False)
    raise InputError(
        f"tool_choice must be 'auto' or 'none', or with tools 'required' or one of their "
        f"functions, not {choice!r:.200}"
    )


def _read_tool(name: str, value: object) -> Tool:
    tool = require_object(name, value)
    if (kind := tool.get("type") or "function") != "function":
        raise InputError(f"{name}.type must be 'function', not {kind!r}")
    name += ".function"
    function = require_object(name, tool.get("function"))
    if not require_text(f"{name}.name", function.get("name")):
        raise InputError(f"{name}.name is empty")
    return Tool(
        name,
        function["name"],
        require_text(f"{name}.description", function.get("description") or ""),
        require_object(f"{name}.parameters", function.get("parameters") or {}),
        require_flag(f"{name}.strict", function.get("strict") or False),
    )
