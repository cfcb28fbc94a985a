"""Reads the Messages API's tools, and follows the blocks that load or remove one."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct

from mbuild_runtime.errors import InputError, brief_repr, in_field, require_at_most, require_object
from mbuild_runtime.protocol.json_schema import schema_text
from mbuild_runtime.protocol.tools import MAX_TOOLS, Tool, ToolUse
from mbuild_runtime.server.blocks.conversation import Object, read_fields, unsupported_type
from mbuild_runtime.server.blocks.request import tool_use
from mbuild_runtime.utils.cancellation import raise_if_cancelled

_LABELS = ("cache_control", "eager_input_streaming", "allowed_callers")
_MODES = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}


class _Tool(Struct):
    name: str
    input_schema: Mapping[Any, Any] = {}
    description: str = ""
    strict: bool = False
    defer_loading: bool = False


class _Choice(Struct):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Toolbox:
    """A request's tools. The model sees one that has `defer_loading` only once it is loaded."""

    def __init__(self, definitions: Sequence[object]) -> None:
        self._tools: dict[str, Tool] = {}
        self._loaded: dict[str, Tool] = {}
        with in_field("tools"):
            require_at_most("tools", definitions, MAX_TOOLS)
            for i, definition in enumerate(definitions):
                tool, is_deferred = _read_tool(f"tools[{i}]", definition)
                if tool.name in self._tools:
                    raise InputError(f"tools has two tools named {brief_repr(tool.name)}")
                self._tools[tool.name] = tool
                if not is_deferred:
                    self.load(tool.name)

    def define(self, path: str, definition: object) -> str:
        """Adds or replaces a tool that a message defines, and returns its name."""
        tool, _ = _read_tool(path, definition)
        self._tools[tool.name] = tool
        require_at_most("tools", self._tools, MAX_TOOLS)
        return tool.name

    def load(self, name: str) -> None:
        """The history may name a tool that the client no longer offers, which is no error."""
        if name in self._tools:
            self._loaded[name] = self._tools[name]

    def remove(self, name: str) -> None:
        self._loaded.pop(name, None)

    def use(self, tool_choice: Object) -> ToolUse:
        with in_field("tool_choice"):
            choice = read_fields(_Choice, tool_choice, "tool_choice", "tool_choice")
        allowed = [choice.name] if choice.type == "tool" else None
        if allowed:
            self.load(choice.name)
        parallel = not (allowed or choice.disable_parallel_tool_use)
        return tool_use(list(self._loaded.values()), _MODES[choice.type], parallel, allowed)


def _read_tool(path: str, value: object) -> tuple[Tool, bool]:
    """Returns the tool, and whether its loading is deferred."""
    raise_if_cancelled()
    definition = require_object(path, value)
    if definition.get("type") not in (None, "custom"):
        reason = "the server has none of Anthropic's own tools, so a tool needs an input_schema"
        raise unsupported_type(path, definition, reason)
    fields = read_fields(_Tool, definition, path, "a tool", _LABELS)
    if not fields.name:
        raise InputError(f"{path}.name must not be empty")
    schema_text(f"{path}.input_schema", fields.input_schema)
    tool = Tool(path, fields.name, fields.description, fields.input_schema, fields.strict)
    return tool, fields.defer_loading
